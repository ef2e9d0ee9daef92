"""A recipe and its stages."""
