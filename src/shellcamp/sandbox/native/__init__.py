"""The native back end, which makes sandboxes from Linux's namespaces and needs no daemon.

Read `sandbox.py` first. It is the side of the owner, the shellcamp process that uses the sandbox. The
processes that build and run a sandbox are in `launcher/`, whose `__init__.py` explains the Linux terms.
"""
