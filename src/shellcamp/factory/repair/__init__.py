"""Revise a task until its audit finds no fault."""
