"""Find where this program may make cgroups, and choose the limits to write in them.

A cgroup is a folder of a special file system, and limits the processes that have joined it. Each resource has
a *controller*, such as `memory`. Version 1 of cgroups mounts a separate tree for each controller. Version 2
has one tree, in which a cgroup lists in `cgroup.subtree_control` the controllers that its children get.
"""

import functools
import os
from contextlib import suppress
from pathlib import Path

from shellcamp.core.task import Limits
from shellcamp.sandbox.native.launcher.wire import Cgroup

_CONTROLLERS = ("cpu", "memory", "pids")
_CPU_PERIOD_MICROSECONDS = 100_000
"""A cgroup gets its quota of CPU time anew in each period. This length is the kernel's default."""
_MIN_CPU_QUOTA_MICROSECONDS = 1000
_VERSION_2 = ""
"""In /proc/self/cgroup, the tree of version 2 is the one that names no controller."""


@functools.cache
def parents() -> dict[str, tuple[str, int]]:
    """Return, for each controller that this program can use, a folder to make cgroups in and its version.

    An example is `{"memory": ("/sys/fs/cgroup/memory", 1)}`.
    """
    found: dict[str, tuple[str, int]] = {}
    with suppress(OSError):
        own_cgroups = _own_cgroups()
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            _, _, _, root, mount_point, *_, file_system, _, options = line.split(" ")
            if file_system == "cgroup2":
                trees = [_VERSION_2]
            elif file_system == "cgroup":
                trees = [name for name in _CONTROLLERS if name in options.split(",")]
            else:
                continue
            for tree in trees:
                if not own_cgroups[tree].is_relative_to(root):  # A mount may show only a part of the tree.
                    continue
                own_folder = mount_point / own_cgroups[tree].relative_to(root)
                if tree != _VERSION_2:
                    if os.access(own_folder, os.W_OK):
                        found[tree] = str(own_folder), 1
                elif parent := _version_2_parent(own_folder, Path(mount_point)):
                    enabled = (parent / "cgroup.subtree_control").read_text().split()
                    found |= {name: (str(parent), 2) for name in _CONTROLLERS if name in enabled}
    return found


def _own_cgroups() -> dict[str, Path]:
    """Return the path of this process's cgroup in each controller's tree."""
    cgroups: dict[str, Path] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        cgroups |= dict.fromkeys(controllers.split(","), Path(path))
    return cgroups


def _version_2_parent(own_folder: Path, mount_point: Path) -> Path | None:
    """Find the nearest cgroup, from this process's own upwards, in which children with limits can be made.

    A cgroup that holds processes cannot have such children, unless it is the root of the tree. So the
    sandboxes' cgroups usually lie beside this process's own.
    """
    for folder in (own_folder, *own_folder.parents):
        if folder.is_relative_to(mount_point) and os.access(folder / "cgroup.procs", os.W_OK):
            control = folder / "cgroup.subtree_control"
            if (
                folder != own_folder or not (folder / "cgroup.type").exists()
            ):  # Only the root lacks that file.
                for name in set(_CONTROLLERS) - set(control.read_text().split()):
                    with suppress(OSError):
                        control.write_text(f"+{name}")
            if control.read_text().strip():
                return folder
    return None


def plan(limits: Limits, processes: int) -> tuple[list[Cgroup], list[str]]:
    """Return the cgroups that enforce a sandbox's limits, and the needed controllers that this host lacks."""
    # For each controller, these are the files to write under version 1 and under version 2.
    wanted: dict[str, dict[int, dict[str, object]]] = {
        "pids": {1: {"pids.max": processes}, 2: {"pids.max": processes}}
    }
    if limits.memory_mb:
        size = limits.memory_mb << 20
        wanted["memory"] = {  # Both versions are told to allow no swap on top of the limit.
            1: {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size},
            2: {"memory.max": size, "memory.swap.max": 0},
        }
    if limits.cpus:
        quota = max(_MIN_CPU_QUOTA_MICROSECONDS, int(limits.cpus * _CPU_PERIOD_MICROSECONDS))
        wanted["cpu"] = {
            1: {"cpu.cfs_quota_us": quota},
            2: {"cpu.max": f"{quota} {_CPU_PERIOD_MICROSECONDS}"},
        }
    cgroups: dict[str, Cgroup] = {}
    for controller in wanted.keys() & parents().keys():
        parent, version = parents()[controller]
        # `tasks` moves a single thread, which unlike moving a process takes no system-wide lock.
        join = "tasks" if version == 1 else "cgroup.procs"
        cgroup = cgroups.setdefault(parent, Cgroup(parent=parent, limits={}, join=join))
        cgroup["limits"] |= {file: str(value) for file, value in wanted[controller][version].items()}
    return list(cgroups.values()), sorted(wanted.keys() - parents().keys())
