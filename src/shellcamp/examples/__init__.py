"""Run the newest examples of a folder, remember how they did, and propose patches."""
