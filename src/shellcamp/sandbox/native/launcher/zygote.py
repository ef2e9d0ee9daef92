"""One for each owner: gets the right to mount, then forks a monitor for each sandbox."""

import gc
import os
import resource
import signal
import socket
import sys

from . import kernel, monitor, mounts, users, warm, wire


def main(fd: int, python: str, again: bool) -> None:
    """`python` is where sandboxes have this very interpreter, if they do."""
    owner = socket.socket(fileno=fd)
    try:
        if not again:
            _gain_mount_rights(owner)
            # A sandbox can reach this program as /proc/self/exe, so it runs from a read-only mount.
            program = os.path.realpath(sys.executable)
            kernel.bind_read_only(program, program)
            os.execv(sys.executable, [*sys.orig_argv, "again"])
        maps, host = users.own_maps(), mounts.Host()
        if python:
            warm.prepare(python)
        kernel.hide("init")
    except OSError as error:
        wire.send(owner, str(error))
        return
    wire.send(owner, maps)
    sys.path.clear()
    sys.meta_path.clear()
    # Tasks must not inherit what `nohup` ignores, and init is immune only to signals that it does not handle.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(files, 1 << 20), files))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    while True:
        try:
            stale, fds = wire.receive(owner)
        except EOFError:
            return
        if os.fork() == 0:
            try:
                owner.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                if fds:
                    monitor.keep(socket.socket(fileno=fds[0]), maps, host)
                else:
                    monitor.sweep(stale)
            finally:
                os._exit(0)
        for each in fds:
            os.close(each)


def _gain_mount_rights(owner: socket.socket) -> None:
    try:
        kernel.unshare(kernel.NEWNS)
    except PermissionError:
        kernel.unshare(kernel.NEWUSER | kernel.NEWNS)
        wire.send(owner, None)  # The owner now writes the maps.
        wire.receive(owner)
    kernel.mount("", "/", flags=kernel.REC | kernel.SLAVE)
