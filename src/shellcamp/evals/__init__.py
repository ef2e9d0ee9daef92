"""Evaluate an agent on tasks, report its score, and compare two evaluations.

Read `command.py` first, which is `shellcamp eval`. It prepares with `identity.py` and `model.py`,
and `rollouts.py` does the work. `results.py` reads a folder back, `report.py` computes its figures, and
`gate.py` decides whether it beats another. `label.py` and `contamination.py` say why a score is a proxy.
"""
