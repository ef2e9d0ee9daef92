"""Put an archive's files into a sandbox. Init does this itself, which spares a fork.

So no step may block or leave the sandbox: folders are opened without /proc's magic links, and
what stands in a file's place is removed, never written through.
"""

import os
import posixpath
import shutil
import tarfile
from contextlib import suppress
from typing import IO

from . import kernel

Member = tuple[str, str | None, int, int, int, int, int, int]
"""Name; a link's target; mode, uid, gid and mtime; the content's offset and its size, -1 for a folder."""


def members(file: IO[bytes]) -> list[Member]:
    file.seek(0)
    found: list[Member] = []
    with tarfile.TarFile(fileobj=file) as archive:
        for each in archive:
            content = archive.getmember(each.linkname) if each.islnk() else each
            if each.isdir() or each.issym() or content.isreg():
                facts = each.mode, each.uid, each.gid, int(each.mtime), content.offset_data
                found.append(
                    (
                        each.name,
                        each.linkname if each.issym() else None,
                        *facts,
                        -1 if each.isdir() else content.size,
                    )
                )
    return found


def _open_folder(root: int, path: str) -> int:
    """Makes it if need be."""
    with suppress(FileNotFoundError):
        return kernel.open_folder(root, path)
    parent = _open_folder(root, posixpath.dirname(path))
    try:
        os.mkdir(posixpath.basename(path), dir_fd=parent)
    finally:
        os.close(parent)
    return kernel.open_folder(root, path)


def unpack(archive: int, listed: list[Member], root: int, folder: str) -> None:
    os.close(_open_folder(root, folder))
    for member in listed:
        path = posixpath.normpath(f"{folder}/{member[0]}")
        parent = _open_folder(root, posixpath.dirname(path))
        try:
            _place(archive, member, root, path, parent)
        finally:
            os.close(parent)


def _place(archive: int, member: Member, root: int, path: str, parent: int) -> None:
    _, link, mode, uid, gid, mtime, offset, size = member
    name = posixpath.basename(path)
    if size < 0:
        with suppress(OSError):
            return os.close(kernel.open_folder(root, path))
    try:
        os.unlink(name, dir_fd=parent)
    except IsADirectoryError:
        shutil.rmtree(name, dir_fd=parent)
    except FileNotFoundError:
        pass
    if link is not None:
        return os.symlink(link, name, dir_fd=parent)
    fd = (
        _open_folder(root, path)
        if size < 0
        else os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=parent)
    )
    try:
        while size > 0 and (sent := os.sendfile(fd, archive, offset, size)):
            offset, size = offset + sent, size - sent
        if uid or gid:
            with suppress(OSError):  # This sandbox may have no such id.
                os.fchown(fd, uid, gid)
        os.fchmod(fd, mode)
        os.utime(fd, (mtime, mtime))
    finally:
        os.close(fd)
