"""Keep images by the content that they were made from, and prune those that have long been unused.

The images themselves lie in their builders' stores. The cache has a file KEY.json for each, whose time of
modification is the image's last use. Several processes may share the cache, and agree through three locks:

- KEY.lock is held while the image is looked up, made or removed.
- KEY.json itself is held, shared, by every sandbox and build that uses the image.
- building.lock is held, shared, by every pull and build, so that nothing is tidied away under them.
"""

import fcntl
import hashlib
import logging
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from shellcamp.core.errors import BuildError, InputError, SandboxError
from shellcamp.core.files import cache_folder, file_lock
from shellcamp.core.task import Record
from shellcamp.sandbox.images.builder import Builder
from shellcamp.sandbox.images.image import Image
from shellcamp.store.documents import read_document, write_document

logger = logging.getLogger(__name__)
_MIN_FREE_BYTES = 1 << 30
_DEFAULT_SHARE = 0.8
"""The default cap, as a share of the cache's room, which is what it holds plus what is free on its disk."""
_PRUNED_SHARE = 0.7
"""The share down to which it is then pruned, so that not every further image starts another pruning."""
_EXCLUSIVE_OR_FAIL = fcntl.LOCK_EX | fcntl.LOCK_NB


class CacheEntry(Record):
    """The cache's record of one image."""

    key: str
    """A hash of the back end and of what the image was made from."""
    name: str
    """What to call the image in a listing: its own name, or the folder that it was built from."""
    backend: str
    image: Image
    used: float = 0
    """When the image was last used, in seconds since 1970."""


def _key(backend: str, identity: object) -> str:
    return hashlib.sha256(repr((backend, identity)).encode(errors="replace")).hexdigest()[:24]


def _tag(key: str) -> str:
    return f"localhost/shellcamp:{key}"


def _count_layer_uses(images: Iterable[Image]) -> Counter[str]:
    """Count how many of the images have each layer."""
    uses: Counter[str] = Counter()
    for image in images:
        uses.update(image.sizes.keys())
    return uses


def total_bytes(images: Sequence[Image]) -> int:
    """Return the disk space that these images take together. A layer that several share counts once."""
    sizes: dict[str, int] = {}
    for image in images:
        sizes |= image.sizes
    return sum(sizes.values())


def own_bytes(images: Sequence[Image]) -> list[int]:
    """Return, for each image, the size of its layers that none of the other images has."""
    uses = _count_layer_uses(images)
    return [sum(size for layer, size in image.sizes.items() if uses[layer] == 1) for image in images]


def _free_bytes(folder: Path) -> int:
    """Return the free space on a folder's disk, even if the folder does not exist or cannot be seen."""
    while not os.path.exists(folder):
        folder = folder.parent
    return shutil.disk_usage(folder).free


