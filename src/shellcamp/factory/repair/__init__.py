"""Revise a copy of a task until its audit finds no fault, and give a solution to a task that has none.

Read `reviser.py` first, which has the loop. A revision is an `Edit` (`edits.py`) that a model writes, or a
solution that is adopted from a rollout (`adoption.py`). `drafts.py` stores the revisions. `command.py` is
`tasks audit` with all its options, and `results.py` is what that command reports.
"""
