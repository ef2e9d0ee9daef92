"""Records, protocols, settings and errors."""
