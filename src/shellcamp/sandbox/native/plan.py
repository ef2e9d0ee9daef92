"""Turn a sandbox's spec into the plan that the launcher follows: its files, its limits and its firewall.

The spec says what a sandbox needs on any back end. The launcher is the set of processes in `launcher/` that
build a native sandbox, and the plan is the one message that they get about it.
"""

import os
from pathlib import Path

from shellcamp.sandbox import network
from shellcamp.sandbox.base import SandboxSpec
from shellcamp.sandbox.images.host import cached_folder
from shellcamp.sandbox.native import cgroups, seccomp, slirp
from shellcamp.sandbox.native.launcher import mounts
from shellcamp.sandbox.native.launcher.wire import LaunchPlan

_MAX_IN_MEMORY_MB = 1024
_MAX_SHARE_OF_MEMORY = 1 / 8
_HOST_NAME_FILES = {
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "/etc/hostname": "sandbox\n",
}
_SETTING_OF_CONTROLLER = {
    "cpu": "environment.cpus",
    "memory": "environment.memory_mb",
    "pids": "sandbox.processes",
}


def make_plan(
    spec: SandboxSpec, scratch: str, workdir: str, *, guarded: bool
) -> tuple[LaunchPlan, list[str]]:
    """Return a sandbox's plan, and a warning for each limit that this host does not enforce.

    `scratch` is the host's folder for the sandboxes' files, and `workdir` is where commands start. With
    `guarded`, the verifier's folders are kept out of the agent's reach.
    """
    limits = spec.container.limits
    groups, unenforced = cgroups.plan(limits, spec.processes)
    process_rlimit = 0
    if "pids" in unenforced and os.getuid() != 0:  # RLIMIT_NPROC can do the job, but root is exempt from it.
        process_rlimit = spec.processes
        unenforced.remove("pids")
    settings = [_SETTING_OF_CONTROLLER[controller] for controller in unenforced]
    warnings = [
        f"this host gives no cgroup, so {setting} is not enforced (see `shellcamp doctor`)"
        for setting in settings
    ]
    storage_mb = limits.storage_mb or spec.storage_mb
    layers = {target: list(folders) for target, folders in spec.image.layers.items()}
    layers["/"].append(str(cached_folder(mounts.STANDARD_FOLDERS, _fill_bottom_layer)))
    plan = LaunchPlan(
        scratch=scratch,
        layers=layers,
        read_only=dict(spec.image.read_only),
        devices=[],
        files=_HOST_NAME_FILES | {"/etc/resolv.conf": slirp.resolv_conf()},
        workdir=workdir,
        guarded=guarded,
        storage_mb=storage_mb,
        in_memory=_fits_in_memory(storage_mb, limits.memory_mb),
        processes=process_rlimit,
        cgroups=groups,
        seccomp=seccomp.compiled_filter(),
        firewall=network.firewall_rules(spec.allowed),
    )
    return plan, warnings


def _fill_bottom_layer(root: Path) -> None:
    """Make the layer that lies below every image. Its folders spare each sandbox making and removing them."""
    for folder in mounts.STANDARD_FOLDERS:
        mounts.make_standard_folder(folder, str(root))


def _fits_in_memory(storage_mb: int, memory_mb: int | None) -> bool:
    """Tell whether a sandbox's disk is so small that it can be kept in memory.

    That enforces the disk limit exactly, but the files then count against the task's memory limit.
    """
    if storage_mb > _MAX_IN_MEMORY_MB:
        return False
    return not memory_mb or storage_mb <= memory_mb * _MAX_SHARE_OF_MEMORY