class ImageCache:
    """The cached images of every back end's builder.

    A new image that takes the cache over its cap prunes old ones. The cap is `cap_gb`, or else follows the
    size of the disk.

    An image's `identity` is any value whose `repr` covers all that the image is made from.
    """

    def __init__(self, builders: Mapping[str, Builder], cap_gb: float | None = None) -> None:
        self.builders = builders
        self._folder = cache_folder() / "images"
        self._cap_gb = cap_gb
        self._reserve_bytes = math.inf
        """The free space below which the default cap may be passed, as of the last count of the cache."""

    def free_bytes(self) -> int:
        """Return the free space on the cache's disk, even if the cache's folder does not exist yet."""
        return _free_bytes(self._folder)

    def _read(self, path: Path) -> CacheEntry | None:
        """Read an entry. One that is missing or damaged gives None, and its image is then made again."""
        with suppress(OSError, InputError, ValidationError):
            entry = CacheEntry.model_validate(read_document(path) | {"used": path.stat().st_mtime})
            return entry.model_copy(update={"image": entry.image.model_copy(update={"lock": str(path)})})
        return None

    def entries(self) -> list[CacheEntry]:
        """List the cached images, the longest unused first."""
        entries = [self._read(path) for path in self._folder.glob("*.json")]
        return sorted((entry for entry in entries if entry), key=lambda entry: entry.used)

    def get(
        self, backend: str, identity: object, name: str, make: Callable[[str], None] | None
    ) -> Image | None:
        """Return a cached image. If it is missing, have `make` make it, or without `make` return None.

        `backend` is "native" or "docker", `identity` covers what the image is made from, and `name` is shown
        in listings. `make` gets the tag to give the image. It runs once, however many threads and processes
        ask at a time.
        """
        key = _key(backend, identity)
        path = self._folder / f"{key}.json"
        builder = self.builders[backend]
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with file_lock(path.with_suffix(".lock")):
            entry = self._read(path)
            if entry and builder.has(entry.image):
                os.utime(path)
                return entry.image
            if make is None:
                return None
            self._check_room()
            with file_lock(self._folder / "building.lock", fcntl.LOCK_SH):
                try:
                    make(_tag(key))
                except BuildError:
                    self._check_room()  # A full disk is not the task's fault.
                    raise
                image = builder.describe(_tag(key))
            entry = CacheEntry(key=key, name=name, backend=backend, image=image)
            write_document(path, entry.model_dump(mode="json"))
            self._keep_within_cap(builder)  # The new image is still locked, so it stays.
            return image.model_copy(update={"lock": str(path)})

    def _keep_within_cap(self, builder: Builder) -> None:
        """Prune the cache if the image that `builder` has just made took it over its cap."""
        if self._cap_gb:
            self.prune(self._cap_gb)
            return
        store = builder.store_folder()
        if store is None:
            return
        free = _free_bytes(store)
        if free >= self._reserve_bytes:  # This spares a cache of thousands a count after each build.
            return
        held = total_bytes([entry.image for entry in self.entries()])
        room = held + free
        self._reserve_bytes = (1 - _DEFAULT_SHARE) * room
        if held > _DEFAULT_SHARE * room:
            self.prune(_PRUNED_SHARE * room / 1e9)

    def _check_room(self) -> None:
        if self.free_bytes() < _MIN_FREE_BYTES:
            raise SandboxError(
                f"less than 1 GB is free for {self._folder.parent}; run `shellcamp cache prune`, "
                "set sandbox.cache_gb, or point SHELLCAMP_CACHE at another disk"
            )

    def remove(self, backend: str, identity: object) -> None:
        """Remove one image, if the cache has it. Raise BuildError if it is in use."""
        entry = self._read(self._folder / f"{_key(backend, identity)}.json")
        if entry and not self._try_to_remove(entry):
            raise BuildError(f"the image of {entry.name} is in use; try again when that run has ended")

    def prune(self, keep_gb: float) -> list[CacheEntry]:
        """Remove and return the longest unused images, until the rest take `keep_gb`.

        Images in use stay. A gigabyte is 10^9 bytes.
        """
        entries = self.entries()
        images = [entry.image for entry in entries]
        uses = _count_layer_uses(images)
        total = total_bytes(images)
        removed = []
        for entry in entries:
            if keep_gb and total <= keep_gb * 1e9:
                break
            if self._try_to_remove(entry):
                removed.append(entry)
                uses.subtract(entry.image.sizes.keys())
                total -= sum(size for layer, size in entry.image.sizes.items() if not uses[layer])
        with suppress(OSError), file_lock(self._folder / "building.lock", _EXCLUSIVE_OR_FAIL):
            for builder in self.builders.values():
                with suppress(BuildError):
                    builder.tidy()
        return removed

    def _try_to_remove(self, entry: CacheEntry) -> bool:
        """Remove an image and the files that were prepared on it, and tell whether that worked."""
        path = Path(entry.image.lock)
        builder = self.builders[entry.backend]
        try:
            with (
                file_lock(path.with_suffix(".lock"), _EXCLUSIVE_OR_FAIL),
                file_lock(path, _EXCLUSIVE_OR_FAIL, "r+"),
            ):
                if builder.has(entry.image):
                    builder.remove(_tag(entry.key))
                path.unlink()
                if entry.image.attachments:
                    shutil.rmtree(entry.image.attachments, ignore_errors=True)
                return True
        except (BuildError, SandboxError) as error:
            logger.warning("cannot remove the image of %s: %s", entry.name, error)
        except OSError:
            pass  # The image is in use, or another process has just removed it.
        return False
