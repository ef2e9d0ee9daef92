"""Copy a folder of examples. An example runs in such a copy, so that what it writes litters nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shellcamp.examples.finding import is_output

MAX_COPIED_BYTES = 16 << 20
"""A larger file gets a link in place of a copy."""


@contextmanager
def empty_folder(scratch: Path) -> Iterator[Path]:
    """Provide an empty folder at `scratch`, and remove it afterwards.

    Anything that a killed command left at that path is removed first.
    """
    _remove(scratch)
    scratch.mkdir(parents=True, mode=0o700, exist_ok=True)
    try:
        yield scratch
    finally:
        _remove(scratch)


def _remove(folder: Path) -> None:
    """Remove a folder, even if an example has made folders in it read-only."""
    for parent, subfolders, _ in os.walk(folder):
        for name in subfolders:
            path = Path(parent, name)
            if not path.is_symlink():
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def copy_with_surroundings(folder: Path, scratch: Path) -> Path:
    """Copy a folder into `scratch`, and return the copy's path.

    The folders above it, up to its repository's root, are rebuilt with symbolic links to their other entries.
    So an example in the copy still finds `../data`.
    """
    original = _repository_root(folder) or folder.parent
    mirror = scratch
    for part in folder.relative_to(original).parts:
        mirror.mkdir(exist_ok=True)
        with suppress(PermissionError):
            # With a link to .git, the copy would pass for the user's working tree.
            for name in set(os.listdir(original)) - {part, ".git"}:
                (mirror / name).symlink_to(original / name)
        original /= part
        mirror /= part
    copy_folder(folder, mirror, scratch)
    return mirror


def _repository_root(folder: Path) -> Path | None:
    """Return the nearest folder above this one that is the root of a git repository."""
    for parent in folder.parents:
        if os.path.exists(parent / ".git"):
            return parent
    return None


def copy_folder(folder: Path, target: Path, scratch: Path, *, with_hidden: bool = True) -> None:
    """Copy a folder to `target`, with symbolic links in place of large files and of programs' output.

    `scratch` is never copied, in case it lies within the folder. Without `with_hidden`, hidden files stay
    behind, since they often hold keys.
    """
    target.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.name in (".git", "__pycache__") or path == scratch:
            continue
        if path.name.startswith(".") and not with_hidden:
            continue
        copy = target / path.name
        if path.is_symlink():
            copy.symlink_to(os.readlink(path))
        elif not os.access(path, os.R_OK):
            continue
        elif path.is_dir() and not is_output(path):
            copy_folder(path, copy, scratch, with_hidden=with_hidden)
        elif path.is_file() and path.stat().st_size <= MAX_COPIED_BYTES:
            shutil.copy2(path, copy)
        else:
            copy.symlink_to(path)


def write_script(path: Path, text: str) -> None:
    """Replace a copied example by its text, which has no CRLF and no byte order mark for bash to trip on."""
    path.unlink(missing_ok=True)  # The copy may be a link to the original.
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)
