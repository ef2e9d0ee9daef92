"""Read the overlays' record of what a sandbox has written."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress

_DEEPEST = 400
_WALK_SECONDS = 30
_SLACK = 16 << 20
_FULL = 32 << 20


def _walk(folder: int, prefix: str, depth: int = 0) -> Iterator[tuple[str, os.stat_result]]:
    for name in os.listdir(folder):
        with suppress(OSError):  # It went meanwhile.
            status = os.lstat(name, dir_fd=folder)
            yield f"{prefix}/{name}", status
            if stat.S_ISDIR(status.st_mode) and depth < _DEEPEST:
                inner = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                try:
                    yield from _walk(inner, f"{prefix}/{name}", depth + 1)
                finally:
                    os.close(inner)


class Disk:
    def __init__(self, uppers: dict[str, int], limit: int) -> None:
        self._uppers, self._limit, self._ceiling = uppers, limit, limit
        self._full = False
        self._used, self._free, self._walked = 0, self._host_free(), time.monotonic()

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        for target, folder in self._uppers.items():
            yield from _walk(folder, target.rstrip("/"))

    def _host_free(self) -> int:
        status = os.fstatvfs(self._uppers["/"])
        self._full |= (free := status.f_bavail * status.f_frsize) < _FULL
        return free

    def host_was_full(self) -> bool:
        """Has the host run out of room before the sandbox did?"""
        self._host_free()
        return self._full and self._ceiling == self._limit

    def written(self) -> list[str]:
        kinds = (stat.S_IFREG, stat.S_IFLNK)
        return [path for path, status in self._entries() if stat.S_IFMT(status.st_mode) in kinds]

    def touched(self) -> list[str]:
        return [path for path, _ in self._entries()]

    def outgrows_limit(self) -> bool:
        """Is it over the limit and still growing? A walk is dear, so the host's free space decides when."""
        free, now = self._host_free(), time.monotonic()
        if self._used + self._free - free <= self._ceiling and now < self._walked + _WALK_SECONDS:
            self._free = max(self._free, free)
            return False
        self._used = sum({status.st_ino: status.st_blocks * 512 for _, status in self._entries()}.values())
        self._free, self._walked = free, now
        over = self._used > self._ceiling
        if over or self._used <= self._limit:
            # Past the limit some slack is given, so that the grader and commands that make room can run.
            self._ceiling = self._used + _SLACK if over else self._limit
        return over
