"""A live Python in a sandbox, in which an environment's tools are functions."""
