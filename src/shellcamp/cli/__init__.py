"""Parsing and printing."""
