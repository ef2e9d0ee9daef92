"""Readers and writers of other tools' file formats.

Harbor is a framework for running agents on tasks, and ATIF is its format for an agent's trajectory. Atropos
is a framework for RL environments. Chat rows are the rows of ordinary chat data sets.

Read `conversations.py` first: it has the record that all training data is read into. `chat_data.py` finds
that data, and reads it with `chat_rows.py` or `atif.py`. `harbor_jobs.py` reads Harbor's results for reports,
and `atropos.py` sends scored groups to an Atropos trainer.
"""
