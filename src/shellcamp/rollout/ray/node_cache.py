"""Where a node keeps the parcels that it was sent, from one run to the next."""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from shellcamp.core.files import cache_folder, file_lock
from shellcamp.rollout.ray import bundles

MAX_BYTES, MAX_BUNDLES = 10 * 10**9, 2000
_GRACE_SECONDS = 60
"""A parcel that has just come is about to be used."""


class NotCached(Exception):
    """The driver has to send it."""


class NodeCache:
    """A folder for each, and a file that holds its size and is locked while it is in use."""

    def __init__(self) -> None:
        self.folder = cache_folder() / "received"
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # It holds tests and solutions.

    def hold(self, key: str) -> IO[bytes]:
        """It stays until the result is closed."""
        mark = self.folder / f"{key}.size"
        try:
            file = mark.open("rb", 0)
        except FileNotFoundError:
            raise NotCached(key) from None
        fcntl.flock(file, fcntl.LOCK_SH)
        if not os.fstat(file.fileno()).st_nlink:
            file.close()
            raise NotCached(key)
        os.utime(mark)
        return file

    def put(self, key: str, archive: IO[bytes]) -> None:
        """The mark comes last, so a folder without one is what a crash left."""
        mark, draft = self.folder / f"{key}.size", self.folder / "size.partial"
        with file_lock(self.folder / "writing.lock"):  # Other runs may share the node.
            self._make_room()
            if not mark.exists():
                (self.folder / key).mkdir()
                bundles.unpack(archive, self.folder / key)
                draft.write_text(str(archive.seek(0, os.SEEK_END)))
                draft.rename(mark)

    def _make_room(self) -> None:
        marks = sorted((mark.stat().st_mtime, mark) for mark in self.folder.glob("*.size"))
        sizes = {mark.stem: int(mark.read_text() or 0) for _, mark in marks}
        total = sum(sizes.values())
        for used, mark in marks:
            if (total <= MAX_BYTES and len(sizes) < MAX_BUNDLES) or used > time.time() - _GRACE_SECONDS:
                break
            with suppress(BlockingIOError), mark.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                mark.unlink()
                total -= sizes.pop(mark.stem)
        for entry in list(os.scandir(self.folder)):
            if entry.is_dir() and entry.name not in sizes:
                _remove(Path(entry.path))


def _remove(folder: Path) -> None:
    for parent, folders, _ in os.walk(folder):  # Some may be read-only.
        for path in (Path(parent, name) for name in folders):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder)
