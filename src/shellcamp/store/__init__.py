"""Everything that commands keep on disk: manifests, rollouts, checkpoints, journals and metrics.

Read `folder.py` first, for the rule by which a folder resumes. `runs.py` applies that rule to evaluations and
runs, and `rollouts.py` and `checkpoints.py` store their results.
"""
