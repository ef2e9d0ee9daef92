"""A training stage's folder: its checkpoints, the metrics of its optimizer steps, and its rollouts.

A checkpoint is a folder `step-N`, with the trainer's files and a `state.json`. Only the latest checkpoint,
the best one and those whose state has `final` set are kept.
"""

import asyncio
import json
import math
import os
import shutil
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from shellcamp.core.files import atomic_folder, write_atomic
from shellcamp.store.documents import FORMAT, read_document, write_document
from shellcamp.store.rollouts import RolloutStore

_STATE = "state.json"


class StageStore:
    """The folder of one stage of a run, such as `sft` or `rl`."""

    def __init__(
        self, folder: Path, track: Callable[[Mapping[str, Any]], None] = lambda metrics: None
    ) -> None:
        """`track` gets a copy of all metrics that are logged."""
        self.folder = folder
        self.rollouts = RolloutStore(folder / "rollouts")
        self._track = track
        self._metrics = folder / "metrics.jsonl"

    def _checkpoints(self) -> list[Path]:
        return sorted(path.parent for path in self.folder.glob(f"step-*/{_STATE}"))

    def path(self, step: int) -> Path:
        """Return the folder for a step's checkpoint, whether or not it exists."""
        return self.folder / f"step-{step:06d}"

    def latest(self) -> Path | None:
        """Return the checkpoint of the highest step, or None before the first is saved."""
        return max(self._checkpoints(), default=None)

    def resume(self) -> dict[str, Any]:
        """Return the latest checkpoint's state, and drop the metrics of later steps, which will run again."""
        latest = self.latest()
        state = read_document(latest / _STATE) if latest else {"step": 0}
        if self._metrics.exists():
            lines = self._metrics.read_text().splitlines(keepends=True)
            write_atomic(self._metrics, "".join(lines[: state["step"]]))
        self._prune()
        return state

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Append one step's metrics to the stage's file, and pass them to the trackers."""
        self.folder.mkdir(parents=True, exist_ok=True)
        plain = dict(metrics)
        for name, value in metrics.items():
            if isinstance(value, float) and not math.isfinite(value):  # JSON has no NaN or infinity.
                plain[name] = None
        with self._metrics.open("a") as file:
            file.write(json.dumps({"format": FORMAT, **plain}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._track(plain)

    async def save(self, write: Callable[[Path], Awaitable[None]], state: Mapping[str, Any]) -> None:
        """Save the checkpoint of `state["step"]`, whose folder `write` fills with the trainer's files.

        The checkpoint appears whole or not at all. Older ones are dropped only once it is on the disk.
        """
        with atomic_folder(self.path(state["step"])) as draft:
            await write(draft)
            write_document(draft / _STATE, state)
            await asyncio.to_thread(_sync, [*draft.rglob("*"), draft])
        _sync([self.folder])
        await asyncio.to_thread(self._prune)

    def _prune(self) -> None:
        """Delete all checkpoints but the latest, the best and those marked `final`."""
        kept = (self.latest(), self.result())
        for path in self._checkpoints():
            if path not in kept and not read_document(path / _STATE).get("final"):
                # Renaming is atomic, so a crash cannot leave half a checkpoint under its old name.
                path.rename(path.with_name(f".{path.name}.old"))
        for path in self.folder.glob(".step-*"):
            shutil.rmtree(path)

    def score(self, checkpoint: Path) -> float | None:
        """Return a checkpoint's score on the development tasks, if it has one."""
        return read_document(checkpoint / _STATE).get("score")

    async def set_score(self, checkpoint: Path, score: float | None) -> None:
        """Store a checkpoint's score on the development tasks, and drop the checkpoint that it displaces."""
        _update_state(checkpoint, score=score)
        self._track({"step": step_of(checkpoint), "dev_score": score})
        await asyncio.to_thread(self._prune)

    def result(self) -> Path | None:
        """Return the checkpoint with the best score, the later on a tie. Without scores it is the latest."""
        scored = [(score, path) for path in self._checkpoints() if (score := self.score(path)) is not None]
        return max(scored)[1] if scored else self.latest()

    def keep_result(self) -> Path | None:
        """Mark the stage's result as `final`, so that further training does not delete it, and return it."""
        if result := self.result():
            _update_state(result, final=True)
        return result


def step_of(checkpoint: Path) -> int:
    """Return the step at which a checkpoint was saved."""
    return int(read_document(checkpoint / _STATE)["step"])


def _update_state(checkpoint: Path, **values: Any) -> None:
    write_document(checkpoint / _STATE, read_document(checkpoint / _STATE) | values)


def _sync(paths: list[Path]) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
