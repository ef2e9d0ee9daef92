"""A folder of chosen tasks, with their evidence and a record of how they were chosen."""

import hashlib
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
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


class _Stored(Record):
    settings: dict[str, Any]
    copies: dict[str, str]
    """The digest of each, by its path in the folder."""


def folder_names(tasks: Iterable[Task]) -> dict[str, str]:
    """By each task's name. They lie side by side, since Harbor looks only one level down."""
    names = {task.name: _own_name(task).lstrip(".") or "task" for task in tasks}
    uses = Counter(names.values())
    return {
        task: name if uses[name] == 1 else f"{name[:50]}-{hashlib.sha256(os.fsencode(task)).hexdigest()[:8]}"
        for task, name in names.items()
    }


def _own_name(task: Task) -> str:
    if kind_of(task).has_folder:
        return task.path.name
    return re.sub(r"[^\w-]+", "-", task.name, flags=re.A)[:100]


@dataclass(frozen=True)
class Copies:
    folder: Path
    record: str
    """The name of the record's file."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """With these settings, neither they nor the copies may change. Otherwise the last choice replaces all."""

    def check(self, source: str | Path) -> dict[str, str]:
        """Refuses a folder that is unfit or was filled in another way. Gives the copies that it has."""
        folder, file = self.folder, self.folder / self.record
        if folder.resolve().is_relative_to(Path(source).expanduser().resolve()):
            raise InputError(f"--out {folder}: lies in {source}, whose tasks would double; pick another")
        resumable = ResumableFolder(folder, self.record)
        if not resumable.has_begun():
            return {}
        try:
            old = _Stored.model_validate(read_document(file))
        except ValidationError as error:
            raise Corrupt(f"{file}: damaged; restore it, or use another folder") from error
        resumable.check_settings(old.settings, to_jsonable_python(self.fixed))
        return old.copies

    def write(
        self,
        source: str | Path,
        places: Mapping[str, Task],
        details: Mapping[str, Any],
        concurrency: int | None,
        progress: Progress,
    ) -> None:
        rewritten = [task for task in places.values() if not kind_of(task).has_folder and not task.refusal]
        if marked := next(filter(None, map(canary_of, rewritten)), None):
            raise InputError(f"{marked.file}: carries a canary, which a copy might lose; go without --out")
        with locked(self.folder):
            new, old = {place: task.digest for place, task in places.items()}, self.check(source)
            stale = [path for p in old if new.get(p) != old[p] and (path := self._own(p)).exists()]
            if stale and self.fixed:
                raise InputError(
                    f"{stale[0]}: would change or move, as the tasks have changed; pick another --out"
                )
            for path in stale:
                self._set_aside(path)
            if stale:
                logger.warning("%d outdated copies were moved to %s", len(stale), self.folder / _DROPPED)
            content = to_jsonable_python({"settings": self.fixed, "copies": new, **details})
            write_document(self.folder / self.record, content)

            in_threads(
                list(places),
                lambda place: copy_with_evidence(places[place], self.folder / place),
                concurrency,
                progress,
                "copy",
            )

    def _own(self, place: str) -> Path:
        if self.folder.resolve() not in (self.folder / place).resolve().parents:
            raise Corrupt(f"{self.folder / self.record}: names {place!r}, which lies elsewhere; restore it")
        return self.folder / place

    def _set_aside(self, task: Path) -> None:
        """Never deleted, since it may have been edited or audited."""
        places = (self.folder / _DROPPED / str(number) / task.name for number in count(1))
        target = next(place for place in places if not place.exists())
        for old, new in ((evidence_folder(task), evidence_folder(target)), (task, target)):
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
