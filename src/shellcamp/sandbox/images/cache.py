"""Which images are kept, by the content that they were made from."""

import fcntl
import hashlib
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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
_RESERVE_BYTES = 1 << 30


class CacheEntry(Record):
    key: str
    name: str
    backend: str
    image: Image
    used: float = 0


def _key(backend: str, identity: object) -> str:
    return hashlib.sha256(repr((backend, identity)).encode(errors="replace")).hexdigest()[:24]


def tag_of(key: str) -> str:
    return f"localhost/shellcamp:{key}"


def total_bytes(images: Sequence[Image]) -> int:
    return sum({layer: size for image in images for layer, size in image.sizes.items()}.values())


def own_bytes(images: Sequence[Image]) -> list[int]:
    """Of each, the layers that none of the others has."""
    uses = Counter(layer for image in images for layer in image.sizes)
    return [sum(size for layer, size in image.sizes.items() if uses[layer] == 1) for image in images]


class ImageCache:
    def __init__(self, builders: Mapping[str, Builder], cap_gb: float | None = None) -> None:
        self._folder, self.builders, self._cap_gb = cache_folder() / "images", builders, cap_gb

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(filter(Path.exists, (self._folder, *self._folder.parents)))).free

    def _read(self, path: Path) -> CacheEntry | None:
        with suppress(OSError, InputError, ValidationError):  # A damaged entry is made again.
            entry = CacheEntry.model_validate(read_document(path) | {"used": path.stat().st_mtime})
            return entry.model_copy(update={"image": entry.image.model_copy(update={"lock": str(path)})})
        return None

    def entries(self) -> list[CacheEntry]:
        """The longest unused first."""
        return sorted(
            filter(None, map(self._read, self._folder.glob("*.json"))), key=lambda entry: entry.used
        )

    def get(
        self, backend: str, identity: object, name: str, make: Callable[[str], None] | None
    ) -> Image | None:
        """`make` gets a tag, and runs once however many ask at a time. Without it, a miss is None."""
        key = _key(backend, identity)
        path, builder = self._folder / f"{key}.json", self.builders[backend]
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with file_lock(path.with_suffix(".lock")):
            if (entry := self._read(path)) and builder.has(entry.image):
                os.utime(path)
                return entry.image
            if make is None:
                return None
            self._check_room()
            with file_lock(self._folder / "building.lock", fcntl.LOCK_SH):
                try:
                    make(tag_of(key))
                except BuildError:
                    self._check_room()  # A full disk is not the task's fault.
                    raise
                image = builder.describe(tag_of(key))
            write_document(
                path, CacheEntry(key=key, name=name, backend=backend, image=image).model_dump(mode="json")
            )
            if self._cap_gb:
                self.prune(self._cap_gb)  # This one is locked, so it stays.
            return image.model_copy(update={"lock": str(path)})

    def remove(self, backend: str, identity: object) -> None:
        """Remove one image, if the cache has it. Raise BuildError if it is in use."""
        entry = self._read(self._folder / f"{_key(backend, identity)}.json")
        if entry and not self._remove(entry):
            raise BuildError(f"the image of {entry.name} is in use; try again when that run has ended")

    def _check_room(self) -> None:
        if self.free_bytes() < _RESERVE_BYTES:
            raise SandboxError(
                f"less than 1 GB is free for {self._folder.parent}; run `shellcamp cache prune`, "
                "set sandbox.cache_gb, or point SHELLCAMP_CACHE at another disk"
            )

    def prune(self, keep_gb: float) -> list[CacheEntry]:
        """Remove the longest unused until the rest fit. Those in use stay."""
        left, removed = self.entries(), []
        uses = Counter(layer for entry in left for layer in entry.image.sizes)
        total = total_bytes([entry.image for entry in left])
        for entry in left:
            if keep_gb and total <= keep_gb * 1e9:
                break
            if self._remove(entry):
                removed.append(entry)
                uses.subtract(entry.image.sizes.keys())
                total -= sum(size for layer, size in entry.image.sizes.items() if not uses[layer])
        with suppress(OSError), file_lock(self._folder / "building.lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
            for builder in self.builders.values():
                with suppress(BuildError):
                    builder.tidy()
        return removed

    def _remove(self, entry: CacheEntry) -> bool:
        path, now = Path(entry.image.lock), fcntl.LOCK_EX | fcntl.LOCK_NB
        builder = self.builders[entry.backend]
        try:
            with file_lock(path.with_suffix(".lock"), now), file_lock(path, now, "r+"):
                if builder.has(entry.image):
                    builder.remove(tag_of(entry.key))
                path.unlink()
                if entry.image.attachments:
                    shutil.rmtree(entry.image.attachments, ignore_errors=True)
                return True
        except (BuildError, SandboxError) as error:
            logger.warning("cannot remove the image of %s: %s", entry.name, error)
        except OSError:
            pass
        return False
