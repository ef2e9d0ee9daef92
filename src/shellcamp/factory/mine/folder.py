"""The folder of `tasks mine` and `tasks mutate`: the kept tasks, and what became of every candidate."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shellcamp.core.task import Record
from shellcamp.factory.audit import evidence
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.store.folder import ResumableFolder, changed_settings

RETRIED = ("environment", "host")
"""These say nothing of the candidate, so it is tried again."""


class CandidateOutcome(Record):
    candidate: str
    about: str
    task: str | None = None
    """Its folder's name, if it was kept."""
    reason: str | None = None
    detail: str = ""
    notes: tuple[str, ...] = ()
    seconds: float = 0


class MiningSummary(Record):
    path: Path
    candidates: int | None
    """None where they are not counted ahead."""
    tried: int
    kept: int
    rejected: dict[str, int]
    seconds_per_task: float | None
    """All the candidates' time, each as long as it took, over the tasks kept."""
    outcomes: tuple[CandidateOutcome, ...]

    @property
    def fault(self) -> str | None:
        """If no task was kept, a message about the first candidate that this host could not try."""
        untried = [outcome for outcome in self.outcomes if outcome.reason in RETRIED]
        if self.kept or not untried:
            return None
        return f"{untried[0].candidate} could not be tried here: {untried[0].detail}"

    @staticmethod
    def of(path: Path, outcomes: Sequence[CandidateOutcome], candidates: int | None) -> "MiningSummary":
        kept = sum(bool(each.task) for each in outcomes)
        return MiningSummary(
            path=path,
            candidates=candidates,
            tried=len(outcomes),
            kept=kept,
            rejected=dict(Counter(each.reason for each in outcomes if each.reason).most_common()),
            seconds_per_task=round(sum(each.seconds for each in outcomes) / kept, 1) if kept else None,
            outcomes=tuple(outcomes),
        )


class MiningFolder:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        """Raises InputError if its tasks were made with other settings."""
        self._folder = ResumableFolder(path, ".mining")
        self.path, self.work, self._settings = path, path / self._folder.record, dict(settings)
        self._known: dict[str, CandidateOutcome] = {}
        if not self._folder.has_begun():
            self.work.mkdir()
        for file in sorted(self.work.glob("outcomes/*.json")):
            self._load(file)

    def _load(self, file: Path) -> None:
        stored = read_document(file)
        try:
            outcome, settings = CandidateOutcome.model_validate(stored), dict(stored["settings"])
        except (ValidationError, KeyError, TypeError, ValueError) as error:
            raise Corrupt(f"{file}: is damaged; delete it to try its candidate again") from error
        if outcome.task and not (self.path / outcome.task).is_dir():
            return
        if outcome.task:
            self._folder.check_settings(settings, self._settings)
        # Other settings may well be the answer to a rejection.
        if not changed_settings(settings, self._settings) and outcome.reason not in RETRIED:
            self._known[outcome.candidate] = outcome

    def known(self, candidate: str) -> CandidateOutcome | None:
        return self._known.get(candidate)

    def record(self, outcome: CandidateOutcome) -> None:
        content = outcome.model_dump() | {"settings": self._settings}
        write_document(self.work / "outcomes" / f"{outcome.candidate}.json", content, durable=False)

    def draft(self, name: str) -> Path:
        """A place for a task until it has been audited. One that is not sound stays there."""
        _remove(place := self.work / "drafts" / name)
        return place

    def keep(self, draft: Path) -> None:
        # If a task is there, the run that wrote it ended before it could say so.
        evidence.copy_task(draft, self.path / draft.name)
        _remove(draft)


def _remove(task: Path) -> None:
    for folder in (task, evidence.evidence_folder(task)):
        shutil.rmtree(folder, ignore_errors=True)
