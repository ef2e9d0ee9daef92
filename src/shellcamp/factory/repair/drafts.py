"""Store the revisions of one task on disk, so that a resumed run pays for no reply twice."""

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
"""The name of the folder, inside an output folder, that holds the drafts of all its tasks."""

_REVISION_FILE = ".revision.json"
_UNANSWERED_FILE = "unanswered.json"

RevisionKind = Literal["written", "adopted", "repaired"]
"""How a draft came about: a model wrote the task, the task adopted a solution, or a model repaired it."""


class Revision(Record):
    """What made one draft out of the one before it."""

    kind: RevisionKind
    summary: str
    changed: tuple[str, ...]
    """The paths in the task that were written, moved or deleted."""


class Drafts:
    """The numbered drafts of one task, each of which is a whole task with its evidence beside it.

    Draft N lies at OUT/.drafts/NAME/N/NAME. The draft that is kept is copied to `target`, which is OUT/NAME.
    """

    def __init__(self, out: Path, name: str | Path) -> None:
        self.folder = out / DRAFTS / name
        self.target = out / name

    @property
    def revisions(self) -> list[Revision]:
        """The revisions so far, the oldest first. They are read from disk each time."""
        revisions: list[Revision] = []
        while True:
            file = self.folder / str(len(revisions) + 1) / _REVISION_FILE
            if not file.exists():
                return revisions
            try:
                revisions.append(Revision.model_validate(read_document(file)))
            except ValidationError as error:
                raise Corrupt(f"{file}: damaged; delete {self.folder} to start this task again") from error

    def tasks(self) -> list[Task]:
        """Read every draft as a task, the oldest first."""
        numbers = range(1, len(self.revisions) + 1)
        return [read_task(self.folder / str(number) / self.target.name) for number in numbers]

    def add(
        self, kind: RevisionKind, task: Task, edit: Edit, check: Callable[[Task], None] | None = None
    ) -> None:
        """Store `task` with `edit` applied as the next draft.

        If the edit cannot be applied, or `check` refuses its result, ValueError is raised and nothing added.
        """
        with atomic_folder(self.folder / str(len(self.revisions) + 1)) as draft:
            edited = edited_copy(task, edit, draft / self.target.name)
            if check:
                check(edited)
            revision = Revision(kind=kind, summary=one_line(edit.summary), changed=tuple(edit.paths))
            write_document(draft / _REVISION_FILE, revision.model_dump())

    def unanswered(self, model: str) -> str | None:
        """Return why this model wrote no next revision, if it has been asked for one before."""
        file = self.folder / _UNANSWERED_FILE
        stored = read_document(file) if file.exists() else {}
        if (stored.get("model"), stored.get("after")) != (model, len(self.revisions)):
            return None
        return str(stored.get("reason"))

    def note_unanswered(self, model: str, reason: str) -> None:
        """Record that this model gave no usable reply when it was asked for the next revision."""
        note = {"model": model, "after": len(self.revisions), "reason": reason}
        write_document(self.folder / _UNANSWERED_FILE, note)
