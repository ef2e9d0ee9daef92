"""The processes that make and keep native sandboxes. docs/sandbox.md draws their tree.

They run in a bare interpreter, which is cheap to fork, so they import only the standard library
and each other (warm.py has the one exception).
All of it is imported up front: later, an import would read the sandbox's files.
"""
