"""Terminal tasks: a shell in a sandbox, graded by the task's own tests."""
