"""One run or evaluation in a process of its own, which frees its memory and can be stopped at any time."""

import os
import time
import traceback
from contextlib import closing
from pathlib import Path
from typing import Any

from shellcamp.campaign.gate_tasks import Source
from shellcamp.core.errors import Diverged, InputError, NoSignal, ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.core.task import Record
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
"""The job goes by the environment, since a recipe may hold credentials."""
_FAULTS = {NoSignal: "no_signal", Diverged: "diverged", InputError: "input", MemoryError: "out_of_memory"}


class Job(Record):
    recipe: dict[str, Any]
    out: Path
    tasks: Source | None = None
    """To evaluate on. Without them the recipe is run."""
    whole: bool = False
    """Refuse an evaluation that is known beforehand to be a proxy."""
    kept_out: tuple[tuple[Source, dict[str, Any]], ...] = ()
    """Each with the recipe that chooses its tasks."""
    news: Path
    """Where its progress goes, and its fault."""


def _work(job: Job, progress: Progress) -> None:
    recipe = Recipe.model_validate(job.recipe)
    if not job.tasks:
        kept_out = [
            task
            for source, chooser in job.kept_out
            for task in chosen_tasks(source.path, Recipe.model_validate(chooser), source.share)
        ]
        run(recipe, job.out, kept_out=kept_out, progress=progress)
        return
    if job.whole:
        _refuse_a_proxy(job.tasks, for_evaluation(recipe), progress)
    evaluate(job.tasks.path, recipe, job.out, held_out=job.tasks.share, progress=progress)


def _refuse_a_proxy(source: Source, recipe: Recipe, progress: Progress) -> None:
    tasks = chosen_tasks(source.path, recipe, False)
    trained = contamination(tasks, recipe.model.name, recipe)
    # If it is a proxy already, the images need not be fetched.
    if not trained and not label_reasons(tasks, recipe, checkout_of(tasks)):
        with closing(Runner(recipe)) as runner:
            tasks = runner.admit(tasks, progress=progress)
    if reasons := (*label_reasons(tasks, recipe, checkout_of(tasks)), *trained):
        raise InputError("; ".join([*reasons, *[task.refusal for task in tasks if task.refusal][:1]]))


def main() -> None:
    job, last = Job.model_validate_json(os.environ.pop(VARIABLE)), 0.0

    def progress(stage: str, done: int, total: int, note: str = "") -> None:
        nonlocal last
        if done == total or time.monotonic() > last + 0.5:
            last = time.monotonic()
            write_document(job.news, {"progress": [stage, done, total, note]}, durable=False)

    try:
        _work(job, progress)
    except Exception as error:
        fault = next((name for kind, name in _FAULTS.items() if isinstance(error, kind)), "host")
        if type(error).__name__ == "OutOfMemoryError" or "CUDA out of memory" in str(error):
            fault = "out_of_memory"
        if not isinstance(error, ShellcampError):
            traceback.print_exc()
        write_document(job.news, {"fault": fault, "message": str(error) or type(error).__name__})
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
