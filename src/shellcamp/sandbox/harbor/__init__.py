"""Sandboxes on Harbor's environment types, such as its cloud providers.

Harbor is a framework for agent benchmarks. What it calls an environment is a sandbox here, and an environment
type is a provider of sandboxes.

Read `provider.py` first, and then `sandbox.py`. Harbor itself runs in another process, which `worker.py`
starts, and whose code is in `inside/`. A provider can only run a command to its end and copy a file, so
`client.py` and `process.py` build the rest from shell scripts.
"""
