"""Find the tasks of a set that are really one task.

There are three passes, each over what the ones before have left:

1. A `copy` has another task's instruction and starting files.
2. A `reworded` task has another's starting files and tests, and most of its wording.
3. An `alike` task has most of the wording of a task of another family, including word pairs that few tasks
   have. Distinct tasks may share a template, so the wording of a template never decides.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Literal

from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.factory.audit import evidence
from shellcamp.tasks.comparison import (
    LEAST_OWN_PAIRS,
    TEMPLATE_THRESHOLD,
    NGrams,
    instructions,
    rare_in_common,
    similarity,
    start_digest,
    tests_digest,
    word_pairs,
    wording,
)
from shellcamp.tasks.split import families

_MIN_RARE_SHARE = 0.5

_MAX_COMPARED = 32
"""With how many others a task is compared for rewording. A whole set may share its files and tests."""

_BEST_FIRST = ("sound", "unproven", None, "blocked", "needs_repair")
"""The statuses of audits, from best to worst. None stands for a task without an audit."""


class Removal(Record):
    """A task that is left out of a set, and why."""

    task: str
    kind: Literal["broken", "copy", "reworded", "alike"]
    reason: str
    of: str | None = None
    """The task that it duplicates."""


def find_duplicates(
    tasks: Sequence[Task], min_similarity: float, progress: Progress = no_progress
) -> list[Removal]:
    """List the tasks to remove. Of duplicates, the one with the best audit stays, then the first by name."""
    pairs = {}
    for done, task in enumerate(tasks, 1):
        pairs[task.name] = word_pairs(instructions(task))
        progress("compare", done, len(tasks))
    removals = {removal.task: removal for removal in _copies(tasks)}
    for find in (_reworded, _alike):
        remaining = [task for task in tasks if task.name not in removals]
        removals |= {removal.task: removal for removal in find(remaining, pairs, min_similarity)}
    return [removals[name] for name in sorted(removals)]


def _copies(tasks: Sequence[Task]) -> Iterator[Removal]:
    """Yield the tasks that have the instruction and the starting files of a better one."""
    for group in _groups_sharing(tasks, wording, start_digest):
        best, *rest = _best_first(group)
        reason = f"has the instruction and the starting files of {best}"
        for name in rest:
            yield Removal(task=name, kind="copy", reason=reason, of=best)


def _reworded(tasks: Sequence[Task], pairs: dict[str, NGrams], min_similarity: float) -> Iterator[Removal]:
    """Yield the tasks that have the tests and the starting files of a better one, and similar wording."""
    for group in _groups_sharing(tasks, tests_digest, start_digest):
        kept: list[str] = []
        for name in _best_first(group):
            score, closest = _most_similar(name, kept[-_MAX_COMPARED:], pairs)
            if score >= min_similarity:
                reason = f"has the starting files, the tests and {score:.0%} of the wording of {closest}"
                yield Removal(task=name, kind="reworded", reason=reason, of=closest)
            else:
                kept.append(name)


def _alike(tasks: Sequence[Task], pairs: dict[str, NGrams], min_similarity: float) -> Iterator[Removal]:
    """Yield the tasks that are worded like a better one of another family, beyond any template."""
    family_of = families(tasks, "family")
    names = [task.name for task in tasks]
    neighbours = defaultdict(set)
    for first, second, count, share in rare_in_common([pairs[name] for name in names], TEMPLATE_THRESHOLD):
        name, other = names[first], names[second]
        # The members of a family are meant to be alike.
        if count >= LEAST_OWN_PAIRS and share >= _MIN_RARE_SHARE and family_of[name] != family_of[other]:
            neighbours[name].add(other)
            neighbours[other].add(name)
    kept: set[str] = set()
    for name in _best_first(task for task in tasks if task.name in neighbours):
        score, closest = _most_similar(name, neighbours[name] & kept, pairs)
        if score >= min_similarity:
            reason = f"has {score:.0%} of the wording of {closest}"
            yield Removal(task=name, kind="alike", reason=reason, of=closest)
        else:
            kept.add(name)


def _most_similar(name: str, others: Iterable[str], pairs: dict[str, NGrams]) -> tuple[float, str]:
    """Return the highest similarity of a task to any of the others, and that other's name, or -1 for none."""
    return max(((similarity(pairs[name], pairs[other]), other) for other in others), default=(-1, ""))


def _groups_sharing(tasks: Sequence[Task], *keys: Callable[[Task], Hashable]) -> list[list[Task]]:
    """Return the groups of two or more tasks that agree in every key.

    A key is only computed for tasks that agree in the keys before it, so the costly ones should come last.
    """
    groups = [list(tasks)]
    for key in keys:
        smaller = []
        for group in groups:
            by_value = defaultdict(list)
            for task in group:
                by_value[key(task)].append(task)
            smaller += [members for members in by_value.values() if len(members) > 1]
        groups = smaller
    return groups


def _best_first(tasks: Iterable[Task]) -> list[str]:
    """Return the tasks' names, sorted by the status of their audits and then by name."""

    def rank(task: Task) -> tuple[int, str]:
        stored = evidence.load(task)
        return _BEST_FIRST.index(stored.audit.status if stored else None), task.name

    return [task.name for task in sorted(tasks, key=rank)]
