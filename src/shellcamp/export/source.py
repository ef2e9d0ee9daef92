"""The rollouts that training data is made from, and the count of those that are left out.

A run's rollouts may not fit in memory, so an export reads them twice. The first pass keeps a small
`IndexedRollout` of each, from which the format chooses. The second pass loads only the chosen rollouts.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from shellcamp.core.errors import InputError
from shellcamp.core.records import Key, Rollout
from shellcamp.core.tally import Tally
from shellcamp.core.task import Record
from shellcamp.evals.results import evaluated_stages
from shellcamp.formats.conversations import UNSCORED
from shellcamp.store.lineage import TRAINING_STAGES, run_of
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, read_manifest
from shellcamp.tasks.canaries import canary_in

logger = logging.getLogger(__name__)
T = TypeVar("T")


class DataExport(Record):
    """What an export of training data wrote, and what it left out."""

    format: str
    source: Path
    path: str
    """The file that was written, or the address that was posted to."""
    rows: int
    """The number of conversations, pairs or groups."""
    rollouts: int
    """The number of rollouts that were read."""
    exported: int
    """The number of rollouts that were not dropped."""
    errors: int
    """The number of rollouts that were dropped because they have no verdict."""
    dropped: dict[str, int]
    """The number of rollouts that were dropped, by reason."""
    held_out: bool
    """Whether the rollouts are attempts at held-out tasks, which training on them would contaminate."""


class UnusableRollout(Exception):
    """A rollout must be left out of the export. The message is the reason under which it is counted."""


@dataclass(frozen=True)
class IndexedRollout(Generic[T]):
    """The little that is kept of a rollout while the others are read."""

    folder: Path
    """The folder of the rollout's evaluation or stage."""
    key: Key
    reward: float
    tampered: bool
    """Whether the agent tampered with the tests."""
    submitted: bool
    """Whether the agent handed its work in by itself, and was not stopped."""
    tokens: int
    facts: T
    """What the format needs to know in order to choose among rollouts."""

    @property
    def rank(self) -> tuple[float, bool, bool, int]:
        """A sort key that puts the best first: the highest reward, then honest, submitted and short."""
        return -self.reward, self.tampered, not self.submitted, self.tokens

    @property
    def label(self) -> str:
        """The words that name the rollout in a message."""
        return _label(self.key)


