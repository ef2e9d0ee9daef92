"""Decide which tasks a run may train on, by their audits, their labels and benchmarks' canaries."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Task
from shellcamp.factory.audit import evidence
from shellcamp.factory.batch import in_threads
from shellcamp.factory.repo2env.labels import read_label
from shellcamp.recipe import TaskSettings
from shellcamp.tasks.canaries import canary_guids, canary_of

logger = logging.getLogger(__name__)


def fit_to_train(
    tasks: list[Task],
    settings: TaskSettings,
    source: object,
    begun: Collection[str] = (),
    progress: Progress = no_progress,
) -> list[Task]:
    """Keep the statuses of `tasks.audit`, or by default all but the tasks that are known to need repair.

    `begun` has the digests of the tasks that a resumed run already trains on, which the default keeps.
    """
    if settings.audit:
        return select_by_status(tasks, settings.audit, str(source), progress)
    return _without_faulty(tasks, source, begun, progress)


def select_by_status(
    tasks: list[Task], statuses: Collection[str], source: str, progress: Progress = no_progress
) -> list[Task]:
    """Keep the tasks whose audit has one of the statuses, or all tasks if no status is given.

    A task whose evidence is void is never selected.
    """
    if not statuses:
        return tasks
    found = in_threads(tasks, _status, None, progress, "evidence")
    kept = [task for task, (status, _) in zip(tasks, found, strict=True) if status in statuses]
    left_out = Counter(status for status, _ in found if status not in statuses)
    summary = ", ".join(f"{count} {status}" for status, count in left_out.most_common())
    if void_reasons := [reason for _, reason in found if reason]:
        summary += f" (as {void_reasons[0]})"
    if not kept:
        raise InputError(
            f"tasks.audit = {list(statuses)} selects none of the tasks of {source}: {summary}; "
            "run `shellcamp tasks audit` on them, or list more statuses"
        )
    if left_out:
        logger.warning("tasks.audit keeps %d tasks of %s, and leaves out %s", len(kept), source, summary)
    return kept


def _status(task: Task) -> tuple[str, str]:
    """Return the status of a task's audit, which may be `unaudited` or `void`, and the reason for `void`."""
    if not evidence.evidence_folder(task).exists():
        return "unaudited", ""
    try:
        return evidence.check(task).audit.status, ""
    except InputError as error:
        return "void", str(error)


def _without_faulty(
    tasks: list[Task], source: object, begun: Collection[str], progress: Progress
) -> list[Task]:
    """Leave out the tasks that are known to need repair, unless `begun` has their digests."""
    judged = [
        task for task in tasks if "repo2env" in task.metadata or evidence.evidence_folder(task).exists()
    ]
    verdicts = in_threads(judged, _needs_repair, None, progress, "evidence") if judged else []
    faulty = [task for task, needs_repair in zip(judged, verdicts, strict=True) if needs_repair]
    staying = [task.name for task in faulty if task.digest in begun]
    leaving = {task.name for task in faulty if task.digest not in begun}
    if staying:
        logger.warning(
            "%d tasks of %s have the status needs_repair, such as %s, but this run has begun to train on "
            "them; pick another --out to train without them",
            len(staying),
            source,
            staying[0],
        )
    if not leaving:
        return tasks
    if len(leaving) == len(tasks):
        raise InputError(
            f"every task of {source} has the status needs_repair; mend them with `shellcamp tasks audit "
            "--repair`, or list that status in tasks.audit to train on them all the same"
        )
    logger.warning(
        "training leaves out %d of the %d tasks of %s for their status needs_repair, such as %s; "
        "tasks.audit chooses otherwise",
        len(leaving),
        len(tasks),
        source,
        min(leaving),
    )
    return [task for task in tasks if task.name not in leaving]


def _needs_repair(task: Task) -> bool:
    """Tell whether our own audit says that a task needs repair. Without an audit, a label is believed."""
    if stored := evidence.load(task):
        return stored.audit.status == "needs_repair"
    label = read_label(task, None)
    return label is not None and label.status == "needs_repair" and label.standing != "void"


def refuse_canaries(
    trained: Sequence[Task], held_out: Sequence[Task] = (), progress: Progress = no_progress
) -> None:
    """Raise InputError if a training task carries a benchmark's canary, such as one of the held-out tasks."""
    guids = canary_guids(held_out)
    usable = [task for task in trained if not task.refusal]
    canaries = in_threads(usable, lambda task: canary_of(task, guids), None, progress, "canaries")
    if files := [canary.file for canary in canaries if canary]:
        more = f" (as do {len(files) - 1} more training tasks)" if len(files) > 1 else ""
        raise InputError(
            f"{files[0]}: carries a benchmark's canary{more}, so it must not be trained on; remove the task, "
            "or copy the clean ones with `shellcamp tasks overlap TASKS BENCHMARK --out DIR`"
        )
