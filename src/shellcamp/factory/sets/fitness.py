"""Which tasks may be trained on."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.records import Task
from shellcamp.factory.audit import evidence
from shellcamp.factory.batch import in_threads
from shellcamp.factory.sets.canaries import canary_guids, canary_of

logger = logging.getLogger(__name__)


def select(
    tasks: list[Task], statuses: Collection[str], source: str, progress: Progress = no_progress
) -> list[Task]:
    """Those with one of the audit statuses, or all if none is given. Void evidence is never selected."""
    if not statuses:
        return tasks
    found = in_threads(tasks, _status, None, progress, "evidence")
    kept = [task for task, (status, _) in zip(tasks, found, strict=True) if status in statuses]
    others = Counter(status for status, _ in found if status not in statuses)
    summary = ", ".join(f"{count} {status}" for status, count in others.most_common())
    summary += next((f" (as {why})" for _, why in found if why), "")
    if not kept:
        raise InputError(
            f"tasks.audit = {list(statuses)} selects none of the tasks of {source}: {summary}; "
            "run `shellcamp tasks audit` on them, or list more statuses"
        )
    if others:
        logger.warning("tasks.audit keeps %d tasks of %s, and leaves out %s", len(kept), source, summary)
    return kept


def _status(task: Task) -> tuple[str, str]:
    """And why, if its evidence is void."""
    if not evidence.evidence_folder(task).exists():
        return "unaudited", ""
    try:
        return evidence.check(task).audit.status, ""
    except InputError as error:
        return "void", str(error)


def refuse_canaries(
    trained: Sequence[Task], held_out: Sequence[Task] = (), progress: Progress = no_progress
) -> None:
    known, usable = canary_guids(held_out), [task for task in trained if not task.refusal]
    found = in_threads(usable, lambda task: canary_of(task, known), None, progress, "canaries")
    if files := [canary.file for canary in found if canary]:
        more = f" (as do {len(files) - 1} more training tasks)" if len(files) > 1 else ""
        raise InputError(
            f"{files[0]}: carries a benchmark's canary{more}, so it must not be trained on; remove the task, "
            "or copy the clean ones with `shellcamp tasks overlap TASKS BENCHMARK --out DIR`"
        )