class RolloutSource:
    """The rollouts of an evaluation, of one training stage, or of all training stages of a run."""

    def __init__(self, path: Path, *, sampled_only: bool = False) -> None:
        """Open the folder at `path`.

        With `sampled_only`, a run's `sft` stage is skipped, since its rollouts replay the tasks' solutions
        and no model sampled them. So is a teacher's `distill` stage, whose ids are not the student's.
        """
        self.path = path
        self.tally = Tally()
        """Counts the rollouts that were read, and those that were dropped or changed, by reason."""
        run = run_of(path)
        self.manifest = read_manifest(run or path)
        self._is_whole_run = not run and self.manifest.kind == "run"
        has_teacher = any(key.startswith("teacher.") for key in self.manifest.settings)
        not_sampled = ["sft", "distill"] if has_teacher else ["sft"]
        stages = [stage for stage in TRAINING_STAGES if not (sampled_only and stage in not_sampled)]
        self.folders = [path / stage for stage in stages] if self._is_whole_run else [path]
        self._held_out = _is_evaluation_of_a_run(path) or bool(self.manifest.benchmark)

    def index(self, examine: Callable[[Rollout], T]) -> dict[str, list[IndexedRollout[T]]]:
        """Read all rollouts, and return the usable ones by task, ordered by folder, group and attempt.

        `examine` returns the facts to keep of a rollout, or raises UnusableRollout.
        """
        by_task: dict[str, list[IndexedRollout[T]]] = defaultdict(list)
        for folder in self.folders:
            for rollout in RolloutStore(folder / "rollouts"):
                self.tally.read += 1
                try:
                    entry = _index_rollout(folder, rollout, examine)
                except UnusableRollout as reason:
                    self.tally.drop(str(reason), _label(rollout.key))
                else:
                    by_task[rollout.key.task].append(entry)
        if not self.tally.read:
            raise InputError(self._no_rollouts_message())
        for entries in by_task.values():
            entries.sort(key=lambda entry: (entry.folder, entry.key.group or 0, entry.key.attempt))
        return dict(sorted(by_task.items()))

    def _no_rollouts_message(self) -> str:
        if not self._is_whole_run:
            return f"{self.path}: holds no rollouts yet; start the same command again to go on"
        stages = ", ".join(folder.name for folder in self.folders)
        held_out = [self.path / "eval" / stage for stage in evaluated_stages(self.path / "eval")]
        instead = f", or name {held_out[-1]} for its held-out ones" if held_out else ""
        return (
            f"{self.path}: holds no training rollouts ({stages}); export an `eval` of training tasks{instead}"
        )

    def load(self, entry: IndexedRollout[Any]) -> Rollout:
        """Read the whole rollout that an entry of the index stands for."""
        rollout = RolloutStore(entry.folder / "rollouts").get(entry.key)
        if not rollout:
            raise InputError(f"{entry.folder}: {entry.label} went away during the export; export again")
        return rollout

    def drop(self, reason: str, entries: Collection[IndexedRollout[Any]]) -> None:
        """Count these rollouts as left out."""
        for entry in entries:
            self.tally.drop(reason, entry.label)

    def nothing_to_export(self) -> InputError:
        """Make the error for an export that dropped every rollout. It lists the reasons."""
        return InputError(f"{self.path}: nothing to export: {'. '.join(self.tally.lines())}")

    def finish(self, format: str, path: str | Path, rows: int) -> DataExport:
        """Warn of dropped rollouts and of held-out tasks, and return the account of the export.

        `path` is the file or the address that the export went to, and `rows` is the number of rows it got.
        """
        self.tally.warn("export")
        if self._held_out:
            logger.warning(
                "%s holds attempts at held-out tasks: a model that is trained on this export can no longer "
                "be scored on them",
                self.path,
            )
        dropped = {reason: details["count"] for reason, details in self.tally.summary()["dropped"].items()}
        return DataExport(
            format=format,
            source=self.path,
            path=str(path),
            rows=rows,
            rollouts=self.tally.read,
            exported=self.tally.read - sum(dropped.values()),
            errors=self.tally.dropped(UNSCORED),
            dropped=dropped,
            held_out=self._held_out,
        )


def _is_evaluation_of_a_run(path: Path) -> bool:
    """Tell whether the folder is one such as RUN/eval/rl, RUN/eval-NAME/rl or RUN/dev/step-4."""
    parent = path.resolve().parent
    return parent.name.partition("-")[0] in ("eval", "unseen", "dev") and (parent.parent / MANIFEST).exists()


def _index_rollout(folder: Path, rollout: Rollout, examine: Callable[[Rollout], T]) -> IndexedRollout[T]:
    if rollout.reward is None:
        raise UnusableRollout(UNSCORED)
    if not rollout.turns:
        raise UnusableRollout("has no reply of a model")
    if _carries_a_canary(rollout):
        raise UnusableRollout("carries a benchmark's canary")
    return IndexedRollout(
        folder,
        rollout.key,
        reward=rollout.reward,
        tampered=bool(rollout.tampering),
        submitted=rollout.stop == "submitted",
        tokens=sum(turn.tokens for turn in rollout.turns),
        facts=examine(rollout),
    )


def _carries_a_canary(rollout: Rollout) -> bool:
    """Tell whether a rollout holds a canary: a marker by which a benchmark asks not to be trained on."""
    texts: list[str] = []
    for turn in rollout.turns:
        for message in (*turn.messages, turn.reply):
            texts += (message.content, message.reasoning, *map(str, message.tool_calls))
    return canary_in("\n".join(texts).encode(errors="replace")) is not None


def _label(key: Key) -> str:
    if key.group is None:
        return f"{key.task}, attempt {key.attempt}"
    return f"{key.task}, group {key.group}, attempt {key.attempt}"
