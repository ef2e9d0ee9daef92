"""Stays outside one sandbox, and removes its files and cgroups however it ends."""

import fcntl
import os
import shutil
import socket
import time
from contextlib import ExitStack, suppress

from . import init, kernel, mounts, users, wire

PREFIX = "shellcamp-"


def keep(owner: socket.socket, maps: dict[str, str], host: mounts.Host) -> None:
    """The owner sees its socket close only once all is cleared away."""
    plan: wire.LaunchPlan = wire.receive(owner)[0]
    name = PREFIX + os.urandom(8).hex()
    with ExitStack() as cleanup:
        try:
            scratch = _claim(f"{plan['scratch']}/{name}", cleanup)
            joins = [_limit(_claim(f"{each['parent']}/{name}", cleanup), each) for each in plan["cgroups"]]
            nesting = users.Nesting()
            kernel.unshare(kernel.NEWPID)
            if (pid := os.fork()) == 0:
                try:
                    init.run(owner, plan, scratch, joins, nesting, maps, host)
                finally:
                    os._exit(0)
            nesting.admit(pid, maps)
            os.waitpid(pid, 0)  # It returns when the kernel has ended every process inside.
        except OSError as error:
            wire.send(owner, (0, error.errno or 0, str(error)))


def _claim(folder: str, cleanup: ExitStack) -> str:
    os.mkdir(folder)
    cleanup.callback(_remove, folder)
    with suppress(OSError):  # Some network file systems lock no folders.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    return folder


def _limit(folder: str, cgroup: wire.Cgroup) -> int:
    for name, value in cgroup["limits"].items():
        with suppress(FileNotFoundError):
            kernel.write(f"{folder}/{name}", value)
    return os.open(f"{folder}/{cgroup['join']}", os.O_WRONLY)


def _remove(folder: str) -> None:
    if os.path.exists(f"{folder}/cgroup.procs"):
        with suppress(OSError):
            os.rmdir(folder)
        return
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        # Too deep for Python. This is the last thing to clear, and a dead pid namespace allows no fork.
        for fd in range(3, 16):
            with suppress(OSError):
                os.set_inheritable(fd, True)
        os.execvp("rm", ["rm", "-rf", "--", folder])


def sweep(parents: list[str]) -> None:
    """Remove what monitors left when they were killed themselves, as by a power cut."""
    for parent in parents:
        for name in os.listdir(parent):
            folder = f"{parent}/{name}"
            with suppress(OSError):
                # A new folder may not be locked yet.
                if name.startswith(PREFIX) and os.stat(folder).st_mtime < time.time() - 60:
                    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(folder)
