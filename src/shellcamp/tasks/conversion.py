"""Convert the benchmarks that keep their tasks as rows of a file into task folders.

Audits, exports and Ray nodes all work on a task's files, so a converted task is an ordinary folder in the
cache. It has the format of the benchmark framework Harbor, like any terminal task. The `[shellcamp]` table of
its task.toml holds what that format cannot say.
"""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.files import cache_folder, write_once
from shellcamp.tasks import agentbench, alfa, everyday

VERSION = 1
"""Raise this whenever a converter's output changes, so that cached benchmarks are converted again."""
TaskFiles = Mapping[str, Mapping[str, str]]
"""For each task's name, the text of each of its files by path, as in `{"os-1": {"task.toml": "..."}}`."""


class Converter(Protocol):
    """A module that reads one benchmark's layout."""

    @property
    def SPLITS(self) -> tuple[str, ...]:
        """The names of its splits, with the default first."""

    def find_data(self, folder: Path) -> Path | None:
        """Find the benchmark's data, if the folder has its layout."""

    def convert(self, data: Path, split: str) -> TaskFiles:
        """Return the files of each task in a split."""


CONVERTERS: tuple[Converter, ...] = (agentbench, alfa, everyday)


def convert(folder: Path, split: str = "") -> TaskFiles | None:
    """Convert a split of the benchmark in a folder. The result is None if no converter knows its layout."""
    for converter in CONVERTERS:
        if data := converter.find_data(folder):
            split = split.lower() or converter.SPLITS[0]
            if split not in converter.SPLITS:
                raise InputError(f"{folder}: there is no split {split!r}; {suggest(split, converter.SPLITS)}")
            if not (tasks := converter.convert(data, split)):
                raise InputError(f"{data}: the split {split!r} has no tasks; give a whole checkout")
            return tasks
    return None


def write_tasks(tasks: TaskFiles, folder: Path) -> None:
    """Write each task into a folder of its name."""
    for name, files in tasks.items():
        for path, text in files.items():
            (folder / name / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / name / path).write_text(text, encoding="utf-8", errors="replace")


def cached_folder(content: object, write: Callable[[Path], None]) -> Path:
    """Return the cache's folder for some content, which `write` fills if it is not there yet.

    The folder is named after `content`, which must hold everything that decides what is written.
    """
    folder = cache_folder() / "converted" / hashlib.sha256(ascii(content).encode()).hexdigest()[:16]
    if not folder.exists():
        write_once(folder, write)
    return folder
