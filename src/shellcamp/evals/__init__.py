"""Evaluation, reports and the gate."""
