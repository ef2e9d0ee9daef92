"""Start a campaign's jobs one at a time, and keep its clock."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from shellcamp.campaign import worker
from shellcamp.campaign.gate_tasks import Source
from shellcamp.core.children import Child
from shellcamp.core.errors import ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.recipe import Recipe
from shellcamp.store.campaigns import STATUS, CampaignMemory
from shellcamp.store.documents import read_document, write_document

_STATUS_SECONDS = 2


class JobFailed(ShellcampError):
    def __init__(self, fault: str, message: str) -> None:
        """`fault` is "input", "host", or one of `Findings.failure`."""
        super().__init__(message)
        self.fault = fault


class OutOfTime(ShellcampError):
    """The campaign's minutes are spent."""


class Jobs:
    def __init__(self, memory: CampaignMemory, minutes: float | None, progress: Progress) -> None:
        self._folder, self._minutes, self._progress = memory.folder, minutes, progress
        self._origin, self._noted = time.monotonic() - memory.seconds(), 0.0

    @property
    def seconds(self) -> float:
        """Over all starts."""
        return time.monotonic() - self._origin

    def check_time(self) -> None:
        if self._minutes and self.seconds > self._minutes * 60:
            raise OutOfTime(f"its {self._minutes:g} minutes are spent; raise budget.minutes to go on")

    def note(self, doing: str = "", done: int = 0, total: int = 0) -> None:
        status = {"seconds": round(self.seconds, 1), "doing": doing, "done": done, "total": total}
        write_document(self._folder / STATUS, status)
        self._noted = time.monotonic()

    def run(self, recipe: Recipe, out: Path, kept_out: Sequence[tuple[Source, Recipe]]) -> None:
        self._start(recipe, out, kept_out=[(source, _dump(chooser)) for source, chooser in kept_out])

    def evaluate(self, tasks: Source, recipe: Recipe, out: Path, *, whole: bool = False) -> None:
        self._start(recipe, out, tasks=tasks, whole=whole)

    def _start(self, recipe: Recipe, out: Path, **more: Any) -> None:
        self.check_time()
        news, title = self._folder / ".job.json", f"trial {int(out.parent.name)} {out.name}"
        write_document(news, {}, durable=False)
        env = {
            worker.VARIABLE: worker.Job(recipe=_dump(recipe), out=out, news=news, **more).model_dump_json()
        }
        log, shown = out.with_name(f"{out.name}.log"), ["starting", 0, 1, ""]
        with closing(Child([sys.executable, "-m", worker.__name__], log, env=env)) as child:
            while True:
                ended, told = child.status is not None, read_document(news)
                if told.get("progress", shown) != shown:
                    stage, done, total, note = shown = told["progress"]
                    self._progress(f"{title}: {stage}", done, total, note)
                if ended:
                    break
                if time.monotonic() > self._noted + _STATUS_SECONDS:
                    self.note(f"{title}: {shown[0]}", *told.get("progress", shown)[1:3])
                self.check_time()
                time.sleep(0.1)
        if child.status:
            crash = f"its process ended with status {child.status}; see {log}"
            raise JobFailed(told.get("fault", "host"), told.get("message", crash))


def _dump(recipe: Recipe) -> dict[str, Any]:
    dumped = recipe.model_dump(mode="json", exclude_unset=True)
    return dumped | {"sandbox": dumped.get("sandbox", {}) | {"options": recipe.sandbox.options}}
