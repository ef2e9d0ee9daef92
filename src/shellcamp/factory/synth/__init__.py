"""`tasks synth`, which has a model write new tasks and keeps those whose grading the audit finds sound.

Read `command.py` first, which chooses between two kinds of task:

- `terminal.py` asks for one terminal task for each brief, which is a subject that `axes.py` draws.
- `tool_family.py` grows families of ever harder tasks in which an agent calls tools on a database.
  `methods.py` draws their subjects, `tool_drafts.py` holds what the model is asked and what it answers, and
  `solver.py` measures how hard a draft is.
"""
