"""Isolated places to run commands."""
