"""Seeds that depend on what is drawn, not on when, so that order and resuming change nothing."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Hash the `repr` of the parts into a seed. It has 31 bits, so that every server accepts it."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big") >> 1
