"""The checks for terminal tasks."""
