"""Sandboxes on Harbor's environment types, and the process in which Harbor runs."""
