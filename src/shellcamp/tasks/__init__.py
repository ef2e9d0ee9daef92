"""Reading tasks from disk."""
