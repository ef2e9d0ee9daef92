"""Find out what a sandbox has written, and hold it to its disk limit.

A sandbox's files are overlays, which show the image's read-only layers and write every change to an *upper*
folder. An upper folder on disk has no quota, so init, the sandbox's process 1, measures it from time to time.
A walk over all files is slow, and is made only when the host's free space has shrunk so much that the sandbox
could be over its limit, or when the last walk is old.
"""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress

_MAX_DEPTH = 400
_MAX_SECONDS_BETWEEN_WALKS = 30
_SLACK_BYTES = 16 << 20
"""How much a sandbox that is over its limit may still write, so that it can be graded or make room."""
_NEARLY_FULL_BYTES = 32 << 20
"""The host's disk counts as full when it has less free space than this."""
_BLOCK_BYTES = 512


def _walk(folder_fd: int, prefix: str, depth: int = 0) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the path and the status of all that lies below a folder. No link is followed."""
    for name in os.listdir(folder_fd):
        with suppress(OSError):  # The sandbox may have removed the entry meanwhile.
            status = os.lstat(name, dir_fd=folder_fd)
            yield f"{prefix}/{name}", status
            if stat.S_ISDIR(status.st_mode) and depth < _MAX_DEPTH:
                inner_fd = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder_fd)
                try:
                    yield from _walk(inner_fd, f"{prefix}/{name}", depth + 1)
                finally:
                    os.close(inner_fd)


class Disk:
    """The files that one sandbox has written.

    `uppers` has a descriptor of each overlay's upper folder, by mount point.
    """

    def __init__(self, uppers: dict[str, int], limit_bytes: int) -> None:
        self._uppers = uppers
        self._limit = limit_bytes
        self._threshold = limit_bytes
        """The size above which processes are killed. It is the limit, until the sandbox has passed that."""
        self._host_ran_full = False
        self._used = 0
        """The size of the sandbox's files at the last walk."""
        self._most_free = self._measure_host()
        """The most free space that the host has had since the last walk."""
        self._walked_at = time.monotonic()

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        for mount_point, upper_fd in self._uppers.items():
            yield from _walk(upper_fd, mount_point.rstrip("/"))

    def _measure_host(self) -> int:
        """Return the free bytes on the host's disk, and remember if it is full."""
        status = os.fstatvfs(self._uppers["/"])
        free = status.f_bavail * status.f_frsize
        if free < _NEARLY_FULL_BYTES:
            self._host_ran_full = True
        return free

    def host_was_full(self) -> bool:
        """Tell whether the host has run out of room, though the sandbox is within its limit."""
        self._measure_host()
        return self._host_ran_full and self._threshold == self._limit

    def written(self) -> list[str]:
        """List the files and links that the sandbox has made or changed."""
        kinds = (stat.S_IFREG, stat.S_IFLNK)
        return [path for path, status in self._entries() if stat.S_IFMT(status.st_mode) in kinds]

    def touched(self) -> list[str]:
        """List every path in the upper folders, which includes folders and the marks of removed files."""
        return [path for path, _ in self._entries()]

    def outgrows_limit(self) -> bool:
        """Tell whether the sandbox's files are over the limit and still growing."""
        free = self._measure_host()
        now = time.monotonic()
        used_at_most = self._used + (self._most_free - free)
        if used_at_most <= self._threshold and now < self._walked_at + _MAX_SECONDS_BETWEEN_WALKS:
            self._most_free = max(self._most_free, free)
            return False
        # A file with several hard links has one inode, and counts once.
        sizes = {status.st_ino: status.st_blocks * _BLOCK_BYTES for _, status in self._entries()}
        self._used = sum(sizes.values())
        self._most_free = free
        self._walked_at = now
        if self._used > self._threshold:
            self._threshold = self._used + _SLACK_BYTES
            return True
        if self._used <= self._limit:
            self._threshold = self._limit
        return False
