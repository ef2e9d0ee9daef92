"""The native back end: Linux namespaces and an overlay, with no daemon. See docs/sandbox.md."""
