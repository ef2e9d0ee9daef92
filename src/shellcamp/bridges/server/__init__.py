"""Our tasks over OpenEnv's protocol. Needs the `openenv` extra."""
