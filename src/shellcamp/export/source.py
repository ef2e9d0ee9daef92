"""The rollouts that training data is made from, and the account of those that were left out."""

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
from shellcamp.evals.results import STAGES, evaluated_stages
from shellcamp.formats.conversations import UNSCORED
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, read_manifest
from shellcamp.tasks.canaries import canary_in

logger = logging.getLogger(__name__)
TRAINING = STAGES[1:]
T = TypeVar("T")


class DataExport(Record):
    format: str
    source: Path
    path: str
    rows: int
    """Conversations, pairs or groups."""
    rollouts: int
    exported: int
    errors: int
    dropped: dict[str, int]
    held_out: bool


class Unfit(Exception):
    """Why a rollout is left out."""


@dataclass(frozen=True)
class Entry(Generic[T]):
    """What is kept of a rollout while the others are read, since all of them may not fit in memory."""

    folder: Path
    key: Key
    reward: float
    tampered: bool
    submitted: bool
    tokens: int
    facts: T

    @property
    def rank(self) -> tuple[float, bool, bool, int]:
        """The best comes first."""
        return -self.reward, self.tampered, not self.submitted, self.tokens

    @property
    def place(self) -> str:
        return _place(self.key)


def run_of(stage: Path) -> Path | None:
    """The run, if this is the folder of one of its training stages."""
    whole = stage.resolve()
    inside = whole.name in TRAINING and not (stage / MANIFEST).exists() and (whole.parent / MANIFEST).exists()
    return whole.parent if inside else None


class Source:
    """An evaluation, a training stage, or all training stages of a run. With `sampled`, no solutions."""

    def __init__(self, path: Path, *, sampled: bool = False) -> None:
        self.path, self.tally = path, Tally()
        run = run_of(path)
        self.manifest = read_manifest(run or path)
        self._whole_run = not run and self.manifest.kind == "run"
        stages = [stage for stage in TRAINING if not (sampled and stage == "sft")]
        self.folders = [path / stage for stage in stages] if self._whole_run else [path]
        whole = path.resolve()
        kind = whole.parent.name.partition("-")[0]  # A named set's folder is eval-NAME.
        in_run = kind in ("eval", "unseen", "dev") and (whole.parent.parent / MANIFEST).exists()
        self._held_out = in_run or bool(self.manifest.benchmark)

    def index(self, examine: Callable[[Rollout], T]) -> dict[str, list[Entry[T]]]:
        """The scored rollouts by task. `examine` says what to keep of each, or raises Unfit."""
        tasks: dict[str, list[Entry[T]]] = defaultdict(list)
        for folder in self.folders:
            for rollout in RolloutStore(folder / "rollouts"):
                self.tally.read += 1
                try:
                    tasks[rollout.key.task] += [_entry(folder, rollout, examine)]
                except Unfit as reason:
                    self.tally.drop(str(reason), _place(rollout.key))
        if not self.tally.read:
            raise InputError(self._no_rollouts())
        return {
            task: sorted(each, key=lambda entry: (entry.folder, entry.key.group or 0, entry.key.attempt))
            for task, each in sorted(tasks.items())
            if each
        }

    def _no_rollouts(self) -> str:
        if not self._whole_run:
            return f"{self.path}: holds no rollouts yet; start the same command again to go on"
        stages = ", ".join(folder.name for folder in self.folders)
        held_out = [self.path / "eval" / stage for stage in evaluated_stages(self.path / "eval")]
        instead = f", or name {held_out[-1]} for its held-out ones" if held_out else ""
        return (
            f"{self.path}: holds no training rollouts ({stages}); export an `eval` of training tasks{instead}"
        )

    def load(self, entry: Entry[Any]) -> Rollout:
        if not (rollout := RolloutStore(entry.folder / "rollouts").get(entry.key)):
            raise InputError(f"{entry.folder}: {entry.place} went away during the export; export again")
        return rollout

    def drop(self, reason: str, entries: Collection[Entry[Any]]) -> None:
        for entry in entries:
            self.tally.drop(reason, entry.place)

    def nothing(self) -> InputError:
        return InputError(f"{self.path}: nothing to export: {'. '.join(self.tally.lines())}")

    def result(self, format: str, path: str | Path, rows: int) -> DataExport:
        self.tally.warn("export")
        if self._held_out:
            logger.warning(
                "%s holds attempts at held-out tasks: a model that is trained on this export can no longer "
                "be scored on them",
                self.path,
            )
        dropped = {reason: each["count"] for reason, each in self.tally.summary()["dropped"].items()}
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


def _entry(folder: Path, rollout: Rollout, examine: Callable[[Rollout], T]) -> Entry[T]:
    if rollout.reward is None:
        raise Unfit(UNSCORED)
    if not rollout.turns:
        raise Unfit("has no reply of a model")
    messages = [message for turn in rollout.turns for message in (*turn.messages, turn.reply)]
    texts = [text for m in messages for text in (m.content, m.reasoning, *map(str, m.tool_calls))]
    if canary_in("\n".join(texts).encode(errors="replace")) is not None:
        raise Unfit("carries a benchmark's canary")
    return Entry(
        folder,
        rollout.key,
        reward=rollout.reward,
        tampered=bool(rollout.tampering),
        submitted=rollout.stop == "submitted",
        tokens=sum(turn.tokens for turn in rollout.turns),
        facts=examine(rollout),
    )


def _place(key: Key) -> str:
    return f"{key.task}{'' if key.group is None else f', group {key.group}'}, attempt {key.attempt}"
