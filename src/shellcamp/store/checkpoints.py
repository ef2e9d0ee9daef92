"""A training stage's folder: its checkpoints, and the metrics of its steps."""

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
    def __init__(
        self, folder: Path, track: Callable[[Mapping[str, Any]], None] = lambda metrics: None
    ) -> None:
        self._folder, self._track = folder, track
        self._metrics = folder / "metrics.jsonl"
        self.rollouts = RolloutStore(folder / "rollouts")

    def _checkpoints(self) -> list[Path]:
        return sorted(path.parent for path in self._folder.glob(f"step-*/{_STATE}"))

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}"

    def latest(self) -> Path | None:
        return max(self._checkpoints(), default=None)

    def resume(self) -> dict[str, Any]:
        """The latest checkpoint's state. Metrics of later steps go, since those steps are taken again."""
        latest = self.latest()
        state = read_document(latest / _STATE) if latest else {"step": 0}
        if self._metrics.exists():
            write_atomic(self._metrics, "".join(self._metrics.read_text().splitlines(True)[: state["step"]]))
        self._prune()
        return state

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # JSON has no NaN.
        plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        with self._metrics.open("a") as file:
            file.write(json.dumps({"format": FORMAT, **plain}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._track(plain)

    async def save(self, write: Callable[[Path], Awaitable[None]], state: Mapping[str, Any]) -> None:
        """Publish a checkpoint whole, and only then drop the others, except the best and any `final` one."""
        with atomic_folder(self.path(state["step"])) as draft:
            await write(draft)
            write_document(draft / _STATE, state)
            await asyncio.to_thread(_sync, [*draft.rglob("*"), draft])
        _sync([self._folder])
        await asyncio.to_thread(self._prune)

    def _prune(self) -> None:
        kept = (self.latest(), self.result())
        for path in self._checkpoints():
            if path not in kept and not read_document(path / _STATE).get("final"):
                path.rename(path.with_name(f".{path.name}.old"))  # At once, it is no checkpoint any more.
        for path in self._folder.glob(".step-*"):
            shutil.rmtree(path)

    def score(self, checkpoint: Path) -> float | None:
        """On the development split."""
        return read_document(checkpoint / _STATE).get("score")

    async def set_score(self, checkpoint: Path, score: float | None) -> None:
        _amend(checkpoint, score=score)
        self._track({"step": step_of(checkpoint), "dev_score": score})
        await asyncio.to_thread(self._prune)

    def result(self) -> Path | None:
        """The checkpoint with the best score, the later one on a tie. Without scores, the latest."""
        scored = [(score, path) for path in self._checkpoints() if (score := self.score(path)) is not None]
        return max(scored)[1] if scored else self.latest()

    def keep_result(self) -> Path | None:
        """Mark the stage's result, so that training further leaves it alone."""
        if result := self.result():
            _amend(result, final=True)
        return result


def step_of(checkpoint: Path) -> int:
    return int(read_document(checkpoint / _STATE)["step"])


def _amend(checkpoint: Path, **values: Any) -> None:
    write_document(checkpoint / _STATE, read_document(checkpoint / _STATE) | values)


def _sync(paths: list[Path]) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
