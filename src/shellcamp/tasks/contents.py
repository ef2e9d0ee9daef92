"""What a task holds, in a form that a new name or another editor does not change."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import MAX_TEXT_BYTES, hash_file, read_text, without_bom
from shellcamp.core.records import Task
from shellcamp.tasks.text import folded


def instructions(task: Task) -> str:
    """Of all its steps. A task that cannot run has none, but its file may still be readable."""
    if task.instruction and not task.steps:
        return task.instruction
    with suppress(InputError):
        return "\n".join(step.instruction for step in task.steps) or read_text(task.path / "instruction.md")
    return ""


def wording(task: Task) -> str:
    return folded(instructions(task))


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


def start_of(task: Task) -> str:
    """A digest of all that the agent finds, apart from the instruction."""
    if task.remote:
        return task.digest
    if task.kind == "tools":
        return _of_files(task.path / "db.json", task.path / "tools.py")
    if task.question:
        return _of_files(*filter(None, [task.question.file]))
    container = task.container
    # Beside a Dockerfile, the image's name is only a tag, and often the task's own name.
    image = "" if container.dockerfile else container.image
    folders = [task.path / "environment", *filter(None, (step.files for step in task.steps))]
    return _digest([image, task.workdir, sorted(task.env.items())], folders)


def tests_of(task: Task) -> str:
    """A digest of what grades it."""
    if task.kind == "tools":
        return _of_files(task.path / "gold.json", task.path / "tools.py")
    if task.question:
        return folded(task.question.choices.get(task.question.answer, task.question.answer))
    folders = [task.path / "tests", *(task.path / "steps" / s.name / "tests" for s in task.steps if s.name)]
    verifiers = [(sorted(s.verifier.env.items()), s.separate and s.separate.image) for s in task.steps]
    return _digest(verifiers, folders)


def _digest(settings: object, folders: Iterable[Path]) -> str:
    files = [
        [(entry.path.removeprefix(str(folder)), _content(entry)) for entry in entries_below(folder)]
        for folder in folders
    ]
    return hashlib.sha256(ascii((settings, files)).encode()).hexdigest()


def _content(entry: os.DirEntry[str]) -> str:
    if not entry.is_file(follow_symlinks=False):
        return os.readlink(entry.path) if entry.is_symlink() else ""
    return _of_file(entry.path)


def _of_files(*files: Path) -> str:
    return " ".join(map(_of_file, files))


def _of_file(path: str | Path) -> str:
    if os.path.getsize(path) > MAX_TEXT_BYTES:
        return hash_file(path)
    data = Path(path).read_bytes()
    return hashlib.sha256(without_bom(data).replace(b"\r\n", b"\n")).hexdigest()
