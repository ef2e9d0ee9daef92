"""Write an export into a hidden folder, the draft, and move it into place only when it is whole.

An export that is interrupted therefore leaves no half-written file at its target.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.store.folder import locked

_SCRATCH_NAME = ".export.partial"
"""The name of the hidden folder, if it lies inside a target folder that exists already."""


@contextmanager
def draft_for(target: Path) -> Iterator[Path]:
    """Yield a hidden, empty folder on the file system of `target`, and remove it afterwards.

    Its name is always the same, so the next export clears what a killed one left.
    """
    scratch = target / _SCRATCH_NAME if target.is_dir() else target.with_name(f".{target.name[:100]}.partial")
    try:
        scratch.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {target}: cannot be written ({error.strerror}); pick another") from error
    with locked(scratch):
        draft = scratch / "draft"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            yield draft
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def holds_files(folder: Path) -> bool:
    """Say whether `folder` exists and holds anything but a draft."""
    return folder.is_dir() and any(name != _SCRATCH_NAME for name in os.listdir(folder))


def publish(draft: Path, folder: Path) -> None:
    """Make `draft` the new folder in one step, or move its files into a folder that exists."""
    if not folder.exists():
        draft.rename(folder)
        return
    try:
        _move_files(draft, folder)
    except KeyboardInterrupt:  # Some files are in place already, so the rest must follow.
        _move_files(draft, folder)
        raise


def _move_files(draft: Path, folder: Path) -> None:
    for name in os.listdir(draft):
        (draft / name).replace(folder / name)
