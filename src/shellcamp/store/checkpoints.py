"""A training stage's folder: its checkpoints, and the metrics of its steps."""

import json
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
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metrics = folder / "metrics.jsonl"
        self.rollouts = RolloutStore(folder / "rollouts")

    def _checkpoints(self) -> list[Path]:
        return sorted(path.parent for path in self._folder.glob(f"step-*/{_STATE}"))

    def latest(self) -> Path | None:
        return max(self._checkpoints(), default=None)

    def resume(self) -> dict[str, Any]:
        """The latest checkpoint's state. Metrics of later steps go, since those steps are taken again."""
        latest = self.latest()
        state = read_document(latest / _STATE) if latest else {"step": 0}
        if self._metrics.exists():
            write_atomic(self._metrics, "".join(self._metrics.read_text().splitlines(True)[: state["step"]]))
        return state

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._metrics.open("a") as file:
            file.write(json.dumps({"format": FORMAT, **metrics}) + "\n")
            file.flush()
            os.fsync(file.fileno())

    async def save(self, write: Callable[[Path], Awaitable[None]], state: Mapping[str, Any]) -> None:
        """Publish a checkpoint whole, and only then drop those before it that were not `final`."""
        older = self._checkpoints()
        with atomic_folder(self._folder / f"step-{state['step']:06d}") as draft:
            await write(draft)
            write_document(draft / _STATE, state)
            for path in draft.rglob("*"):
                fd = os.open(path, os.O_RDONLY)
                os.fsync(fd)
                os.close(fd)
        for path in older:
            if not read_document(path / _STATE).get("final"):
                (path / _STATE).unlink()  # From here on it no longer counts as a checkpoint.
                shutil.rmtree(path)

    def keep_latest(self) -> Path | None:
        """Mark the latest checkpoint as a stage's result, so that training further leaves it alone."""
        if latest := self.latest():
            write_document(latest / _STATE, read_document(latest / _STATE) | {"final": True})
        return latest
