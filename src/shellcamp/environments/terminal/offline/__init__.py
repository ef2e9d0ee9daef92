"""Run verifiers without a network, by fetching what they download once, before any rollout starts.

Read `layers.py` first. `scripts.py` finds out what a verifier downloads, and the scripts in `inside/` stand
in for apt, curl and uv's installer while it runs.
"""
