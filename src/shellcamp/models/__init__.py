"""Messages in, a message out, with every turn recorded."""
