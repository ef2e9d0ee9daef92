"""Where this program may make cgroups, and what to write in them."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from shellcamp.core.task import Limits
from shellcamp.sandbox.native.launcher.wire import Cgroup

_CONTROLLERS = ("cpu", "memory", "pids")
_PERIOD = 100_000


@functools.cache
def parents() -> dict[str, tuple[str, int]]:
    """Controller -> a folder to make groups in, and its version of cgroups."""
    found: dict[str, tuple[str, int]] = {}
    with suppress(OSError):
        own: dict[str, Path] = {}
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            own |= dict.fromkeys(names.split(","), Path(path))
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            _, _, _, root, top, *_, kind, _, options = line.split(" ")
            keys = {"cgroup2": [""], "cgroup": [name for name in _CONTROLLERS if name in options.split(",")]}
            for key in keys.get(kind, ()):
                if not own[key].is_relative_to(root):
                    continue
                folder = top / own[key].relative_to(root)
                if key and os.access(folder, os.W_OK):
                    found[key] = str(folder), 1
                elif not key and (shared := _unified_parent(folder, Path(top))):
                    enabled = (shared / "cgroup.subtree_control").read_text().split()
                    found |= {name: (str(shared), 2) for name in _CONTROLLERS if name in enabled}
    return found


def _unified_parent(own: Path, top: Path) -> Path | None:
    """A group with processes can have no children with limits, so ours go beside the nearest that can."""
    for folder in (own, *own.parents):
        if folder.is_relative_to(top) and os.access(folder / "cgroup.procs", os.W_OK):
            control = folder / "cgroup.subtree_control"
            if folder != own or not (folder / "cgroup.type").exists():
                for name in set(_CONTROLLERS) - set(control.read_text().split()):
                    with suppress(OSError):
                        control.write_text(f"+{name}")
            if control.read_text().strip():
                return folder
    return None


def plan(limits: Limits, processes: int) -> tuple[list[Cgroup], list[str]]:
    """The groups to make, and the controllers that are wanted but cannot be had."""
    wanted: dict[str, tuple[dict[str, object], ...]] = {
        "pids": ({"pids.max": processes}, {"pids.max": processes})
    }
    if limits.memory_mb:
        size = limits.memory_mb << 20
        wanted["memory"] = (
            {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size},
            {"memory.max": size, "memory.swap.max": 0},
        )
    if limits.cpus:
        quota = max(1000, int(limits.cpus * _PERIOD))
        wanted["cpu"] = {"cpu.cfs_quota_us": quota}, {"cpu.max": f"{quota} {_PERIOD}"}
    groups: dict[str, Cgroup] = {}
    for name in wanted.keys() & parents().keys():
        parent, version = parents()[name]
        # A thread that moves itself takes no system-wide lock.
        join = "tasks" if version == 1 else "cgroup.procs"
        group = groups.setdefault(parent, Cgroup(parent=parent, limits={}, join=join))
        group["limits"] |= {file: str(value) for file, value in wanted[name][version - 1].items()}
    return list(groups.values()), sorted(wanted.keys() - parents().keys())
