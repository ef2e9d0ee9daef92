"""What init's children do, once they have no more rights than the sandbox's root."""

import errno
import fcntl
import os
import resource
import signal
import stat
import tarfile
import termios
import warnings  # noqa: F401  os.execvpe imports it.

from . import kernel, users


def settle(user: str, cwd: list[str]) -> str:
    """`cwd` lists directories, of which the first that exists is used. Returns the user's home."""
    os.chdir(next(filter(os.path.isdir, cwd), cwd[0]))
    return users.become(user)


def execute(
    argv: list[str],
    env: dict[str, str],
    user: str,
    cwd: list[str],
    terminal: bool = False,
    tracing: bool = False,
) -> None:
    if terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    home = settle(user, cwd)
    if tracing and os.getuid():
        kernel.keep_tracing()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    (os.execve if "/" in argv[0] else os.execvpe)(argv[0], argv, {"HOME": home} | env)


def pack(fd: int, path: str, most: int = 0) -> None:
    """`path` itself may be a link. Links below it are stored as links."""
    if most:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    real = os.path.realpath(path)
    if stat.S_IFMT(os.stat(real).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise OSError(errno.EINVAL, "not a file or a folder")
    with open(fd, "wb", closefd=False) as file, tarfile.TarFile(fileobj=file, mode="w") as archive:
        archive.add(real, os.path.basename(path) or ".")


# Looking up names would load the image's NSS libraries into this process.
setattr(tarfile, "pwd", None)  # noqa: B010
setattr(tarfile, "grp", None)  # noqa: B010
