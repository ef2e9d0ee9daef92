"""Environments on the nodes of a Ray cluster. Agents and the model stay in the driver."""
