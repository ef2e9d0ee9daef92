"""An image that is ready to run."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shellcamp.core.errors import SandboxError
from shellcamp.core.task import Healthcheck, Record

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Image(Record):
    id: str = ""
    """What its builder calls it."""
    layers: dict[str, tuple[str, ...]] = {}
    """For native: mount point -> folders, topmost first. Each gets a writable overlay."""
    read_only: dict[str, str] = {}
    """Mount point -> a folder of the host."""
    env: dict[str, str] = {"PATH": SYSTEM_PATH}
    workdir: str = "/"
    user: str = ""
    entrypoint: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    bash: str = "/bin/bash"
    on_host: bool = False
    """Its programs are the host's."""
    python: str = ""
    """Where the host has the copy of this program's Python that the image holds."""
    sizes: dict[str, int] = {}
    """Bytes by layer. Images that share a layer name it alike."""
    lock: str = ""
    """A file that is locked while the image must not be pruned."""
    notes: tuple[str, ...] = ()
    """How it differs from what the task named."""

    @property
    def attachments(self) -> Path | None:
        """The folder for what was prepared on this image, which is pruned with it."""
        return Path(self.lock).with_suffix("") if self.lock else None

    def is_kept(self) -> bool:
        return not self.lock or os.path.exists(self.lock)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if not self.lock:
            yield
            return
        with ExitStack() as stack:
            try:
                fcntl.flock(stack.enter_context(open(self.lock, "rb", 0)), fcntl.LOCK_SH)
                os.utime(self.lock)
            except FileNotFoundError:
                raise SandboxError("the image was pruned just before its use") from None
            yield
