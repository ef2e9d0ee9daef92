"""Reach a sandbox's files from the host. Links resolve inside the sandbox, never out of it."""

import codecs
import ctypes
import errno
import os
import stat
import struct
from contextlib import suppress
from pathlib import Path, PurePosixPath

_LIBC = ctypes.CDLL(None, use_errno=True)
_OPENAT2 = 437  # The same on every architecture. Python has no wrapper for it.
_RESOLVE_NO_MAGICLINKS, _RESOLVE_IN_ROOT = 0x02, 0x10
MAX_READ_BYTES = 64 << 20


class Rootfs:
    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_PATH | os.O_DIRECTORY)

    def close(self) -> None:
        os.close(self._fd)

    def _open(self, path: str | PurePosixPath, flags: int, mode: int = 0) -> int:
        # Non-blocking, so that a FIFO in a file's place cannot stall the host.
        flags |= os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOCTTY
        how = struct.pack("QQQ", flags, mode, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
        for _ in range(100):  # The kernel asks for a retry when a rename or a mount raced with it.
            fd: int = _LIBC.syscall(_OPENAT2, self._fd, os.fsencode(path), how, ctypes.c_size_t(len(how)))
            if fd >= 0:
                return fd
            if (code := ctypes.get_errno()) != errno.EAGAIN:
                break
        raise OSError(code, os.strerror(code), str(path))

    def read(self, path: str) -> bytes:
        fd = self._open(path, os.O_RDONLY)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise OSError(errno.EINVAL, "Not a regular file", path)
        with open(fd, "rb") as file:
            if os.fstat(fd).st_size > MAX_READ_BYTES:
                raise OSError(errno.EFBIG, f"Larger than {MAX_READ_BYTES >> 20} MiB", path)
            return file.read(MAX_READ_BYTES)

    def write(self, path: str | PurePosixPath, data: bytes, mode: int) -> None:
        with open(self._open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            os.fchmod(file.fileno(), mode)

    def is_folder(self, path: str) -> bool:
        with suppress(OSError):
            os.close(self._open(path, os.O_DIRECTORY))
            return True
        return False

    def open_folder(self, path: str | PurePosixPath) -> int:
        """Makes the folder and its parents if need be."""
        with suppress(FileNotFoundError):
            return self._open(path, os.O_DIRECTORY)
        path = PurePosixPath("/", path)
        parent = self.open_folder(path.parent)
        try:
            os.mkdir(path.name, dir_fd=parent)
        finally:
            os.close(parent)
        fd = self._open(path, os.O_DIRECTORY)
        os.fchmod(fd, 0o755)  # Whatever the host's umask.
        return fd

    def make_folder(self, path: str | PurePosixPath) -> None:
        os.close(self.open_folder(path))

    def copy_in(self, source: Path, target: str | PurePosixPath, *, scripts: bool = False) -> None:
        """Links are copied as links, so a task cannot pull in the host's files."""
        folder = self.open_folder(target)
        try:
            for entry in os.scandir(source):
                path = PurePosixPath(target, entry.name)
                if entry.is_symlink():
                    with suppress(FileNotFoundError):
                        os.unlink(entry.name, dir_fd=folder)
                    os.symlink(os.readlink(entry), entry.name, dir_fd=folder)
                elif entry.is_dir():
                    self.copy_in(Path(entry), path, scripts=scripts)
                elif entry.is_file():
                    data, mode = Path(entry).read_bytes(), entry.stat().st_mode & 0o777
                    if scripts and entry.name.lower().endswith(".sh"):
                        data, mode = _runnable(data), 0o755
                    self.write(path, data, mode)
        finally:
            os.close(folder)


def _runnable(script: bytes) -> bytes:
    """Undo what an editor did to a script, so that it still runs."""
    if script.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        script = script.decode("utf-16", errors="replace").encode()
    script = script.removeprefix(codecs.BOM_UTF8)
    if b"\n" not in script:
        return script.replace(b"\r", b"\n")
    # A script whose first line ends in a bare LF means the carriage returns that it holds.
    return script.replace(b"\r\n", b"\n") if script.split(b"\n", 1)[0].endswith(b"\r") else script
