"""The helpers and fixtures that several test modules share."""
