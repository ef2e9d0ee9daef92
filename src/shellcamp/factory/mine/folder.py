"""The output folder of `tasks mine` and `tasks mutate`: the kept tasks, and every candidate's outcome.

A candidate is a merged change or a seeded bug that may become a task. It is first written as a draft, and
kept only if the audit finds its grading sound. The audit's record of that is its *evidence*.
"""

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
"""The reasons for a rejection that say nothing about the candidate, so that the next run tries it again."""


class CandidateOutcome(Record):
    """What became of one change or bug: either a task, or a reason why it gave none."""

    candidate: str
    about: str
    """One line on the candidate, such as the commit's subject."""
    task: str | None = None
    """The name of the task's folder, if a task was kept."""
    reason: str | None = None
    """The short name of the reason for a rejection, which `detail` explains."""
    detail: str = ""
    notes: tuple[str, ...] = ()
    seconds: float = 0


class MiningSummary(Record):
    """The result of `tasks mine` or `tasks mutate`."""

    path: Path
    candidates: int | None
    """How many candidates there are. It is None for `tasks mutate`, which draws bugs as it goes."""
    tried: int
    kept: int
    rejected: dict[str, int]
    """The number of rejected candidates for each reason, the most common first."""
    seconds_per_task: float | None
    """The sum of all the candidates' times, divided by the number of tasks that were kept."""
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
        """Sum up the outcomes of the candidates that were tried."""
        kept = sum(1 for outcome in outcomes if outcome.task)
        reasons = Counter(outcome.reason for outcome in outcomes if outcome.reason)
        seconds = sum(outcome.seconds for outcome in outcomes)
        return MiningSummary(
            path=path,
            candidates=candidates,
            tried=len(outcomes),
            kept=kept,
            rejected=dict(reasons.most_common()),
            seconds_per_task=round(seconds / kept, 1) if kept else None,
            outcomes=tuple(outcomes),
        )


class MiningFolder:
    """A folder of mined tasks. Its subfolder `.mining` (`work`) holds the drafts and their outcomes."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        """Open or begin the folder. Raise InputError if it has tasks that were made with other settings."""
        self._folder = ResumableFolder(path, ".mining")
        self.path = path
        self.work = path / self._folder.record
        self._settings = dict(settings)
        self._earlier: dict[str, CandidateOutcome] = {}
        if not self._folder.has_begun():
            self.work.mkdir()
        for file in sorted(self.work.glob("outcomes/*.json")):
            self._load(file)

    def _load(self, file: Path) -> None:
        """Take over a stored outcome, unless its candidate has to be tried again."""
        stored = read_document(file)
        try:
            outcome = CandidateOutcome.model_validate(stored)
            settings = dict(stored["settings"])
        except (ValidationError, KeyError, TypeError, ValueError) as error:
            raise Corrupt(f"{file}: is damaged; delete it to try its candidate again") from error
        if outcome.task:
            if not (self.path / outcome.task).is_dir():
                return
            self._folder.check_settings(settings, self._settings)
        # A candidate that was rejected under other settings may give a task under these.
        if not changed_settings(settings, self._settings) and outcome.reason not in RETRIED:
            self._earlier[outcome.candidate] = outcome

    def earlier_outcome(self, candidate: str) -> CandidateOutcome | None:
        """Return what an earlier run made of a candidate, or None if the candidate is to be tried."""
        return self._earlier.get(candidate)

    def record(self, outcome: CandidateOutcome) -> None:
        """Store an outcome with the settings under which it came about."""
        content = outcome.model_dump() | {"settings": self._settings}
        write_document(self.work / "outcomes" / f"{outcome.candidate}.json", content, durable=False)

    def new_draft_path(self, name: str) -> Path:
        """Clear and return the path where a task waits for its audit. A task that is unsound stays there."""
        path = self.work / "drafts" / name
        _remove_with_evidence(path)
        return path

    def keep(self, draft: Path) -> None:
        """Move a draft and its audit's evidence to the kept tasks."""
        # A task of this name is there already if an earlier run ended before it recorded the outcome.
        evidence.copy_task(draft, self.path / draft.name)
        _remove_with_evidence(draft)


def _remove_with_evidence(task: Path) -> None:
    for folder in (task, evidence.evidence_folder(task)):
        shutil.rmtree(folder, ignore_errors=True)
