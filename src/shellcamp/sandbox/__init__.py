"""Sandboxes: the isolated places in which the commands of tasks and agents run.

Read `backend.py` first. It chooses a back end, has `images/` ready a task's images, and makes sandboxes that
implement the `Sandbox` protocol of `core/protocols.py`. The back ends are `native/` (Linux namespaces),
`docker/` and `harbor/` (cloud providers, reached through the benchmark framework Harbor), and `base.py` holds
what they share. `shell.py` keeps an agent's bash alive in a sandbox of any back end.
"""
