"""The records, protocols and errors that all other packages share, and helpers for files and processes.

Read `task.py` (what a task asks for), then `records.py` (what a rollout leaves behind), then `protocols.py`
(what a sandbox, an environment, a model and an agent must do). `scoring.py` says what a rollout counts for,
and `errors.py` whose fault a failure is. The other modules can be read when needed.

This package imports no other package of shellcamp.
"""
