"""The revisions of one task on disk, so that a resumed run pays for no reply twice."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from shellcamp.core.files import atomic_folder
from shellcamp.core.task import Record, Task
from shellcamp.core.text import one_line
from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.repair.edits import Edit, edited_copy
from shellcamp.store.documents import Corrupt, read_document, write_document

DRAFTS = ".drafts"
_REVISION, _SILENCE = ".revision.json", "unanswered.json"
Kind = Literal["written", "adopted", "repaired"]


class Revision(Record):
    kind: Kind
    summary: str
    changed: tuple[str, ...]


class Drafts:
    """Revision N of OUT/NAME is OUT/.drafts/NAME/N/NAME, with its evidence beside it."""

    def __init__(self, out: Path, name: str | Path) -> None:
        self.folder, self.target = out / DRAFTS / name, out / name

    @property
    def revisions(self) -> list[Revision]:
        found: list[Revision] = []
        while (file := self.folder / str(len(found) + 1) / _REVISION).exists():
            try:
                found.append(Revision.model_validate(read_document(file)))
            except ValidationError as error:
                raise Corrupt(f"{file}: damaged; delete {self.folder} to start this task again") from error
        return found

    def tasks(self) -> list[Task]:
        return [read_task(self.folder / str(n + 1) / self.target.name) for n in range(len(self.revisions))]

    def add(self, kind: Kind, task: Task, edit: Edit, check: Callable[[Task], None] | None = None) -> None:
        """Raises ValueError, and then adds nothing."""
        with atomic_folder(self.folder / str(len(self.revisions) + 1)) as draft:
            edited = edited_copy(task, edit, draft / self.target.name)
            if check:
                check(edited)
            revision = Revision(kind=kind, summary=one_line(edit.summary), changed=tuple(edit.paths))
            write_document(draft / _REVISION, revision.model_dump())

    def unanswered(self, model: str) -> str | None:
        """Why this model wrote no next revision, if it was asked before."""
        stored = read_document(file) if (file := self.folder / _SILENCE).exists() else {}
        same = (stored.get("model"), stored.get("after")) == (model, len(self.revisions))
        return str(stored.get("reason")) if same else None

    def note_unanswered(self, model: str, reason: str) -> None:
        write_document(
            self.folder / _SILENCE, {"model": model, "after": len(self.revisions), "reason": reason}
        )
