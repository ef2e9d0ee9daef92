"""Tasks from a Python repository: from its merged changes, and from bugs put into it."""
