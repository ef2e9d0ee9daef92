"""The kind `openenv`: episodes that an OpenEnv server plays and grades.

Read `environment.py` first. `reader.py` lists a server's tasks, `client.py` speaks its protocol, and
`pool.py` shares its limited sessions among rollouts. `actions.py`, `observations.py` and `rewards.py`
translate between OpenEnv's terms and our tools, texts and scores.
"""
