"""Choose among tasks by their names, their tiers and their number. Every command chooses through here.

A tier is a task's level of difficulty, and a family is a group of variants of one problem. The arguments
`source` and `key` only serve messages: they name the tasks' origin, and the setting that made the choice.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.section import Flag
from shellcamp.recipe.tasks import Selection
from shellcamp.tasks.discover import load_local, load_tasks, without_garbage_collection

T = TypeVar("T")

_SELECT = "--task or tasks.select"
_MOST_NAMES_FOR_A_HINT = 20


def load_chosen(source: str | Path, selection: Selection, progress: Progress = no_progress) -> list[Task]:
    """Read tasks that have files, and keep those that are selected."""
    return choose(load_local(source, progress), selection, source)


def choose(tasks: Sequence[Task], selection: Selection, source: object) -> list[Task]:
    """Apply `tasks.select`, `tasks.tiers` and `tasks.limit`, in that order."""
    require_matches(tasks, selection.select, source)
    tasks = matching(tasks, selection.select, source)
    require_tiers(tasks, selection.tiers, source)
    return limited(in_tiers(tasks, selection.tiers, source), selection.limit, selection.seed)


def require_matches(tasks: Iterable[Task], globs: Sequence[str], source: object, key: str = _SELECT) -> None:
    """Refuse a glob that matches no task, since it is most likely a slip."""
    names = [task.name for task in tasks]
    for glob in globs:
        if not any(_matches(name, glob) for name in names):
            are_few = len(names) <= _MOST_NAMES_FOR_A_HINT
            hint = suggest(glob, names) if are_few else "`shellcamp tasks list` shows the names"
            raise InputError(f"{key} {glob!r} matches no task of {source}; {hint}")


def matching(tasks: Sequence[Task], globs: Sequence[str], source: object) -> list[Task]:
    """Keep the tasks that a glob matches, or all if there is no glob."""
    kept = [task for task in tasks if not globs or any(_matches(task.name, glob) for glob in globs)]
    if tasks and not kept:
        raise InputError(f"{_SELECT} {list(globs)} leaves no task of {source}; add a glob for its tasks")
    return kept


def _matches(name: str, glob: str) -> bool:
    """Tell whether a glob matches a name. A name such as `org/task` is matched whole, or by its last part."""
    return any(part == glob or fnmatchcase(part, glob) for part in (name, name.rpartition("/")[2]))


def tier_of(task: Task) -> int | None:
    """Return the task's tier of difficulty, which is `metadata.tier` if that is a whole number."""
    tier = task.metadata.get("tier")
    return tier if type(tier) is int else None


def require_tiers(
    tasks: Iterable[Task], tiers: Collection[int], source: object, key: str = "tasks.tiers"
) -> None:
    """Refuse a choice of tiers if no task has a tier, since the choice would have no effect."""
    if tiers and all(tier_of(task) is None for task in tasks):
        fix = f"--set '{key}=[]'"
        if key == "tasks.tiers":
            fix = f"drop --tier, or {fix}"
        raise InputError(f"{key} = {list(tiers)}, but no task of {source} has a tier; {fix}")


def in_tiers(
    tasks: Sequence[Task], tiers: Collection[int], source: object, key: str = "tasks.tiers"
) -> list[Task]:
    """Keep the tasks of these tiers, or all if none is given.

    A task without a tier stays, so that one recipe can mix tasks that have tiers with tasks that have none.
    """
    if not tiers:
        return list(tasks)
    known = {tier for tier in map(tier_of, tasks) if tier is not None}
    if known and known.isdisjoint(tiers):
        raise InputError(
            f"{key} = {list(tiers)} selects no task of {source}, which has tiers {sorted(known)}"
        )
    return [task for task in tasks if tier_of(task) in (None, *tiers)]


def limited(tasks: list[Task], limit: int | None, seed: int) -> list[Task]:
    """Keep at most `limit` tasks, spread over the families. A higher limit only adds tasks."""
    if not limit:
        return tasks
    kept = {task.name for task in interleave(tasks, seed)[:limit]}
    return [task for task in tasks if task.name in kept]


def interleave(tasks: Sequence[Task], seed: int) -> list[Task]:
    """Shuffle the tasks so that each family is spread evenly, and any stretch holds a fair mix."""
    rng = random.Random(seed)
    families: dict[str, list[Task]] = defaultdict(list)
    for task in sorted(tasks, key=lambda task: task.name):
        families[task.family].append(task)
    # A family of n tasks cuts the range from 0 to 1 into n parts, and puts one task at random into each.
    placed = []
    for members in families.values():
        rng.shuffle(members)
        placed += [((index + rng.random()) / len(members), task) for index, task in enumerate(members)]
    return [task for _, task in sorted(placed, key=lambda pair: pair[0])]


def merge_by_weight(streams: Sequence[tuple[Iterable[T], float]]) -> Iterator[T]:
    """Merge streams, each given with its weight, so that any stretch holds each one's share of the items.

    Once a stream has run out, the others share its places.
    """

    def timed(items: Iterable[T], weight: float) -> Iterator[tuple[float, T]]:
        return (((index + 0.5) / weight, item) for index, item in enumerate(items))

    merged = heapq.merge(*(timed(items, weight) for items, weight in streams), key=lambda pair: pair[0])
    return (item for _, item in merged)


def refuse_training_choices(overrides: Mapping[str, Any], *, held_out: bool = False) -> None:
    """Refuse an override that chooses tasks only for `run`, since a command that takes TASKS ignores it.

    `overrides` has the values of `--set` by their dotted keys. `held_out` says that `eval --held-out` was
    given, which does use `tasks.held_out_share`.
    """
    for key, value in overrides.items():
        if not value:
            continue
        if find_setting(key).has(Flag.CHOOSES_FOR_RUN):
            raise InputError(
                f"--set {key}: chooses tasks only for `run`; drop it, and use TASKS, --task or --limit"
            )
        if key == "tasks.held_out_share" and not held_out:
            raise InputError(f"--set {key}: chooses tasks only for `run` and `eval --held-out`; drop it")


class ListedTask(Record):
    """What `tasks list` says about one task."""

    task: str
    family: str
    digest: str
    path: Path
    image: str
    metadata: dict[str, Any]
    refusal: str | None
    """Why the task cannot run."""


class TaskListing(Record):
    """The result of `tasks list`."""

    tasks: list[ListedTask]


@without_garbage_collection()
def list_chosen(source: str, selection: Selection) -> TaskListing:
    """List the tasks of `source` that are selected."""
    tasks = choose(load_tasks(source), selection, source)
    listed = [
        ListedTask(
            task=task.name,
            family=task.family,
            digest=task.digest,
            path=task.path,
            image=task.image,
            metadata=task.metadata,
            refusal=task.refusal,
        )
        for task in tasks
    ]
    return TaskListing(tasks=listed)
