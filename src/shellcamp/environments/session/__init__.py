"""A Python session in a sandbox, which keeps its variables and has an environment's tools as functions.

Read `python_session.py` first. It drives the kernel in `inside/` through `kernel_client.py`.
`environment.py` adds a session to an environment that has no sandbox of its own.
"""
