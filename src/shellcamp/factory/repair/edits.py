"""Changes to a task's files, as a model asks for them. They are made in a copy, and never leave it."""

import os
import re
import shutil
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from shellcamp.core.errors import InputError
from shellcamp.core.files import decode, read_text
from shellcamp.core.task import Task
from shellcamp.environments.terminal.reader import PARTS, read_task
from shellcamp.factory.audit.mentions import MAX_FILE_BYTES, as_text
from shellcamp.models.answers import Answer

MAX_FILES, MAX_DEPTH = 200, 12
_FOLDERS = ("environment", "tests", "solution", "steps")
_COMPOSE = re.compile(r"(docker-)?compose\.ya?ml", re.I)
_CANARY = re.compile(r"^[ \t]*(?:#|<!--).*canary.*$|^.*canary.*\b[0-9a-f]{8}-[0-9a-f]{4}-.*$", re.I | re.M)


def task_path(path: str) -> str:
    """task.toml and Compose files say what the sandbox grants, so they are not a model's to write."""
    parts = path.removeprefix("./").split("/")
    plain = all(part.isprintable() and "\\" not in part and 0 < len(part.encode()) <= 200 for part in parts)
    if not plain or len(parts) > MAX_DEPTH or {".", "..", ".git"} & {part.lower() for part in parts}:
        raise ValueError(f"{path!r} is not a plain relative path, without '..' or '.git'")
    if parts != ["instruction.md"] and (parts[0] not in _FOLDERS or len(parts) < 2):
        raise ValueError(f"{path!r} is neither instruction.md nor below environment/, tests/ or solution/")
    if _COMPOSE.fullmatch(parts[-1]) and len(parts) == (4 if parts[0] == "steps" else 2):
        raise ValueError(f"{path!r} is a Compose file, which cannot be written")
    return "/".join(parts)


TaskPath = Annotated[str, AfterValidator(task_path)]
Text = Annotated[str, Field(max_length=MAX_FILE_BYTES)]


class File(Answer):
    path: TaskPath
    content: Text


class Replacement(Answer):
    path: TaskPath
    old: Annotated[str, Field(min_length=1)]
    """Text that the file holds exactly once."""
    new: Text


class Move(Answer):
    path: TaskPath
    to: TaskPath


class Edit(Answer):
    """The four lists are applied in this order."""

    summary: str
    """What changes and why, in one sentence."""
    move: Annotated[tuple[Move, ...], Field(max_length=MAX_FILES)] = ()
    delete: Annotated[tuple[TaskPath, ...], Field(max_length=MAX_FILES)] = ()
    write: Annotated[tuple[File, ...], Field(max_length=MAX_FILES)] = ()
    """Whole files, new or in the place of old ones."""
    replace: Annotated[tuple[Replacement, ...], Field(max_length=MAX_FILES)] = ()

    @property
    def paths(self) -> list[str]:
        moved = [path for each in self.move for path in (each.path, each.to)]
        return sorted({*moved, *self.delete, *(each.path for each in self.write + self.replace)})


def edited_copy(task: Task, edit: Edit, copy: Path) -> Task:
    """Raises ValueError, with words for the model, unless the result is a task on the same images."""
    _copy(task.path, copy)
    try:
        _apply(edit, copy)
        _build_anew(copy, edit)
        edited = read_task(copy)
    except (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, InputError) as error:
        raise ValueError(str(error).replace(f"{copy.resolve()}/", "").replace(f"{copy}/", "")) from error
    if others := [name for name in edited.images if name not in task.images]:
        raise ValueError(f"it names the image {others[0]}, and may only use {', '.join(task.images)}")
    if edited.digest == task.digest:
        raise ValueError("it changes nothing")
    return edited


def _copy(task: Path, copy: Path) -> None:
    """A part that is a link is followed, as in the task's digest. Links further down stay links."""
    copy.mkdir(parents=True)
    for entry in task.iterdir():
        follow = entry.name in PARTS or not entry.is_symlink()
        if follow and entry.is_dir():
            shutil.copytree(entry, copy / entry.name, symlinks=True)
        elif entry.is_file():
            shutil.copy(entry, copy / entry.name, follow_symlinks=follow)
    for parent, _, _ in os.walk(copy):  # The original may be read-only.
        os.chmod(parent, os.stat(parent).st_mode | 0o700)


def _inside(folder: Path, path: str) -> Path:
    file = folder / path
    if file.parent.resolve() != (folder.resolve() / path).parent:
        raise ValueError(f"{path} lies behind a link")
    return file


def _text(file: Path) -> str | None:
    return as_text(file.read_bytes()) if file.is_file() and not file.is_symlink() else None


def _apply(edit: Edit, folder: Path) -> None:
    for move in edit.move:
        source, target = _inside(folder, move.path), _inside(folder, move.to)
        # A link in the place of a Dockerfile or an instruction would be read on the host.
        if source.is_symlink() or not source.is_file() or os.path.lexists(target):
            raise ValueError(f"only a plain file can be moved, to a new name: {move.path} to {move.to}")
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    for path in edit.delete:
        if (file := _inside(folder, path)).is_dir() and not file.is_symlink():
            shutil.rmtree(file)
        else:
            file.unlink()
    if len({each.path.lower() for each in edit.write}) < len(edit.write):
        raise ValueError("it writes two files with the same name")
    for each in edit.write:
        _write(_inside(folder, each.path), each.content)
    for change in edit.replace:
        text = _text(file := _inside(folder, change.path)) or ""
        text = text if change.old in text else text.replace("\r\n", "\n")  # As the model saw it.
        if (count := text.count(change.old)) != 1:
            raise ValueError(f"{change.path} holds {change.old[:80]!r} {count} times, not once")
        _write(file, text.replace(change.old, change.new))


def _write(file: Path, content: str) -> None:
    old = _text(file)
    # It is what keeps a benchmark's task out of training.
    if lost := [
        line for line in _CANARY.findall(decode((old or "").encode())) if line.strip() not in content
    ]:
        raise ValueError(f"{file.name} must keep its line {lost[0].strip()!r}")
    if file.suffix == ".sh":  # Harbor runs these as they are.
        content = decode(content.encode())
        content = content if content.startswith("#!") else f"#!/bin/bash\n{content}"
    runs = content.startswith("#!") or (old is not None and os.access(file, os.X_OK))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # It may be a link.
    file.write_bytes(content.encode())
    file.chmod(0o755 if runs else 0o644)


def _build_anew(folder: Path, edit: Edit) -> None:
    """A prebuilt image wins over the Dockerfile, and would hide a change to the environment."""
    if (folder / "environment/Dockerfile").is_file() and any(
        p.startswith("environment/") for p in edit.paths
    ):
        import tomlkit

        file = folder / "task.toml"
        config = tomlkit.parse(read_text(file))
        if config.get("environment", {}).pop("docker_image", None):
            _write(file, config.as_string())
