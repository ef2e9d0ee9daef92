"""The Docker back end, which drives a daemon through the `docker` command.

Read `sandbox.py` first. `launch.py` writes the commands that start a sandbox's containers, and `compose.py`
reads and checks a task's Compose file.
"""
