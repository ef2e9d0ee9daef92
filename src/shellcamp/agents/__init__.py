"""The built-in agents. An agent is the loop around a model: its prompt, its actions and when it stops.

Read `spec.py` first, which is what the other packages know of an agent, and then `shell.py` and `bash.py`,
which are the default agent. `table.py` lists all agents, each with its module.
"""
