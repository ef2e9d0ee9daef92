"""`shellcamp loop` runs trial after trial towards a goal, with a memory of what was tried.

Start with `loop.py`. A planner (`rule_planner.py` or `model_planner.py`) reads the `history.py` and picks a
trial from the `search_space.py`. Then `trial_runner.py` trains it and takes it through the gates.
"""
