"""The code here is sent to the sandbox as text, and runs on the image's own Python, 3.8 or later."""
