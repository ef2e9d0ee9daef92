"""What training pays beyond pass or fail: rubrics and the behaviour judge.

Read `rubric.py` first. `train/rewards.py` combines its result and the judge's into a `Payment`. None of this
changes the score of an evaluation, which follows `core/scoring.py` alone.
"""
