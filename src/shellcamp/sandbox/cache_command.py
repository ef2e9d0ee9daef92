"""List and prune the cache of images, for `shellcamp cache list` and `shellcamp cache prune`."""

from datetime import datetime
from pathlib import Path

from shellcamp.core.files import cache_folder
from shellcamp.core.task import Record
from shellcamp.sandbox.backend import open_cache
from shellcamp.sandbox.images.cache import own_bytes, total_bytes


class CachedImage(Record):
    """One image in the cache."""

    name: str
    backend: str
    bytes: int
    own_bytes: int
    """The size of the layers that no other cached image has."""
    used: str
    """When it was last used, in local time."""


class CacheListing(Record):
    """The cache's folder, its size with shared layers counted once, and its images."""

    path: Path
    bytes: int
    images: list[CachedImage]


class Pruning(Record):
    """The names of the images that were removed, and the size of those that are left."""

    removed: list[str]
    bytes: int


def list_cache() -> CacheListing:
    """List the cached images, the longest unused first."""
    entries = open_cache().entries()
    images = [entry.image for entry in entries]
    listed = [
        CachedImage(
            name=entry.name,
            backend=entry.backend,
            bytes=total_bytes([entry.image]),
            own_bytes=unshared,
            used=f"{datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}",
        )
        for entry, unshared in zip(entries, own_bytes(images), strict=True)
    ]
    return CacheListing(path=cache_folder(), bytes=total_bytes(images), images=listed)


def prune_cache(keep_gb: float) -> Pruning:
    """Remove the longest unused images until the rest take at most `keep_gb`. Images in use stay."""
    cache = open_cache()
    removed = [entry.name for entry in cache.prune(keep_gb)]
    return Pruning(removed=removed, bytes=total_bytes([entry.image for entry in cache.entries()]))
