"""Episodes on an OpenEnv server."""
