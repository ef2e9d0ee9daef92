"""The code of the worker process, which runs in Harbor's Python. Read `serve.py` first.

That Python need not have shellcamp, so nothing here may import it.
"""
