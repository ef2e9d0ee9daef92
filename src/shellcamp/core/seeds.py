"""Seeds that depend on what is drawn, not on when, so that order and resuming change nothing."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A 31-bit seed, which every server accepts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big") >> 1
