"""The live side of a task."""
