"""Ways for another program or a person to do shellcamp's tasks, in the place of one of its agents.

`server/` offers tasks to clients of OpenEnv, a protocol for RL environments. `trl/` offers them to the
GRPOTrainer of TRL, a training library. Both drive a `ClientEpisode`, so read `client_episode.py` first.

`mcp_session.py` offers one task to a client of the Model Context Protocol (MCP), and `shell.py` offers one to
a person. `harbor_env.py` lets Harbor, a framework for evaluating agents, use shellcamp's native sandbox.
"""
