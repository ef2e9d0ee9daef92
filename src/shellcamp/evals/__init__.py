"""Evaluate an agent on tasks, report its score, and compare two evaluations.

Read `command.py` first, which is `shellcamp eval`. It prepares with `identity.py` and `model.py`, and
`rollouts.py` does the work. `results.py` reads a folder back, `report.py` computes its figures, and `gate.py`
tests whether one evaluation beats another. A score that cannot be quoted as a benchmark's own is labelled
`proxy`, and `label.py` and `contamination.py` find the reasons for that.

`failures.py` groups failed rollouts by the causes in `diagnosis.py`, `comparison.py` sets several folders
side by side, and `regrade.py` grades stored rollouts again.
"""
