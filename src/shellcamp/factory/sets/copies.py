"""Copy chosen tasks to a folder, with their evidence and a record of how they were chosen."""

import hashlib
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from shellcamp.core.errors import InputError
from shellcamp.core.files import atomic_folder
from shellcamp.core.protocols import Progress
from shellcamp.core.task import Record, Task
from shellcamp.environments.kind import kind_of
from shellcamp.factory.audit.evidence import copy_task, evidence_folder
from shellcamp.factory.batch import in_threads
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.store.folder import ResumableFolder, locked
from shellcamp.tasks.canaries import canary_of

logger = logging.getLogger(__name__)

_DROPPED = ".dropped"
"""The subfolder to which outdated copies are moved."""


class _CopyRecord(Record):
    """The part of a folder's record that is read back."""

    settings: dict[str, Any]
    copies: dict[str, str]
    """The digest of each copied task, by its path in the folder."""


def folder_names(tasks: Iterable[Task]) -> dict[str, str]:
    """Pick a distinct folder name for each task's copy, by the task's name.

    Copies lie side by side, since Harbor looks only one level down. Names that clash get a short hash.
    """
    preferred = {task.name: _preferred_name(task).lstrip(".") or "task" for task in tasks}
    uses = Counter(preferred.values())
    names = {}
    for task_name, name in preferred.items():
        if uses[name] > 1:
            name = f"{name[:50]}-{hashlib.sha256(os.fsencode(task_name)).hexdigest()[:8]}"
        names[task_name] = name
    return names


def _preferred_name(task: Task) -> str:
    """Return the name of the task's folder, or if it has none, its own name in plain characters."""
    if kind_of(task).has_folder:
        return task.path.name
    return re.sub(r"[^\w-]+", "-", task.name, flags=re.A)[:100]


@dataclass(frozen=True)
class CopyFolder:
    """The `--out` of a command that chooses tasks. Writing the same choice again resumes."""

    folder: Path
    record: str
    """The name of the file that records the choice."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The settings that may not change between runs.

    If there are any, the copies may not change either. Otherwise a new choice replaces the old one.
    """

    def check(self, source: str | Path) -> dict[str, str]:
        """Refuse a folder that lies in `source`, or that was filled in another way.

        Return the digests of the copies that it has, by their paths in it.
        """
        folder = self.folder
        if folder.resolve().is_relative_to(Path(source).expanduser().resolve()):
            raise InputError(f"--out {folder}: lies in {source}, whose tasks would double; pick another")
        resumable = ResumableFolder(folder, self.record)
        if not resumable.has_begun():
            return {}
        file = folder / self.record
        try:
            stored = _CopyRecord.model_validate(read_document(file))
        except ValidationError as error:
            raise Corrupt(f"{file}: damaged; restore it, or use another folder") from error
        resumable.check_settings(stored.settings, to_jsonable_python(self.fixed))
        return stored.copies

    def write(
        self,
        source: str | Path,
        places: Mapping[str, Task],
        details: Mapping[str, Any],
        concurrency: int | None,
        progress: Progress,
    ) -> None:
        """Copy each task to its place, which is a path in the folder. `details` go into the record."""
        for task in places.values():
            # A task without a folder is written anew, and not copied byte for byte.
            is_rewritten = not kind_of(task).has_folder and not task.refusal
            canary = canary_of(task) if is_rewritten else None
            if canary:
                raise InputError(
                    f"{canary.file}: carries a canary, which a copy might lose; go without --out"
                )

        def copy_to(place: str) -> None:
            copy_with_evidence(places[place], self.folder / place)

        with locked(self.folder):
            digests = {place: task.digest for place, task in places.items()}
            self._clear_outdated(self.check(source), digests)
            content = to_jsonable_python({"settings": self.fixed, "copies": digests, **details})
            write_document(self.folder / self.record, content)
            in_threads(list(places), copy_to, concurrency, progress, "copy")

    def _clear_outdated(self, old_digests: Mapping[str, str], new_digests: Mapping[str, str]) -> None:
        """Set aside the copies that are no longer chosen or have changed. With `fixed`, refuse instead."""
        changed = [place for place, digest in old_digests.items() if new_digests.get(place) != digest]
        paths = [self._path_of(place) for place in changed]
        outdated = [path for path in paths if path.exists()]
        if not outdated:
            return
        if self.fixed:
            raise InputError(
                f"{outdated[0]}: would change or move, as the tasks have changed; pick another --out"
            )
        for path in outdated:
            self._set_aside(path)
        logger.warning("%d outdated copies were moved to %s", len(outdated), self.folder / _DROPPED)

    def _path_of(self, place: str) -> Path:
        """Return the path of a place that the record names, or raise Corrupt if it leaves the folder."""
        if self.folder.resolve() not in (self.folder / place).resolve().parents:
            raise Corrupt(f"{self.folder / self.record}: names {place!r}, which lies elsewhere; restore it")
        return self.folder / place

    def _set_aside(self, copy: Path) -> None:
        """Move a copy and its evidence away. It is never deleted, as it may have been edited or audited."""
        number = 1
        while (self.folder / _DROPPED / str(number) / copy.name).exists():
            number += 1
        target = self.folder / _DROPPED / str(number) / copy.name
        for old, new in ((evidence_folder(copy), evidence_folder(target)), (copy, target)):
            if old.exists():
                new.parent.mkdir(parents=True, exist_ok=True)
                old.rename(new)


def copy_with_evidence(task: Task, target: Path) -> None:
    """Copy a task with its evidence. One that shared a file with others gets a folder of its own."""
    kind = kind_of(task)
    if kind.has_folder:
        copy_task(task.path, target)
    elif not target.exists():
        with atomic_folder(target) as draft:
            copy = task.model_copy(update={"path": kind.write_copy(task, draft)})
            if evidence_folder(task).is_dir():
                shutil.copytree(evidence_folder(task), evidence_folder(copy))
