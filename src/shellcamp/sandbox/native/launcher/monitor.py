"""The monitor stays outside one sandbox, and removes its files and cgroups however it ends.

It is the parent of init, the sandbox's process 1. The owner is the shellcamp process that uses the sandbox.
`__init__.py` explains the Linux terms.
"""

import fcntl
import os
import shutil
import socket
import time
from contextlib import ExitStack, suppress

from . import init, kernel, mounts, users, wire

_NAME_PREFIX = "shellcamp-"
_MIN_AGE_SECONDS = 60
"""A folder that is younger than this is not swept, since its monitor may not have locked it yet."""


def run(owner: socket.socket, id_maps: users.IdMaps, host: mounts.HostKernel) -> None:
    """Make a sandbox's folder and cgroups, fork its init, and clear up when init has ended.

    This process holds the socket `owner` too, so the owner sees it close only once all is cleared away.
    """
    plan: wire.LaunchPlan = wire.receive(owner)[0]
    name = _NAME_PREFIX + os.urandom(8).hex()
    with ExitStack() as cleanup:
        try:
            scratch = _make_locked_folder(f"{plan['scratch']}/{name}", cleanup)
            cgroup_fds = []
            for cgroup in plan["cgroups"]:
                folder = _make_locked_folder(f"{cgroup['parent']}/{name}", cleanup)
                cgroup_fds.append(_set_limits(folder, cgroup))
            namespace = users.NewUserNamespace()
            kernel.unshare(kernel.CLONE_NEWPID)  # This process stays outside. Its next child is process 1.
            init_pid = os.fork()
            if init_pid == 0:
                try:
                    init.run(owner, plan, scratch, cgroup_fds, namespace, id_maps, host)
                finally:
                    os._exit(0)
            namespace.write_maps(init_pid, id_maps)
            os.waitpid(init_pid, 0)  # This returns when the kernel has ended every process inside.
        except OSError as error:
            wire.send_start_error(owner, error)


def _make_locked_folder(folder: str, cleanup: ExitStack) -> str:
    """Make a folder that `cleanup` removes. Its lock tells `sweep` that this monitor is still alive."""
    os.mkdir(folder)
    cleanup.callback(_remove, folder)
    with suppress(OSError):  # Some network file systems lock no folders.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    return folder


def _set_limits(folder: str, cgroup: wire.Cgroup) -> int:
    """Write a cgroup's limits, and return the descriptor through which a process joins the cgroup."""
    for name, value in cgroup["limits"].items():
        with suppress(FileNotFoundError):
            kernel.write_setting(f"{folder}/{name}", value)
    return os.open(f"{folder}/{cgroup['join']}", os.O_WRONLY)


def _remove(folder: str) -> None:
    """Remove a cgroup or a sandbox's folder. For a very deep folder, this process turns into `rm`."""
    if os.path.exists(f"{folder}/cgroup.procs"):  # The kernel removes a cgroup's files with its folder.
        with suppress(OSError):
            os.rmdir(folder)
        return
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        # A process cannot fork once its children's pid namespace has ended, so `rm` replaces this one. That
        # loses nothing, since this folder is the last thing to clear. `rm` inherits the descriptors, so the
        # owner's socket and the locks stay until it is done.
        for fd in range(3, 16):
            with suppress(OSError):
                os.set_inheritable(fd, True)
        os.execvp("rm", ["rm", "-rf", "--", folder])


def sweep(parents: list[str]) -> None:
    """Remove from these folders what monitors left when they were killed themselves, as by a power cut."""
    for parent in parents:
        for name in os.listdir(parent):
            folder = f"{parent}/{name}"
            with suppress(OSError):  # Taking the lock fails if the folder's monitor is alive.
                if (
                    name.startswith(_NAME_PREFIX)
                    and os.stat(folder).st_mtime < time.time() - _MIN_AGE_SECONDS
                ):
                    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(folder)
