"""Apply the changes that a model asks for to a copy of a task.

A model's edit is not trusted. It cannot reach outside the copy, change what the sandbox grants, name another
image, or remove a benchmark's canary. Each refusal is a ValueError whose message goes back to the model.
"""

import os
import re
import shutil
import stat
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from shellcamp.core.errors import InputError
from shellcamp.core.files import decode, read_text
from shellcamp.core.task import Task
from shellcamp.environments.terminal.reader import PARTS, read_task
from shellcamp.factory.audit.terminal.task_text import MAX_FILE_BYTES, as_text
from shellcamp.models.answers import Answer

MAX_FILES = 200
"""How many entries each list of an `Edit` may have."""

_MAX_DEPTH = 12
_MAX_NAME_BYTES = 200
_WRITABLE_FOLDERS = ("environment", "tests", "solution", "steps")
_COMPOSE_FILE = re.compile(r"(docker-)?compose\.ya?ml", re.I)
_CANARY_LINE = re.compile(
    r"^[ \t]*(?:#|<!--).*canary.*$|^.*canary.*\b[0-9a-f]{8}-[0-9a-f]{4}-.*$", re.I | re.M
)
"""Matches a line with the word "canary" that is a comment, or that also has a GUID."""


def task_path(path: str) -> str:
    """Return a path of a task in its plain form, or raise ValueError if a model may not change it.

    task.toml and Compose files say what the sandbox grants, so they are not a model's to write.
    """
    parts = path.removeprefix("./").split("/")
    if len(parts) > _MAX_DEPTH or not all(_is_plain_name(part) for part in parts):
        raise ValueError(f"{path!r} is not a plain relative path, without '..' or '.git'")
    if parts != ["instruction.md"] and (parts[0] not in _WRITABLE_FOLDERS or len(parts) < 2):
        raise ValueError(f"{path!r} is neither instruction.md nor below environment/, tests/ or solution/")
    # A Compose file counts only directly in a part, such as environment/ or steps/NAME/environment/.
    compose_depth = 4 if parts[0] == "steps" else 2
    if _COMPOSE_FILE.fullmatch(parts[-1]) and len(parts) == compose_depth:
        raise ValueError(f"{path!r} is a Compose file, which cannot be written")
    return "/".join(parts)


def _is_plain_name(name: str) -> bool:
    """Tell whether one part of a path is an ordinary name for a file or a folder."""
    if not name.isprintable() or "\\" in name or name.lower() in (".", "..", ".git"):
        return False
    return 0 < len(name.encode()) <= _MAX_NAME_BYTES


TaskPath = Annotated[str, AfterValidator(task_path)]
"""A path in a task that a model may change."""

Text = Annotated[str, Field(max_length=MAX_FILE_BYTES)]
"""The text of a file that a model writes."""


# An `Edit` is a model's reply with its changes to a task. The three classes before it are its entries. The
# names and docstrings of all four reach the model in a JSON schema, so they are part of the prompt.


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
        """Every path that the edit touches, sorted."""
        paths = {*self.delete, *(change.path for change in self.write + self.replace)}
        for move in self.move:
            paths |= {move.path, move.to}
        return sorted(paths)


def edited_copy(task: Task, edit: Edit, copy: Path) -> Task:
    """Copy a task to the new folder `copy`, apply the edit there, and read the result.

    ValueError is raised unless the result is a task that differs from the old one and uses no other images.
    """
    _copy_task(task.path, copy)
    try:
        _apply(edit, copy)
        _drop_prebuilt_image(copy, edit)
        edited = read_task(copy)
    except (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, InputError) as error:
        raise ValueError(str(error).replace(f"{copy.resolve()}/", "").replace(f"{copy}/", "")) from error
    if others := [name for name in edited.images if name not in task.images]:
        raise ValueError(f"it names the image {others[0]}, and may only use {', '.join(task.images)}")
    if edited.digest == task.digest:
        raise ValueError("it changes nothing")
    return edited


def _copy_task(task: Path, copy: Path) -> None:
    """Copy a task's folder. A part that is a link is followed, as in its digest. Other links stay links."""
    copy.mkdir(parents=True)
    for entry in task.iterdir():
        follow = entry.name in PARTS or not entry.is_symlink()
        if follow and entry.is_dir():
            shutil.copytree(entry, copy / entry.name, symlinks=True)
        elif entry.is_file():
            shutil.copy(entry, copy / entry.name, follow_symlinks=follow)
    for parent, _, _ in os.walk(copy):  # The original may be read-only.
        os.chmod(parent, os.stat(parent).st_mode | stat.S_IRWXU)


def _apply(edit: Edit, folder: Path) -> None:
    """Carry out an edit's moves, deletions, writes and replacements, in that order."""
    for move in edit.move:
        source, target = _file_in(folder, move.path), _file_in(folder, move.to)
        # A link in the place of a Dockerfile or an instruction would be read on the host.
        if source.is_symlink() or not source.is_file() or os.path.lexists(target):
            raise ValueError(f"only a plain file can be moved, to a new name: {move.path} to {move.to}")
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)

    for path in edit.delete:
        file = _file_in(folder, path)
        if file.is_dir() and not file.is_symlink():
            shutil.rmtree(file)
        else:
            file.unlink()

    if len({written.path.lower() for written in edit.write}) < len(edit.write):
        raise ValueError("it writes two files with the same name")
    for written in edit.write:
        _write(_file_in(folder, written.path), written.content)

    for change in edit.replace:
        file = _file_in(folder, change.path)
        text = _text_of(file) or ""
        if change.old not in text:
            text = text.replace("\r\n", "\n")  # The model was shown the file with these line ends.
        count = text.count(change.old)
        if count != 1:
            raise ValueError(f"{change.path} holds {change.old[:80]!r} {count} times, not once")
        _write(file, text.replace(change.old, change.new))


def _file_in(folder: Path, path: str) -> Path:
    """Return `folder / path`, or raise ValueError if a folder on the way to it is a link."""
    file = folder / path
    if file.parent.resolve() != (folder.resolve() / path).parent:
        raise ValueError(f"{path} lies behind a link")
    return file


def _text_of(file: Path) -> str | None:
    """Return the text of a plain file, or None if it is missing, a link, or not text."""
    return as_text(file.read_bytes()) if file.is_file() and not file.is_symlink() else None


def _write(file: Path, content: str) -> None:
    """Write a file of the task. A script is made executable, and a canary line has to stay."""
    old = _text_of(file)
    # The canary is what keeps a benchmark's task out of training.
    for line in _CANARY_LINE.findall(decode((old or "").encode())):
        if line.strip() not in content:
            raise ValueError(f"{file.name} must keep its line {line.strip()!r}")
    if file.suffix == ".sh":  # Harbor runs a script as it is, so it needs Unix line ends and an interpreter.
        content = decode(content.encode())
        if not content.startswith("#!"):
            content = f"#!/bin/bash\n{content}"
    executable = content.startswith("#!") or (old is not None and os.access(file, os.X_OK))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # The old file may be a link, which a write would follow.
    file.write_bytes(content.encode())
    file.chmod(0o755 if executable else 0o644)


def _drop_prebuilt_image(folder: Path, edit: Edit) -> None:
    """Take `docker_image` out of task.toml if the environment is edited, as that image would hide it."""
    changes_environment = any(path.startswith("environment/") for path in edit.paths)
    if not changes_environment or not (folder / "environment/Dockerfile").is_file():
        return
    import tomlkit

    file = folder / "task.toml"
    config = tomlkit.parse(read_text(file))
    if config.get("environment", {}).pop("docker_image", None):
        _write(file, config.as_string())
