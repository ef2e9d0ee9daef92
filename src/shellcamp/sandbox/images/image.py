"""The record of an image that is ready to run."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shellcamp.core.errors import SandboxError
from shellcamp.core.task import Healthcheck, Record

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
"""The PATH that Docker gives an image which sets none."""


class Image(Record):
    """Where an image's files are, and the settings with which its programs run."""

    id: str = ""
    """The name by which its builder knows it."""
    layers: dict[str, tuple[str, ...]] = {}
    """For the native back end, the folders of each writable overlay, topmost first, by mount point.

    An overlay shows several read-only folders as one tree. An example is `{"/": (top_layer, base_layer)}`.
    """
    read_only: dict[str, str] = {}
    """The host's folders that a sandbox gets read-only, by mount point."""
    env: dict[str, str] = {"PATH": SYSTEM_PATH}
    workdir: str = "/"
    user: str = ""
    entrypoint: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    bash: str = "/bin/bash"
    """The path of bash inside the image."""
    on_host: bool = False
    """Whether its programs are the host's."""
    python: str = ""
    """If the image holds a copy of this program's Python, the host's folder of that copy."""
    sizes: dict[str, int] = {}
    """The bytes of each layer. Images that share a layer have the same name for it."""
    lock: str = ""
    """For a cached image, the file of its cache entry, which is locked while the image must not be pruned."""
    notes: tuple[str, ...] = ()
    """The ways in which it differs from what the task asked for. They become a sandbox's warnings."""

    @property
    def attachments(self) -> Path | None:
        """Return the folder for files that were prepared on this image, such as a verifier's downloads.

        The folder is pruned with the image. An image that is not cached has none.
        """
        return Path(self.lock).with_suffix("") if self.lock else None

    def is_kept(self) -> bool:
        """Tell whether the image still exists, which it does unless it has been pruned from the cache."""
        return not self.lock or os.path.exists(self.lock)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the image from being pruned during a `with` block, and record that it was used."""
        if not self.lock:
            yield
            return
        with ExitStack() as stack:
            try:
                lock_file = stack.enter_context(open(self.lock, "rb", 0))
                fcntl.flock(lock_file, fcntl.LOCK_SH)
                os.utime(self.lock)
            except FileNotFoundError:
                raise SandboxError("the image was pruned just before its use") from None
            yield
