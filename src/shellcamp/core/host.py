"""What this machine has to spare."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")


class _MemoryNames(NamedTuple):
    """What one version of cgroups calls the files and the statistics of its memory controller."""

    limit: str
    usage: str
    file_cache: tuple[str, ...]


_MEMORY_NAMES = {
    "": _MemoryNames("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _MemoryNames(
        "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}
"""A key is a controller as /proc/self/cgroup names it: empty for version 2, `memory` for version 1."""


def usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory() -> int:
    """Return the bytes of main memory that this process could still take without swapping."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """Yield the bytes that are left under each limit on this process, as of a container or a SLURM job."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for line in lines:
        _, controller, path = line.split(":", 2)
        if not (names := _MEMORY_NAMES.get(controller)):
            continue
        own = Path(path.lstrip("/"))
        for cgroup in (own, *own.parents):
            # A container sees only its own part of the tree, and a cgroup without a limit says "max".
            with suppress(OSError, ValueError):
                yield _room_in(_CGROUP_MOUNT / controller / cgroup, names)


def _room_in(cgroup: Path, names: _MemoryNames) -> int:
    """Return the bytes left in a cgroup. Cached files count as free, since the kernel can drop them."""
    limit, usage = (int((cgroup / name).read_text()) for name in (names.limit, names.usage))
    statistics = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return limit - usage + sum(int(statistics.get(name, 0)) for name in names.file_cache)
