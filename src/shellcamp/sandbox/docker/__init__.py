"""The Docker back end. See docs/sandbox.md."""
