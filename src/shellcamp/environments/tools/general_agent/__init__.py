"""This package runs in a tool task's sandbox, under the name `general_agent`, as a task's tools.py expects.

Read `server.py` first. The package imports only the standard library, pydantic and itself.
"""
