"""What runs in a tool task's sandbox, where this package is `general_agent`, as tools.py expects.

It imports only the standard library, pydantic and itself.
"""
