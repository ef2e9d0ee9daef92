"""Which tasks may be trained on."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.records import Task
from shellcamp.factory.audit import evidence
from shellcamp.factory.batch import in_threads
from shellcamp.factory.sets.canaries import canary_guids, canary_of
from shellcamp.factory.sets.contents import start_of, wording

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


def refuse_held_out(used: Sequence[Task], use: str, held_out: Sequence[Task]) -> None:
    """The same instruction on the same files is the same instance, whatever it is named."""
    by_wording, starts = defaultdict(list), {}
    for task in held_out:
        by_wording[wording(task)].append(task)
    for task in used:
        if task.refusal or (text := wording(task)) not in by_wording:
            continue
        if text not in starts:  # Files are read only where the words agree.
            starts[text] = {start_of(each): each for each in by_wording[text] if not each.refusal}
        if twin := starts[text].get(start_of(task)):
            if task.remote:
                raise InputError(
                    f"held-out task {twin.name} is also a {use} task; give tasks.openenv.train, dev and "
                    "held_out seeds or splits that do not overlap"
                )
            raise InputError(f"held-out task {_place(twin)} is also {use} task {_place(task)}; remove one")


def _place(task: Task) -> str:
    return f"{task.name} of {task.path}" if task.kind == "question" else str(task.path)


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
