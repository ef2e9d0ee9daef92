"""Digests of a task's files, by which copies of a task are recognised.

A digest does not change when the task is renamed, or when its files get a byte order mark or other line
endings.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from shellcamp.core.files import MAX_TEXT_BYTES, hash_file, read_chunks, without_bom


def entries_below(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """Yield every entry below `folder` that is not a folder, in a fixed order. Links are not followed."""
    # This uses a stack, because the folders of a refused task may be nested too deeply for recursion.
    waiting = _entries_in_reverse(folder)
    while waiting:
        entry = waiting.pop()
        if entry.is_dir(follow_symlinks=False):
            waiting += _entries_in_reverse(entry.path)
        else:
            yield entry


def _entries_in_reverse(folder: str | Path) -> list[os.DirEntry[str]]:
    """List a folder by name, from last to first. A folder that cannot be listed counts as empty."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return sorted(os.scandir(folder), key=lambda entry: entry.name, reverse=True)
    return []


def digest_of_folders(settings: object, folders: Iterable[Path]) -> str:
    """Digest some settings, and the names and contents of all files below the folders.

    `settings` is any value whose `repr` should count too, such as an image's name and its variables.
    """
    files = [
        [(entry.path.removeprefix(str(folder)), _digest_of_entry(entry)) for entry in entries_below(folder)]
        for folder in folders
    ]
    return hashlib.sha256(ascii((settings, files)).encode()).hexdigest()


def _digest_of_entry(entry: os.DirEntry[str]) -> str:
    """Return a file's digest or a link's target. Any other entry, such as a FIFO, has no content."""
    if entry.is_file(follow_symlinks=False):
        return _digest_of_file(entry.path)
    return os.readlink(entry.path) if entry.is_symlink() else ""


def digest_of_files(*files: Path) -> str:
    """Digest the contents of the files, whatever their names."""
    return " ".join(map(_digest_of_file, files))


def _digest_of_file(path: str | Path) -> str:
    if os.path.getsize(path) > MAX_TEXT_BYTES:
        return hash_file(path)
    data = b"".join(read_chunks(path))
    return hashlib.sha256(without_bom(data).replace(b"\r\n", b"\n")).hexdigest()
