"""Runs in Harbor's Python, which need not have shellcamp. Nothing here may import it."""
