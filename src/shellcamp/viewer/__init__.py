"""A read-only window into runs and campaigns."""
