"""Runs in the sandbox, on Python 3.8 or later with nothing but its standard library."""
