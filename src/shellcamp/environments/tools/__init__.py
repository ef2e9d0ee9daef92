"""The kind `tools`: the agent calls a task's Python functions, which act on a database that it never sees.

Read `environment.py` first. `reader.py` reads a task's folder, and `process.py` runs its code in a sandbox,
where `general_agent/` serves the host's requests.
"""
