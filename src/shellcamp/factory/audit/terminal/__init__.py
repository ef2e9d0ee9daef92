"""The checks for terminal tasks. `../auditor.py` runs those that need no model, in order.

Read `step_audit.py` first: it runs probes and records findings. The checks know a task through
`task_text.py` (what its instruction and tests say) and `effect.py` (what its solution changes).

- `controls.py` judges doing nothing and the solution.
- `mutants.py` and `preserved.py` make wrong solutions from the right one.
- `cheats.py` and `guesses.py` make probes that skip the work.
- `leaks.py` searches for answers that the agent can read, and `leak_checks.py` decides which are leaks.
- `model_probes.py` and `review.py` are the checks that need a model.
"""
