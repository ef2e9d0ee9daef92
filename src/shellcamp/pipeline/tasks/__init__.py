"""The `tasks` commands."""
