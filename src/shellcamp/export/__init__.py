"""`shellcamp export` writes a run's rollouts or weights in the forms that other tools read.

Start with `export.py`, which lists the formats and leads to the module of each.
"""
