"""Prove a task sound, or show what is wrong with it.

An audit runs probes whose right verdict is known, and reports a finding wherever the verifier gives another.
Read `records.py` for what an audit finds, and then `auditor.py`, which lists each kind's checks in their
order. The checks themselves are in `terminal/`, `tool_replays.py` and `tool_injection.py`. `evidence.py`
stores an audit, `recheck.py` runs a stored one again, and `command.py` has the commands' functions.
"""
