"""Make tasks from a Python repository: from its merged changes, and from bugs that are put into it.

Read `command.py` first. For each candidate it takes these steps:

1. `changes.py` or `bugs.py` runs the project's tests with and without the solution, and makes a `TaskDraft`.
2. `instruction.py` writes the instruction, with parts from `message.py`, `interface.py` and `examples.py`.
3. `harbor_task.py` writes the task's folder, which is then audited: its grading is tried for faults.
4. `folder.py` keeps the task if it is sound, and records the outcome either way.

The repository's code runs only in the sandboxes of `pytest_sandbox.py`. The other modules only read it.
"""
