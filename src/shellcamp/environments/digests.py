"""Digests of a task's files that another name, byte order mark or line ending does not change."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from shellcamp.core.files import MAX_TEXT_BYTES, hash_file, without_bom


def entries_below(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """All but the folders, in a fixed order. No link below `folder` is followed."""
    waiting = _last_first(folder)  # A stack, since a refused task may be too deep for recursion.
    while waiting:
        entry = waiting.pop()
        if entry.is_dir(follow_symlinks=False):
            waiting += _last_first(entry.path)
        else:
            yield entry


def _last_first(folder: str | Path) -> list[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return sorted(os.scandir(folder), key=lambda entry: entry.name, reverse=True)
    return []


def digest_of_folders(settings: object, folders: Iterable[Path]) -> str:
    """Digest some settings, and the names and contents of all files below the folders."""
    files = [
        [(entry.path.removeprefix(str(folder)), _content(entry)) for entry in entries_below(folder)]
        for folder in folders
    ]
    return hashlib.sha256(ascii((settings, files)).encode()).hexdigest()


def _content(entry: os.DirEntry[str]) -> str:
    if not entry.is_file(follow_symlinks=False):
        return os.readlink(entry.path) if entry.is_symlink() else ""
    return _of_file(entry.path)


def digest_of_files(*files: Path) -> str:
    """Digest the contents of the files, whatever their names."""
    return " ".join(map(_of_file, files))


def _of_file(path: str | Path) -> str:
    if os.path.getsize(path) > MAX_TEXT_BYTES:
        return hash_file(path)
    data = Path(path).read_bytes()
    return hashlib.sha256(without_bom(data).replace(b"\r\n", b"\n")).hexdigest()
