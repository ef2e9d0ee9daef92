"""The program that does one run or evaluation for a campaign. `jobs.py` starts it.

A process of its own frees all its memory when it ends, and can be stopped at any time. It reports its
progress, and in the end any fault, by rewriting one JSON file.

A score is called a proxy if it does not count as a result on the benchmark, as when an image was replaced or
the model has trained on the benchmark's tasks.
"""

import os
import time
import traceback
from contextlib import closing
from pathlib import Path
from typing import Any

from shellcamp.campaign.gate_tasks import GateTasks
from shellcamp.core.errors import Diverged, InputError, NoSignal, NotEnoughMemory, ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.core.task import Record, Task
from shellcamp.evals.command import chosen_tasks, evaluate
from shellcamp.evals.contamination import contamination
from shellcamp.evals.label import label_reasons
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import for_evaluation
from shellcamp.rollout.runner import Runner
from shellcamp.runs.run import run
from shellcamp.store.documents import write_document
from shellcamp.tasks.checkouts import checkout_of

VARIABLE = "SHELLCAMP_JOB"
"""The environment variable that holds the job as JSON.

A recipe may hold credentials, which a command-line argument would show in the list of processes.
"""
_PROGRESS_SECONDS = 0.5
_FAULTS = {
    NoSignal: "no_signal",
    Diverged: "diverged",
    NotEnoughMemory: "out_of_memory",
    MemoryError: "out_of_memory",
    InputError: "input",
}


class CampaignJob(Record):
    """What a worker is asked to do."""

    recipe: dict[str, Any]
    """The fields of a `Recipe`, as JSON."""
    out: Path
    tasks: GateTasks | None = None
    """The tasks to evaluate on. Without them, the recipe is run."""
    refuse_proxy: bool = False
    """Whether to refuse an evaluation whose score is known beforehand to be a proxy."""
    kept_out: tuple[tuple[GateTasks, dict[str, Any]], ...] = ()
    """The sets that a run must not train on, each with the recipe that selects its tasks."""
    state_file: Path
    """The file to which the worker writes its progress, or its fault."""


def main() -> None:
    """Do the job in `VARIABLE`. If it fails, write what is to blame into its state file, and exit with 1."""
    job = CampaignJob.model_validate_json(os.environ.pop(VARIABLE))
    last_written = 0.0

    def progress(stage: str, done: int, total: int, note: str = "") -> None:
        nonlocal last_written
        if done == total or time.monotonic() > last_written + _PROGRESS_SECONDS:
            last_written = time.monotonic()
            write_document(job.state_file, {"progress": [stage, done, total, note]}, durable=False)

    try:
        _work(job, progress)
    except Exception as error:
        if not isinstance(error, ShellcampError):
            traceback.print_exc()
        message = str(error) or type(error).__name__
        write_document(job.state_file, {"fault": _fault_of(error), "message": message})
        raise SystemExit(f"error: {error}") from error


def _work(job: CampaignJob, progress: Progress) -> None:
    recipe = Recipe.model_validate(job.recipe)
    if job.tasks:
        if job.refuse_proxy:
            _refuse_a_proxy(job.tasks, for_evaluation(recipe), progress)
        evaluate(job.tasks.path, recipe, job.out, held_out=job.tasks.share, progress=progress)
        return
    kept_out: list[Task] = []
    for tasks, selector in job.kept_out:
        kept_out += chosen_tasks(tasks.path, Recipe.model_validate(selector), tasks.share)
    run(recipe, job.out, kept_out=kept_out, progress=progress)


def _refuse_a_proxy(benchmark: GateTasks, recipe: Recipe, progress: Progress) -> None:
    """Raise InputError, with the reasons, if an evaluation here could not earn the label `benchmark`."""
    tasks = chosen_tasks(benchmark.path, recipe, False)
    overlap_reasons = contamination(tasks, recipe.model.name, recipe)
    # `admit` fetches the images, which may show further reasons. It is skipped if there is a reason already.
    if not overlap_reasons and not label_reasons(tasks, recipe, checkout_of(tasks)):
        with closing(Runner(recipe)) as runner:
            tasks = runner.admit(tasks, progress=progress)
    reasons = [*label_reasons(tasks, recipe, checkout_of(tasks)), *overlap_reasons]
    if reasons:
        refusals = [task.refusal for task in tasks if task.refusal]
        raise InputError("; ".join(reasons + refusals[:1]))


def _fault_of(error: Exception) -> str:
    """Say what is to blame for an error, as `JobFailed.fault` does."""
    # torch's error is recognised by the name of its class, since this module must not import torch.
    if type(error).__name__ == "OutOfMemoryError" or "CUDA out of memory" in str(error):
        return "out_of_memory"
    for error_type, fault in _FAULTS.items():
        if isinstance(error, error_type):
            return fault
    return "host"


if __name__ == "__main__":
    main()
