"""What training pays beyond pass or fail: rubrics and the behaviour judge.

A rubric is a weighted sum of parts, such as correctness and format. The judge is a model that scores how the
agent went about its task.

Read `rubric.py` first. `train/rewards.py` combines its result and the judge's into a `Payment`. None of this
changes the score of an evaluation, which follows `core/scoring.py` alone.
"""
