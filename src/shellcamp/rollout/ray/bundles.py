"""Bundle the driver's files that a node needs, as tar archives that keep links, modes and odd names.

The driver is the process that runs the recipe, and a node is a machine of the Ray cluster. A bundle holds a
task's files, an image, the user's code or a rollout's artifacts.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from pydantic import BaseModel

from shellcamp.core.errors import InputError
from shellcamp.core.plugins import load_object
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.sandbox.archives import scratch_file

if TYPE_CHECKING or sys.version_info >= (3, 11, 4):
    import tarfile
else:
    from backports import tarfile

CHUNK_BYTES = 8 << 20
"""An archive is sent in pieces of this size."""


@dataclass(frozen=True)
class FileBundle:
    """Some entries of a folder, with all that lies below them. Nothing is read until it is needed."""

    root: Path
    names: tuple[str, ...]
    """The entries of `root` that belong to the bundle."""
    followed: frozenset[Path] = frozenset()
    """The links that are replaced by their targets. All others stay links."""
    owners: bool = False
    """Whether files keep their owners, if this process is root. Otherwise they all belong to root."""
    digest: str = ""
    """The digest of the task that the files belong to, if they do."""

    def _entries(self) -> Iterator[tuple[str, str]]:
        """Yield each entry's name in the archive and the path to read, with a folder before its content."""
        stack = sorted(self.names, reverse=True)
        while stack:
            name = stack.pop()
            path = self.root / name
            source = os.path.realpath(path) if path in self.followed and path.exists() else str(path)
            yield name, source
            if os.path.isdir(source) and not os.path.islink(source):
                stack += sorted((f"{name}/{child}" for child in os.listdir(source)), reverse=True)

    def key(self) -> str:
        """Return the name under which nodes cache the bundle, which changes whenever a file does.

        A task's digest alone would miss the permission to execute and the targets of links.
        """
        key = hashlib.sha256(ascii((self.root, self.digest)).encode())
        for name, source in self._entries():
            status = os.lstat(source)
            key.update(ascii((name, status.st_mode, status.st_size, status.st_mtime_ns)).encode())
        return key.hexdigest()[:32]

    def pack(self) -> IO[bytes]:
        """Write the archive to a temporary file, and return that file open at its start."""
        file = scratch_file()
        with tarfile.TarFile(fileobj=file, mode="w") as archive:
            for name, source in self._entries():
                member = archive.gettarinfo(source, name)
                if member is None or member.isdev():  # No sandbox gets sockets, devices or pipes.
                    continue
                if not (self.owners and os.getuid() == 0):
                    member.uid = member.gid = 0
                if member.isreg():
                    with open(source, "rb") as content:
                        archive.addfile(member, content)
                else:
                    archive.addfile(member)
        file.seek(0)
        return file


def unpack(file: IO[bytes], folder: Path) -> None:
    """Unpack an archive that `pack` made. It needs no filter, since none of its entries lies below a link."""
    file.seek(0)
    with tarfile.TarFile(fileobj=file) as archive:
        archive.extractall(folder, numeric_owner=True, filter="fully_trusted")


def of_folder(folder: Path) -> FileBundle:
    """Bundle all that a folder holds."""
    return FileBundle(folder, tuple(os.listdir(folder)))


def origin(task: Task) -> Path:
    """Return the path that identifies a task's files. Tasks with one origin share files and images."""
    attachments = kind_of(task).attachments(task)
    return attachments[0] if attachments else task.path


def of_task(task: Task, *, built_in: bool) -> FileBundle:
    """Bundle a task's files.

    `built_in` says that one of shellcamp's environments will run the task, so only the files that it needs
    are taken. The user's own environment may read any file, and gets the whole folder.
    """
    kind = kind_of(task)
    if not kind.has_folder:  # The `Task` itself holds the rest.
        files = kind.attachments(task)
        return FileBundle(origin(task).parent, tuple(file.name for file in files), frozenset(files))
    names = [name for name in os.listdir(task.path) if kind.is_needed_to_run(name) or not built_in]
    # A link is followed if it is an entry of the folder, or lies on the way to a path that the task names.
    followed = {task.path / name for name in names}

    def follow(path: Path) -> Path:
        followed.update((path, *path.parents))
        return path

    _map_paths(task, follow)
    return FileBundle(task.path, tuple(names), frozenset(followed), digest=task.digest)


def moved(task: Task, folder: Path) -> Task:
    """Return the task with all its paths pointing into `folder`, where its bundle has been unpacked."""

    def move(path: Path) -> Path:
        return folder / (path.relative_to(task.path) if kind_of(task).has_folder else path.name)

    there: Task = _map_paths(task, move)
    return there


def _map_paths(value: Any, change: Callable[[Path], Path]) -> Any:
    """Return a copy of `value` in which `change` is applied to every path, at any depth."""
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _map_paths(field, change) for name, field in value})
    if isinstance(value, tuple):
        return tuple(_map_paths(item, change) for item in value)
    return change(value) if isinstance(value, Path) else value


def of_image(reference: str) -> FileBundle | None:
    """Bundle the image that a value of `sandbox.images` names, if it is a local folder or tarball."""
    path = Path(reference).expanduser()
    if reference == "host" or not path.exists():
        return None
    path = path.resolve()
    return FileBundle(path.parent, (path.name,), owners=True)


def of_code(reference: str) -> FileBundle:
    """Load the user's own environment, and bundle all loaded modules and packages of the working folder."""
    load_object("rollout.environment", reference)
    here = Path.cwd()
    names = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        top = name.partition(".")[0]
        if not isinstance(file, str) or top == "shellcamp":
            continue
        for entry in (top, f"{top}.py"):
            if Path(file).is_relative_to(here / entry):
                names.add(entry)
    return FileBundle(here, tuple(names), frozenset(here / name for name in names))


def unreadable(error: OSError) -> InputError:
    """Make the error for a file of a bundle that cannot be read."""
    return InputError(f"{error.filename}: cannot be read, so no node can be sent it ({error.strerror})")
