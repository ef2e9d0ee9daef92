"""Tool tasks: functions that act on a database, which the agent never sees."""
