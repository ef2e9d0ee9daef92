"""The kind `openenv`: episodes that an OpenEnv server plays and grades.

OpenEnv is a protocol for RL environments on a server. A client resets the environment, and then takes steps:
it sends an action, and gets an observation and a reward.

Read `environment.py` first. `reader.py` lists a server's tasks, `client.py` speaks its protocol, and
`pool.py` shares its limited sessions among rollouts. `actions.py`, `observations.py` and `rewards.py`
translate between OpenEnv's terms and our tools, texts and scores.
"""
