"""The jobs that init's children do, once they have no more rights than the sandbox's root.

Init is the sandbox's process 1, which forks a child for each program or archive that is asked of it.
"""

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

# To look up the names of owners, libc would load libraries (NSS modules) from the image into this process.
setattr(tarfile, "pwd", None)  # noqa: B010
setattr(tarfile, "grp", None)  # noqa: B010


def enter_directory(candidates: list[str]) -> None:
    """Change to the first of these directories that exists. If none does, the error names the first."""
    for directory in candidates:
        if os.path.isdir(directory):
            os.chdir(directory)
            return
    os.chdir(candidates[0])


def execute(
    argv: list[str],
    env: dict[str, str],
    user: str,
    cwd: list[str],
    terminal: bool = False,
    tracing: bool = False,
) -> None:
    """Replace this process with a program, which runs as `user` in the first directory of `cwd` that exists.

    With `terminal`, stdin becomes the program's controlling terminal, from which it gets Ctrl-C. With
    `tracing`, the program may inspect the sandbox's other processes even if its user is not root.
    """
    if terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    enter_directory(cwd)
    home = users.become(user)
    if tracing and os.getuid() != 0:
        kernel.keep_tracing()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    env = {"HOME": home} | env
    if "/" in argv[0]:
        os.execve(argv[0], argv, env)
    else:
        os.execvpe(argv[0], argv, env)


def pack(fd: int, path: str, max_bytes: int = 0) -> None:
    """Write a file or a folder to `fd` as a tar archive, of at most `max_bytes` unless that is 0.

    If `path` itself is a link, it is followed. Links below it are stored as links.
    """
    if max_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    real_path = os.path.realpath(path)
    if stat.S_IFMT(os.stat(real_path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise OSError(errno.EINVAL, "not a file or a folder")
    with open(fd, "wb", closefd=False) as file, tarfile.TarFile(fileobj=file, mode="w") as archive:
        archive.add(real_path, os.path.basename(path) or ".")
