"""An example runs in a copy of its folder, so that what it writes litters nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shellcamp.examples.finding import is_output

MAX_COPIED_BYTES = 16 << 20
"""A larger file is linked."""


@contextmanager
def empty(scratch: Path) -> Iterator[Path]:
    """What a killed command left there goes too."""
    _remove(scratch)
    scratch.mkdir(parents=True, mode=0o700, exist_ok=True)
    try:
        yield scratch
    finally:
        _remove(scratch)


def _remove(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def copy_in_place(folder: Path, scratch: Path) -> Path:
    """Among links to what lies around it, up to the repository's root, so that `../data` is found."""
    top = next((each for each in folder.parents if os.path.exists(each / ".git")), folder.parent)
    here = scratch
    for part in folder.relative_to(top).parts:
        here.mkdir(exist_ok=True)
        with suppress(PermissionError):
            # With .git, the copy would pass for the user's working tree.
            for name in set(os.listdir(top)) - {part, ".git"}:
                (here / name).symlink_to(top / name)
        top, here = top / part, here / part
    copy(folder, here, scratch)
    return here


def copy(folder: Path, target: Path, scratch: Path, *, private: bool = True) -> None:
    """Without `private`, hidden files stay behind, since they often hold keys."""
    target.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        new, hidden = target / path.name, path.name.startswith(".")
        if path.name in (".git", "__pycache__") or path == scratch or (hidden and not private):
            continue
        if path.is_symlink():
            new.symlink_to(os.readlink(path))
        elif not os.access(path, os.R_OK):
            continue
        elif path.is_dir() and not is_output(path):
            copy(path, new, scratch, private=private)
        elif path.is_file() and path.stat().st_size <= MAX_COPIED_BYTES:
            shutil.copy2(path, new)
        else:
            new.symlink_to(path)


def put(path: Path, text: str) -> None:
    """With plain line ends and no BOM, at which bash would stumble."""
    path.unlink(missing_ok=True)  # It may be a link.
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)
