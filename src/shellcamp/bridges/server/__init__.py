"""`shellcamp serve` offers tasks over OpenEnv's protocol. It needs the `openenv` extra.

Start with `command.py`. A request comes in through `app.py`, and then `sockets.py` or `rpc.py`. It reaches
the client's session in `sessions.py`, whose `ServedEpisode` plays the task.
"""
