"""The zygote: a small process that gains the right to mount, and then forks a monitor for each sandbox.

The owner is the shellcamp process that wants sandboxes, and a monitor starts one sandbox and clears up after
it. All sandboxes of an owner share one zygote. Forking it is much cheaper than starting Python anew or
forking the owner, and it holds none of the owner's data. It ends when its socket to the owner closes.
"""

import gc
import os
import resource
import signal
import socket
import sys

from . import kernel, monitor, mounts, users, warm, wire

_MAX_OPEN_FILES = 1 << 20


def main(owner_fd: int, python_prefix: str, restarted: bool) -> None:
    """Set up the zygote, and serve the owner's requests.

    `python_prefix` is the folder in which sandboxes have this very interpreter, or empty if they do not. The
    zygote starts itself a second time while it sets up, and `restarted` tells that second start.

    The owner is sent the id maps once the zygote is ready, or the text of an error.
    """
    owner = socket.socket(fileno=owner_fd)
    try:
        if not restarted:
            _gain_mount_rights(owner)
            # A sandbox can reach this program's file as /proc/self/exe, and might overwrite it.
            # So the program runs from a read-only mount.
            program = os.path.realpath(sys.executable)
            kernel.bind_read_only(program, program)
            os.execv(sys.executable, [*sys.orig_argv, "again"])
        id_maps = users.identity_maps()
        host = mounts.HostKernel()
        if python_prefix:
            warm.preload(python_prefix)
        kernel.hide_process("init")
    except OSError as error:
        wire.send(owner, str(error))
        return
    wire.send(owner, id_maps)
    # From here on nothing can be imported, since in a fork an import would read a sandbox's files.
    sys.path.clear()
    sys.meta_path.clear()
    _reset_inherited_state()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then removes ended monitors by itself.
    gc.freeze()  # A garbage collection in a fork would otherwise copy the memory that the forks share.
    _serve(owner, id_maps, host)


def _gain_mount_rights(owner: socket.socket) -> None:
    """Enter a new mount namespace. For that, an ordinary user becomes root of a new user namespace."""
    try:
        kernel.unshare(kernel.CLONE_NEWNS)
    except PermissionError:
        kernel.unshare(kernel.CLONE_NEWUSER | kernel.CLONE_NEWNS)
        wire.send(owner, None)  # The owner now writes the id maps, and answers when it has.
        wire.receive(owner)
    # The host's later mounts still appear here, but no mount that is made here appears on the host.
    kernel.mount("", "/", flags=kernel.MS_REC | kernel.MS_SLAVE)


def _reset_inherited_state() -> None:
    """Keep the owner's settings for signals, and its limit on open files, from reaching the tasks."""
    # Tasks must not inherit what `nohup` ignores, and init is immune only to signals that it does not handle.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_OPEN_FILES), hard_limit))


def _serve(owner: socket.socket, id_maps: users.IdMaps, host: mounts.HostKernel) -> None:
    """Fork for each request. A request brings the socket of a new sandbox, or names folders to sweep."""
    while True:
        try:
            folders, fds = wire.receive(owner)
        except EOFError:
            return
        if os.fork() == 0:
            try:
                owner.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                if fds:
                    monitor.run(socket.socket(fileno=fds[0]), id_maps, host)
                else:
                    monitor.sweep(folders)
            finally:
                os._exit(0)
        for fd in fds:
            os.close(fd)
