"""Run agents on tasks, and record what happens as rollouts.

Read `episode.py` first, which drives one try at a task. `play.py` lets an agent play such an episode,
`runner.py` runs many at once, and `ray/` puts their environments on the nodes of a cluster.
"""
