"""`shellcamp serve` offers tasks over OpenEnv's protocol. It needs the `openenv` extra.

OpenEnv is a protocol for RL environments: a client sends `reset` to start an episode, which is one attempt at
a task, and then `step` for each action.

Start with `command.py`. A request comes in through `app.py`, and then `sockets.py` or `rpc.py`. It reaches
the client's session in `sessions.py`, whose `ServedEpisode` plays the task.
"""
