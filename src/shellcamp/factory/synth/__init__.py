"""`tasks synth`, which has a model write new tasks and keeps only those that pass the audit.

Read `command.py` first, which chooses between two kinds of task:

- `terminal.py` asks for one terminal task for each brief that `axes.py` draws.
- `tool_family.py` grows families of ever harder tool tasks. `methods.py` draws their subjects,
  `tool_drafts.py` holds the questions and the answers, and `solver.py` measures how hard a draft is.
"""
