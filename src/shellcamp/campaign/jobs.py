"""Start a campaign's jobs, each in a `worker.py` process, and count the time that the campaign has spent.

A job is one training run or one evaluation.
"""

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from shellcamp.campaign import worker
from shellcamp.campaign.gate_tasks import GateTasks
from shellcamp.core.children import Child
from shellcamp.core.errors import ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.recipe import Recipe
from shellcamp.store.campaigns import STATUS, CampaignMemory
from shellcamp.store.documents import read_document, write_document
from shellcamp.store.folder import is_locked

_STATUS_SECONDS = 2
_POLL_SECONDS = 0.1
_EARLIER_JOB_SECONDS = 120
"""The longest wait for the job of a killed campaign to end."""


class JobFailed(ShellcampError):
    """A run or an evaluation gave no usable result."""

    def __init__(self, fault: str, message: str) -> None:
        """Make an error that says in `fault` what is to blame.

        "input" and "host" stop the campaign. "no_signal", "diverged" and "out_of_memory" are blamed on the
        trial's own settings, and fail only that trial.
        """
        super().__init__(message)
        self.fault = fault


class OutOfTime(ShellcampError):
    """The campaign's minutes are spent."""


class JobRunner:
    """Runs one job at a time and waits for it. A job is stopped when the campaign's minutes are spent."""

    def __init__(self, memory: CampaignMemory, minutes: float | None, progress: Progress) -> None:
        self._folder = memory.folder
        self._minutes = minutes
        self._progress = progress
        self._clock_start = time.monotonic() - memory.seconds()
        self._status_written = 0.0

    @property
    def seconds(self) -> float:
        """The time that the campaign has spent, over all its starts."""
        return time.monotonic() - self._clock_start

    def check_time(self) -> None:
        """Raise OutOfTime if the campaign's minutes are spent."""
        if self._minutes and self.seconds > self._minutes * 60:
            raise OutOfTime(f"its {self._minutes:g} minutes are spent; raise budget.minutes to go on")

    def write_status(self, doing: str = "", done: int = 0, total: int = 0) -> None:
        """Store the seconds spent, for the next start, and the progress of the present job, for the viewer.

        `doing` names the work, and `done` and `total` count its items.
        """
        status = {"seconds": round(self.seconds, 1), "doing": doing, "done": done, "total": total}
        write_document(self._folder / STATUS, status)
        self._status_written = time.monotonic()

    def train(self, recipe: Recipe, out: Path, kept_out: Sequence[tuple[GateTasks, Recipe]]) -> None:
        """Run a recipe into the folder `out`.

        `kept_out` lists the sets of tasks that the run must not train on. Each is paired with the recipe
        whose settings select the tasks from that set.
        """
        self._run(recipe, out, kept_out=[(tasks, _dump(selector)) for tasks, selector in kept_out])

    def evaluate(self, tasks: GateTasks, recipe: Recipe, out: Path, *, refuse_proxy: bool = False) -> None:
        """Evaluate a recipe's model on `tasks`, into the folder `out`.

        With `refuse_proxy`, the job fails before any rollout if its score would be labelled `proxy`, which
        means that it would not count as a result on the benchmark.
        """
        self._run(recipe, out, tasks=tasks, refuse_proxy=refuse_proxy)

    def _run(self, recipe: Recipe, out: Path, **job_fields: Any) -> None:
        """Start a worker, pass on its progress until it ends, and raise JobFailed if it failed."""
        self.check_time()
        state_file = self._folder / ".job.json"
        title = f"trial {int(out.parent.name)} {out.name}"
        log = out.with_name(f"{out.name}.log")
        self._wait_for_earlier_job(out, title)
        write_document(state_file, {}, durable=False)
        job = worker.CampaignJob(recipe=_dump(recipe), out=out, state_file=state_file, **job_fields)
        env = {worker.VARIABLE: job.model_dump_json()}
        shown: list[Any] = ["starting", 0, 1, ""]
        with closing(Child([sys.executable, "-m", worker.__name__], log, env=env)) as child:
            while True:
                # The exit status is read before the file, so that the worker's final write is not missed.
                has_ended = child.status is not None
                state = read_document(state_file)
                latest = state.get("progress", shown)
                stage, done, total, note = latest
                if latest != shown:
                    shown = latest
                    self._progress(f"{title}: {stage}", done, total, note)
                if has_ended:
                    break
                if time.monotonic() > self._status_written + _STATUS_SECONDS:
                    self.write_status(f"{title}: {stage}", done, total)
                self.check_time()
                time.sleep(_POLL_SECONDS)
        if child.status:
            crash = f"its process ended with status {child.status}; see {log}"
            raise JobFailed(state.get("fault", "host"), state.get("message", crash))

    def _wait_for_earlier_job(self, out: Path, title: str) -> None:
        """Wait until no other process writes to `out`, and blame the host if one goes on doing so.

        A worker outlives a killed campaign: it is told to end only then, and it keeps its folder's lock until
        the kernel has freed its memory. A new worker would report that lock as bad input.
        """
        if not is_locked(out):
            return
        self._progress(f"{title}: waiting for an earlier job to end", 0, 1, "")
        deadline = time.monotonic() + _EARLIER_JOB_SECONDS
        while is_locked(out):
            if time.monotonic() > deadline:
                waited = f"after {_EARLIER_JOB_SECONDS} s"
                raise JobFailed("host", f"{out}: another shellcamp is still writing here {waited}; end it")
            self.check_time()
            time.sleep(_POLL_SECONDS)


def _dump(recipe: Recipe) -> dict[str, Any]:
    """Return a recipe as JSON for a worker. It includes `sandbox.options`, which a plain dump omits."""
    dumped = recipe.model_dump(mode="json", exclude_unset=True)
    return dumped | {"sandbox": dumped.get("sandbox", {}) | {"options": recipe.sandbox.options}}
