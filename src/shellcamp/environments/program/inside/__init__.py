"""The code here runs in the sandbox, on Python 3.8 or later, with nothing but the standard library."""
