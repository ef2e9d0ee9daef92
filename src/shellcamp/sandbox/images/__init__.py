"""Images: pulled, built or stood in for, and cached."""
