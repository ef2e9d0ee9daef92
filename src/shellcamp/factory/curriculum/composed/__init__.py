"""The composed curriculum: tasks that are put together from operations, wordings and generated files.

An *operation* is one thing that people do in a shell: a command with slots, and many ways to ask for it. The
operations are data, in `data/`, and `catalogue.py` explains their keys. A task is made in three steps:

1. `compose.py` picks operations and wordings, and `framing.py` makes a whole request of them. Their `slots/`
   make up the files that the task needs, in a `scene.py`.
2. `proof.py` runs the solution in a sandbox. What it prints and leaves behind becomes the expected result.
3. `sets.py` keeps the tasks that were proved, and writes them out. Read it first.
"""
