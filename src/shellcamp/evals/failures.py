"""Group the rollouts that did not pass by their cause, with no model.

`group_failures` takes rollouts, and `failures_of` takes a folder's rows. The causes are in `diagnosis.py`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from shellcamp.core.records import Key, Rollout
from shellcamp.core.task import Record
from shellcamp.evals.causes import Symptom
from shellcamp.evals.diagnosis import CAUSES, diagnose, has_loop, verifier_symptom
from shellcamp.evals.results import Results
from shellcamp.evals.trials import trial_rollout
from shellcamp.store.index import Row, StoredRow
from shellcamp.store.rollouts import RolloutStore


class FailedRollout(Record):
    """One rollout that did not pass."""

    task: str
    attempt: int
    group: int | None
    """The number of its group in RL, and None in an evaluation."""
    detail: str
    """The line that shows the cause, such as the repeated command or the shell's error."""
    verifier: str
    """The first failing test or the verifier's message. It is empty if the verifier gave neither."""
    path: Path | None = None
    """The rollout's file or the folder of Harbor's trial, if it was read from a folder."""


class Detail(Record):
    """The rollouts of one cause whose details differ only in paths, numbers and the like."""

    count: int
    example: FailedRollout


class FailureGroup(Record):
    """The rollouts that failed for one cause."""

    cause: str
    meaning: str
    """A sentence that explains the cause."""
    count: int
    details: tuple[Detail, ...]
    """The different details, the most frequent first."""
    rollouts: tuple[FailedRollout, ...]


def group_failures(rollouts: Iterable[Rollout]) -> tuple[FailureGroup, ...]:
    """Group the rollouts that did not pass by cause, the largest group first. Each is in one group."""
    return _grouped((rollout, None) for rollout in rollouts)


def failures_of(folder: Path, rows: Iterable[Row]) -> tuple[FailureGroup, ...]:
    """Group the failures among some rows of an evaluation, an RL stage or Harbor's jobs in `folder`."""
    return _grouped(_read_failed(folder, rows))


def failures_in(results: Sequence[Results]) -> tuple[FailureGroup, ...]:
    """Group the failures of one or more folders together."""
    return _grouped(chain.from_iterable(_read_failed(part.folder, part.rows) for part in results))


def count_loops(results: Sequence[Results], groups: Sequence[FailureGroup]) -> int:
    """Count the rollouts with a loop, including those that passed, cheated or have no verdict.

    `groups` is what `failures_in` returned for the same results, which saves reading most rollouts again.
    """
    count = sum(group.count for group in groups if group.cause == "loop")
    for part in results:
        others = (row for row in part.rows if row.reward is None or row.reward >= 1 or row.tampering)
        count += sum(has_loop(rollout) for rollout, _ in read_rollouts(part.folder, others))
    return count


def _read_failed(folder: Path, rows: Iterable[Row]) -> Iterator[tuple[Rollout, Path]]:
    return read_rollouts(folder, (row for row in rows if row.reward is None or row.reward < 1))


def read_rollouts(folder: Path, rows: Iterable[Row]) -> Iterator[tuple[Rollout, Path]]:
    """Yield the rollout that each row stands for, with its file or its trial's folder, one at a time."""
    store = RolloutStore(folder / "rollouts")
    for row in rows:
        if row.trial:
            yield trial_rollout(row, row.trial), row.trial
        elif isinstance(row, StoredRow):
            rollout = store.get(Key(task=row.task, attempt=row.attempt, group=row.group))
            if rollout:
                yield rollout, folder / "rollouts" / row.file


def _grouped(rollouts: Iterable[tuple[Rollout, Path | None]]) -> tuple[FailureGroup, ...]:
    members: dict[str, list[tuple[Symptom, FailedRollout]]] = defaultdict(list)
    for rollout, path in rollouts:
        if rollout.passed:
            continue
        cause, symptom = diagnose(rollout)
        said = verifier_symptom(rollout)
        failed = FailedRollout(
            **dict(rollout.key), detail=symptom.text, verifier=said.text if said else "", path=path
        )
        members[cause.name].append((symptom, failed))
    groups = [
        FailureGroup(
            cause=cause.name,
            meaning=cause.meaning,
            count=len(members[cause.name]),
            details=_details(members[cause.name]),
            rollouts=tuple(failed for _, failed in members[cause.name]),
        )
        for cause in CAUSES
        if cause.name in members
    ]
    return tuple(sorted(groups, key=lambda group: -group.count))


def _details(members: Sequence[tuple[Symptom, FailedRollout]]) -> tuple[Detail, ...]:
    counts = Counter(symptom.key for symptom, _ in members)
    first = {symptom.key: failed for symptom, failed in reversed(members)}
    return tuple(Detail(count=count, example=first[key]) for key, count in counts.most_common())
