"""Reach the entries below a folder without following a link, and recognise an entry that has changed.

Both the user's folder and the sandbox's view of it may hold links that lead anywhere. So a path is opened one
part at a time, each part relative to the descriptor of the one before. Paths here are relative, with `/`
between their parts, and the top folder itself is "".
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
"""The flags that open a folder, and refuse a link to one."""


class Stamp(NamedTuple):
    """What `lstat` says of an entry, as far as that shows whether the entry has changed."""

    mode: int
    inode: int
    size: int = 0
    modified_ns: int = 0
    changed_ns: int | None = None
    """The time of the inode's last change, which no program can set back. It is None if it tells nothing."""

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        """Make an entry's stamp. A folder's has no size and no times, since those follow its entries."""
        if stat.S_ISDIR(status.st_mode):
            return cls(status.st_mode, status.st_ino)
        # Replacing one name of a file with several hard links moves the time of change of all the others.
        changed_ns = status.st_ctime_ns if status.st_nlink == 1 else None
        return cls(status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, changed_ns)

    @property
    def is_folder(self) -> bool:
        """Whether the entry is a folder, and not a link to one."""
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        """Whether the entry is a regular file."""
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        """Whether the entry is a symbolic link."""
        return stat.S_ISLNK(self.mode)

    @property
    def permissions(self) -> int:
        """The bits for reading, writing and running, and a folder's sticky bit, but no set-id bit."""
        return self.mode & (0o1777 if self.is_folder else 0o777)


def is_unchanged(before: Stamp | None, now: Stamp | None) -> bool:
    """Tell whether an entry is still as it was. None stands for an entry that does not exist."""
    if before and now and before.changed_ns is None:
        now = now._replace(changed_ns=None)
    return before == now


def join(folder: str, name: str) -> str:
    """Return the path of an entry of a folder."""
    return f"{folder}/{name}" if folder else name


def parent_of(path: str) -> str:
    """Return the path of the folder that holds an entry."""
    return path.rpartition("/")[0]


class Tree:
    """All that lies below one open folder. The caller closes the descriptor."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @contextmanager
    def folder(self, path: str, *, make: bool = False) -> Iterator[int]:
        """Open a folder, and yield its descriptor. With `make`, missing folders are made on the way."""
        fd = os.open(".", OPEN_FOLDER, dir_fd=self.fd)
        try:
            for name in path.split("/") if path else ():
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                outer_fd, fd = fd, os.open(name, OPEN_FOLDER, dir_fd=fd)
                os.close(outer_fd)
            yield fd
        finally:
            os.close(fd)

    @contextmanager
    def place(self, path: str, *, make: bool = False) -> Iterator[tuple[int, str]]:
        """Yield the descriptor of an entry's folder and the entry's name, for the functions of `os`."""
        folder, _, name = path.rpartition("/")
        with self.folder(folder, make=make) as fd:
            yield fd, name

    @contextmanager
    def location(self, path: str) -> Iterator[str]:
        """Yield a path that leads to an entry, for those functions of `os` that take no `dir_fd`."""
        with self.place(path) as (fd, name):
            yield f"/proc/self/fd/{fd}/{name}"

    def stamp(self, path: str) -> Stamp | None:
        """Return an entry's stamp, or None if the entry is missing or only a link leads to it."""
        with suppress(FileNotFoundError, NotADirectoryError), self.place(path) as (fd, name):
            return Stamp.of(os.lstat(name, dir_fd=fd))
        return None

    def entries(self, folder: str) -> dict[str, Stamp]:
        """Return the stamp of each entry of a folder, by its name."""
        stamps = {}
        with self.folder(folder) as fd:
            for name in os.listdir(fd):
                with suppress(FileNotFoundError):  # It has been removed since it was listed.
                    stamps[name] = Stamp.of(os.lstat(name, dir_fd=fd))
        return stamps

    def open(self, path: str) -> IO[bytes]:
        """Open a file for reading. If a named pipe has taken its place, this does not wait for a writer."""
        with self.place(path) as (fd, name):
            return open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd), "rb")

    def link_target(self, path: str) -> str:
        """Return the text of a symbolic link."""
        with self.place(path) as (fd, name):
            return os.readlink(name, dir_fd=fd)
