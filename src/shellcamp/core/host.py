"""What this machine has to spare."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
"""Where a container sees its limit on memory, with cgroups of version 2 and of version 1."""


def usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory() -> int:
    """Return the bytes of main memory that this process could still take without swapping."""
    free = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit the file is missing, or says "max".
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return max(0, free)
