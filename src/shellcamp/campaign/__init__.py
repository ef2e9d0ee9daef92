"""`shellcamp loop` runs a campaign: trial after trial towards a goal, with a memory of what was tried.

A trial trains an earlier checkpoint for one stage (SFT, distillation or RL). It must then pass the
campaign's gates, which are hurdles such as a gain on held-out tasks, to be promoted to the best so far.

Start with `loop.py`. A planner (`rule_planner.py` or `model_planner.py`) reads the past trials from
`history.py`, and picks one of the trials that `search_space.py` allows. Then `trial_runner.py` runs it.
"""
