"""Choose training tasks by their audits. By default, those that are known to need repair are left out."""

import logging
from collections.abc import Collection

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.records import Task
from shellcamp.core.settings import Recipe
from shellcamp.factory.audit import evidence
from shellcamp.factory.batch import in_threads
from shellcamp.factory.repo2env.labels import read_label
from shellcamp.factory.sets.fitness import select

logger = logging.getLogger(__name__)


def fit_to_train(
    tasks: list[Task],
    recipe: Recipe,
    source: object,
    begun: Collection[str] = (),
    progress: Progress = no_progress,
) -> list[Task]:
    """Keep the statuses of `tasks.audit`, or by default all but the tasks that are known to need repair."""
    if recipe.tasks.audit:
        return select(tasks, recipe.tasks.audit, str(source), progress)
    return _without_faulty(tasks, source, begun, progress)


def _without_faulty(
    tasks: list[Task], source: object, begun: Collection[str], progress: Progress
) -> list[Task]:
    """Leave out the tasks that are known to need repair, unless `begun` has their digests."""
    suspects = [
        task for task in tasks if "repo2env" in task.metadata or evidence.evidence_folder(task).exists()
    ]
    verdicts = in_threads(suspects, _needs_repair, None, progress, "evidence") if suspects else []
    faulty = [task for task, needs_repair in zip(suspects, verdicts, strict=True) if needs_repair]
    if staying := [task.name for task in faulty if task.digest in begun]:
        logger.warning(
            "%d tasks of %s have the status needs_repair, such as %s, but this run has begun to train on "
            "them; pick another --out to train without them",
            *(len(staying), source, staying[0]),
        )
    if not (names := {task.name for task in faulty if task.digest not in begun}):
        return tasks
    if len(names) == len(tasks):
        raise InputError(
            f"every task of {source} has the status needs_repair; mend them with `shellcamp tasks audit "
            "--repair`, or list that status in tasks.audit to train on them all the same"
        )
    logger.warning(
        "training leaves out %d of the %d tasks of %s for their status needs_repair, such as %s; "
        "tasks.audit chooses otherwise",
        *(len(names), len(tasks), source, min(names)),
    )
    return [task for task in tasks if task.name not in names]


def _needs_repair(task: Task) -> bool:
    """Our own audit decides. Without one, a label's word is enough to keep a task out of training."""
    if found := evidence.load(task):
        return found.audit.status == "needs_repair"
    label = read_label(task, None)
    return bool(label and label.status == "needs_repair" and label.standing != "void")
