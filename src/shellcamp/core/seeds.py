"""Derive random seeds from the identity of the work, such as a task's name and an attempt's number.

No generator is shared, so neither the order of the work nor resuming changes a seed.
"""

import hashlib


def derive_seed(*parts: object) -> int:
    """Hash the `repr` of the parts into a seed. It has 31 bits, so that every server accepts it."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big") >> 1
