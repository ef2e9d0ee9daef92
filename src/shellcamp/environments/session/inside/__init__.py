"""What runs in the sandbox, under its own python3. It is sent as text, and uses only the standard library."""
