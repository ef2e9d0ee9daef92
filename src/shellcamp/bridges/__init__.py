"""Ways for an outsider to play shellcamp's tasks, in the place of one of its agents.

- `server/` offers tasks to OpenEnv's clients, and `trl/` offers them to TRL's GRPOTrainer. Both drive a
  `ClientEpisode`, so read `client_episode.py` first.
- `mcp_session.py` offers one task to an MCP client, and `shell.py` offers one to a person.
- `harbor_env.py` lets Harbor run its own trials in the native sandbox.
"""
