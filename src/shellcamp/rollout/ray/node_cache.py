"""The cache in which a node keeps the bundles that it was sent, from one run to the next.

Each bundle is unpacked into a folder `KEY`. Beside it lies a marker `KEY.size`, which holds its size,
has the time of its last use, and is locked while the bundle is in use. Several runs may share the cache.

A bundle is an archive of files from the driver, which is the process that runs the recipe.
"""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from shellcamp.core.files import cache_folder, file_lock
from shellcamp.rollout.ray import bundles

MAX_BYTES = 10 * 10**9
MAX_BUNDLES = 2000
_GRACE_SECONDS = 60
"""A bundle is safe from eviction for this long, since one that has just come is about to be used."""


class MissingBundle(Exception):
    """The node lacks the bundle whose key is the argument, so the driver has to send it."""


class NodeCache:
    """A node's bundles by their keys. When it is full, those that were unused the longest are evicted."""

    def __init__(self) -> None:
        self.folder = cache_folder() / "received"
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # It holds tests and solutions.

    def hold(self, key: str) -> IO[bytes]:
        """Lock a bundle against eviction, and return the open file whose closing releases the lock.

        Raise `MissingBundle` if the cache does not have the bundle.
        """
        marker = self.folder / f"{key}.size"
        try:
            file = marker.open("rb", 0)
        except FileNotFoundError:
            raise MissingBundle(key) from None
        fcntl.flock(file, fcntl.LOCK_SH)
        if not os.fstat(file.fileno()).st_nlink:  # The bundle was evicted before the lock was taken.
            file.close()
            raise MissingBundle(key)
        os.utime(marker)
        return file

    def put(self, key: str, archive: IO[bytes]) -> None:
        """Unpack a bundle into the cache. Its marker comes last, so a folder without one is incomplete."""
        marker = self.folder / f"{key}.size"
        draft = self.folder / "size.partial"
        with file_lock(self.folder / "writing.lock"):
            self._make_room()
            if not marker.exists():
                (self.folder / key).mkdir()
                bundles.unpack(archive, self.folder / key)
                draft.write_text(str(archive.seek(0, os.SEEK_END)))
                draft.rename(marker)

    def _make_room(self) -> None:
        """Evict idle bundles until the cache is within its limits, and delete folders without a marker."""
        markers = sorted((marker.stat().st_mtime, marker) for marker in self.folder.glob("*.size"))
        sizes = {marker.stem: int(marker.read_text() or 0) for _, marker in markers}
        total = sum(sizes.values())
        for last_used, marker in markers:
            has_room = total <= MAX_BYTES and len(sizes) < MAX_BUNDLES
            if has_room or last_used > time.time() - _GRACE_SECONDS:
                break
            with suppress(BlockingIOError), marker.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                marker.unlink()
                total -= sizes.pop(marker.stem)
        for entry in list(os.scandir(self.folder)):
            if entry.is_dir() and entry.name not in sizes:
                _remove(Path(entry.path))


def _remove(folder: Path) -> None:
    """Delete a folder, even if folders inside it are read-only."""
    for parent, folders, _ in os.walk(folder):
        for name in folders:
            path = Path(parent, name)
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder)
