"""Which files of a folder hold questions, and which a question may have attached."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from shellcamp.core.errors import InputError

logger = logging.getLogger(__name__)

MAX_ATTACHMENT = 256 << 20
_STEMS = ("metadata", "questions")
_SUFFIXES = (".jsonl", ".parquet", ".csv", ".tsv", ".xlsx")
"""In order of preference. JSONL is first because it needs no pyarrow."""


def question_files(folder: Path, names: Iterable[str]) -> list[Path]:
    """Of the files in one folder. Those that differ only in their format hold the same questions."""
    spelt = {name.lower(): folder / name for name in sorted(names)}
    formats = {stem: [spelt[stem + end] for end in _SUFFIXES if stem + end in spelt] for stem in _STEMS}
    for other in formats["questions"][1:]:  # GAIA's metadata is known to come twice.
        logger.warning("left out %s, as a copy of %s", other, formats["questions"][0].name)
    return [found[0] for found in formats.values() if found]


def attachment(file: Path, name: str) -> Path:
    """The path keeps the attachment's own name, even where it is a link."""
    folder = file.parent
    path = Path(os.path.normpath(folder / name.replace("\\", "/")))
    if "\0" in name or not (path.is_relative_to(folder) and _leads_inside(path, folder)):
        raise InputError(f"the attachment {name!r} lies outside {folder}; copy it there")
    if not os.path.isfile(path):
        raise InputError(f"the attachment {name!r} is not a file in {folder}; add it, or empty the cell")
    if any(os.path.isfile(other) and path.samefile(other) for other in _with_twins(file)):
        raise InputError(f"the attachment {name!r} is the question file, which holds the answers; remove it")
    if path.stat().st_size > MAX_ATTACHMENT:
        raise InputError(f"the attachment {name!r} is larger than the limit of {MAX_ATTACHMENT >> 20} MiB")
    return path


def _leads_inside(path: Path, folder: Path) -> bool:
    """In a Hugging Face cache each file of REPO/snapshots is a link into REPO/blobs."""
    if Path(os.path.realpath(path)).is_relative_to(folder):
        return True
    blobs = [parent.with_name("blobs") for parent in folder.parents if parent.name == "snapshots"]
    return os.path.islink(path) and Path(os.path.realpath((path.parent / path.readlink()).parent)) in blobs


def _with_twins(file: Path) -> list[Path]:
    """GAIA has the same rows in several files: metadata.jsonl, metadata.level1.parquet and so on."""
    stem = file.name.partition(".")[0]
    if stem.lower() not in _STEMS:
        return [file]
    levels = ("", ".level1", ".level2", ".level3")
    return [file, *(file.with_name(stem + level + end) for level in levels for end in _SUFFIXES)]
