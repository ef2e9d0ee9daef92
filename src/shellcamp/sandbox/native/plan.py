"""What the launcher is told of a sandbox: its files, its limits and its firewall."""

import os

from shellcamp.sandbox import network
from shellcamp.sandbox.base import SandboxSpec
from shellcamp.sandbox.native import cgroups, seccomp, slirp
from shellcamp.sandbox.native.launcher.wire import LaunchPlan

_SMALL_DISK_MB = 1024
_FILES = {"/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n", "/etc/hostname": "sandbox\n"}


def make_plan(
    spec: SandboxSpec, scratch: str, workdir: str, *, guarded: bool
) -> tuple[LaunchPlan, list[str]]:
    """With a warning for each limit that this host does not enforce."""
    limits, image, processes = spec.container.limits, spec.image, spec.processes
    groups, lacking = cgroups.plan(limits, processes)
    by_rlimit = "pids" in lacking and os.getuid() != 0  # Root is exempt from that one.
    names = {"cpu": "environment.cpus", "memory": "environment.memory_mb", "pids": "sandbox.processes"}
    warnings = [
        f"this host gives no cgroup, so {names[name]} is not enforced (see `shellcamp doctor`)"
        for name in lacking
        if not (name == "pids" and by_rlimit)
    ]
    storage = limits.storage_mb or spec.storage_mb
    plan = LaunchPlan(
        scratch=scratch,
        layers={target: list(folders) for target, folders in image.layers.items()},
        read_only=dict(image.read_only),
        devices=[],
        files=_FILES | {"/etc/resolv.conf": slirp.resolver()},
        workdir=workdir,
        guarded=guarded,
        storage_mb=storage,
        # Memory gives an exact limit, but is charged to the task.
        in_memory=storage <= _SMALL_DISK_MB and storage * 8 <= (limits.memory_mb or storage * 8),
        processes=processes * by_rlimit,
        cgroups=groups,
        seccomp=seccomp.program(),
        firewall=network.firewall_rules(spec.allowed),
    )
    return plan, warnings
