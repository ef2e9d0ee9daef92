"""Questions: an answer that is compared with the true one on the host."""
