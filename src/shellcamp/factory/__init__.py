"""Make tasks, check them, and arrange them into sets.

`curriculum/`, `importing/`, `mine/` and `synth/` make tasks. `audit/` checks them, `repair/` revises those
that have faults, and `repo2env/` labels them with the result. `sets/` works on many tasks at once.

Read `probes.py` first. Every check is a probe, which is a script that runs in an agent's place.
"""
