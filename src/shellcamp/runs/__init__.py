"""The command `run`, which takes a recipe through its stages, and what goes with it.

Read `run.py` first, and then `stages.py`. `recipes.py` loads a recipe, `checks.py` checks it, and
`task_sets.py` gathers its tasks. `preflight.py` finds what its machines lack. `plan.py` is the dry run,
`slurm.py` writes a job, and `doctor.py` tries what the host can do.
"""
