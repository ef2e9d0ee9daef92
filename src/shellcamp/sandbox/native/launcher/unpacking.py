"""Put an archive's files into a sandbox.

The owner (the shellcamp process) reads the archive's headers with `list_members`, and init (the sandbox's
process 1) copies the contents with `unpack`. Init does that without forking a child, which saves time. So
nothing here may block or leave the sandbox: folders are opened with `kernel.open_folder`, and what stands in
a file's place is removed, never written through.
"""

import os
import posixpath
import shutil
import tarfile
from contextlib import suppress
from typing import IO

from . import kernel

Member = tuple[str, str | None, int, int, int, int, int, int]
"""An entry of an archive, as a plain tuple, which `wire` can send.

It holds the name, a link's target or None, the mode, uid, gid and mtime, and the offset and the size of the
content in the archive. A folder has the size -1.
"""
_FOLDER_SIZE = -1


def list_members(file: IO[bytes]) -> list[Member]:
    """List an archive's folders, links and regular files. A hard link is listed as a copy of its file."""
    file.seek(0)
    members: list[Member] = []
    with tarfile.TarFile(fileobj=file) as archive:
        for entry in archive:
            content = archive.getmember(entry.linkname) if entry.islnk() else entry
            if entry.isdir() or entry.issym() or content.isreg():
                link_target = entry.linkname if entry.issym() else None
                size = _FOLDER_SIZE if entry.isdir() else content.size
                attributes = entry.mode, entry.uid, entry.gid, int(entry.mtime)
                members.append((entry.name, link_target, *attributes, content.offset_data, size))
    return members


def unpack(archive_fd: int, members: list[Member], root_fd: int, folder: str) -> None:
    """Unpack an archive into `folder`, which is a path in the tree whose root is `root_fd`.

    `members` is what `list_members` returned for the archive that is open as `archive_fd`.
    """
    os.close(_open_or_make_folder(root_fd, folder))
    for member in members:
        path = posixpath.normpath(f"{folder}/{member[0]}")
        parent_fd = _open_or_make_folder(root_fd, posixpath.dirname(path))
        try:
            _unpack_member(archive_fd, member, root_fd, path, parent_fd)
        finally:
            os.close(parent_fd)


def _open_or_make_folder(root_fd: int, path: str) -> int:
    with suppress(FileNotFoundError):
        return kernel.open_folder(root_fd, path)
    parent_fd = _open_or_make_folder(root_fd, posixpath.dirname(path))
    try:
        os.mkdir(posixpath.basename(path), dir_fd=parent_fd)
    finally:
        os.close(parent_fd)
    return kernel.open_folder(root_fd, path)


def _unpack_member(archive_fd: int, member: Member, root_fd: int, path: str, parent_fd: int) -> None:
    """Make one entry at `path`, in place of whatever is there. Only a folder that already exists is kept."""
    _, link_target, mode, uid, gid, mtime, offset, size = member
    name = posixpath.basename(path)
    is_folder = size == _FOLDER_SIZE
    if is_folder:
        with suppress(OSError):
            os.close(kernel.open_folder(root_fd, path))
            return
    try:
        os.unlink(name, dir_fd=parent_fd)
    except IsADirectoryError:
        shutil.rmtree(name, dir_fd=parent_fd)
    except FileNotFoundError:
        pass
    if link_target is not None:
        os.symlink(link_target, name, dir_fd=parent_fd)
        return
    if is_folder:
        fd = _open_or_make_folder(root_fd, path)
    else:
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=parent_fd)
    try:
        while size > 0:
            copied = os.sendfile(fd, archive_fd, offset, size)
            if not copied:
                break
            offset += copied
            size -= copied
        if uid or gid:
            with suppress(OSError):  # This sandbox may have no such id.
                os.fchown(fd, uid, gid)
        os.fchmod(fd, mode)
        os.utime(fd, (mtime, mtime))
    finally:
        os.close(fd)
