"""Running agents on tasks."""
