"""Tiers of difficulty. Each extends the one before it, so the tiers of a family are near copies."""

import logging
from collections.abc import Collection, Iterable, Sequence

from shellcamp.core.errors import InputError
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of

logger = logging.getLogger(__name__)


def tier_of(task: Task) -> int | None:
    return tier if type(tier := task.metadata.get("tier")) is int else None


def require_tiers(
    tasks: Iterable[Task], tiers: Collection[int], source: object, key: str = "tasks.tiers"
) -> None:
    if tiers and all(tier_of(task) is None for task in tasks):
        raise InputError(
            f"{key} = {list(tiers)}, but no task of {source} has a tier; "
            f"{'drop --tier, or ' * (key == 'tasks.tiers')}--set '{key}=[]'"
        )


def in_tiers(
    tasks: Sequence[Task], tiers: Collection[int], source: object, key: str = "tasks.tiers"
) -> list[Task]:
    """A task without a tier stays, so that one recipe can mix kinds."""
    kept = [task for task in tasks if not tiers or tier_of(task) in (None, *tiers)]
    known = sorted({tier for task in tasks if (tier := tier_of(task)) is not None})
    if tiers and known and not set(known) & set(tiers):
        raise InputError(f"{key} = {list(tiers)} selects no task of {source}, which has tiers {known}")
    return kept


def lineages(tasks: Iterable[Task]) -> dict[str, Task]:
    """Return one task of each family whose members are tiers of one tool task.

    A family that is given as `metadata.family` is a template's, and its tasks are distinct.
    """
    return {
        task.family: task
        for task in tasks
        if kind_of(task).families_are_tiers and "family" not in task.metadata
    }


def warn_of_relatives(used: Iterable[Task], use: str, held_out: Iterable[Task]) -> None:
    one, other = lineages(used), lineages(held_out)
    if shared := sorted(one.keys() & other.keys()):
        logger.warning(
            "%d families have both %s and held-out tiers, such as %s and %s, so the gate will flatter the "
            "model; use tasks.held_out_share or `shellcamp tasks split`",
            *(len(shared), use, one[shared[0]].name, other[shared[0]].name),
        )
