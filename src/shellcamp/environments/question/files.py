"""Find the files of a folder that hold questions, and check the file that a question has attached."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from shellcamp.core.errors import InputError

logger = logging.getLogger(__name__)

MAX_ATTACHMENT = 256 << 20
"""The most bytes that an attached file may have."""
_STEMS = ("metadata", "questions")
_SUFFIXES = (".jsonl", ".parquet", ".csv", ".tsv", ".xlsx")
"""The formats, in order of preference. JSONL is first because it needs no pyarrow."""


def question_files(folder: Path, names: Iterable[str]) -> list[Path]:
    """Pick the question files among a folder's `names`. Of files that differ only in format, one is used."""
    by_lower_name = {name.lower(): folder / name for name in sorted(names)}
    chosen = []
    for stem in _STEMS:
        formats = [by_lower_name[stem + suffix] for suffix in _SUFFIXES if stem + suffix in by_lower_name]
        if not formats:
            continue
        chosen.append(formats[0])
        # The benchmark GAIA ships its metadata in two formats, which needs no warning.
        if stem != "metadata":
            for copy in formats[1:]:
                logger.warning("left out %s, as a copy of %s", copy, formats[0].name)
    return chosen


def attachment(file: Path, name: str) -> Path:
    """Return the path of an attachment that the question `file` names. It keeps its name if it is a link.

    Raise InputError if it is missing, too large, outside the folder, or would give the answers away.
    """
    folder = file.parent
    path = Path(os.path.normpath(folder / name.replace("\\", "/")))
    if "\0" in name or not (path.is_relative_to(folder) and _resolves_inside(path, folder)):
        raise InputError(f"the attachment {name!r} lies outside {folder}; copy it there")
    if not os.path.isfile(path):
        raise InputError(f"the attachment {name!r} is not a file in {folder}; add it, or empty the cell")
    if any(os.path.isfile(other) and path.samefile(other) for other in _files_with_same_rows(file)):
        raise InputError(f"the attachment {name!r} is the question file, which holds the answers; remove it")
    if path.stat().st_size > MAX_ATTACHMENT:
        raise InputError(f"the attachment {name!r} is larger than the limit of {MAX_ATTACHMENT >> 20} MiB")
    return path


def _resolves_inside(path: Path, folder: Path) -> bool:
    """Tell whether a path stays in the folder once links are followed, or in its Hugging Face cache.

    In such a cache, each file of REPO/snapshots is a link into REPO/blobs.
    """
    if Path(os.path.realpath(path)).is_relative_to(folder):
        return True
    if not os.path.islink(path):
        return False
    blob_folders = [parent.with_name("blobs") for parent in folder.parents if parent.name == "snapshots"]
    target = path.parent / path.readlink()
    return Path(os.path.realpath(target.parent)) in blob_folders


def _files_with_same_rows(file: Path) -> list[Path]:
    """List a question file and its possible copies, such as GAIA's metadata.level1.parquet."""
    stem = file.name.partition(".")[0]
    if stem.lower() not in _STEMS:
        return [file]
    files = [file]
    for level in ("", ".level1", ".level2", ".level3"):
        files += [file.with_name(stem + level + suffix) for suffix in _SUFFIXES]
    return files
