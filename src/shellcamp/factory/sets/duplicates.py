"""Which tasks are one task. Distinct tasks may share a template, so its wording never decides."""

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

_LEAST_OWN_SHARE = 0.5
_MOST_COMPARED = 32  # A whole set may share its files and tests.
_BEST_FIRST = ("sound", "unproven", None, "blocked", "needs_repair")


class Removal(Record):
    task: str
    kind: Literal["broken", "copy", "reworded", "alike"]
    reason: str
    of: str | None = None


def duplicates(tasks: Sequence[Task], least: float, progress: Progress = no_progress) -> list[Removal]:
    """Of tasks that are one, that with the best audit stays, and then the first by name."""
    pairs = {}
    for done, task in enumerate(tasks, 1):
        pairs[task.name] = word_pairs(instructions(task))
        progress("compare", done, len(tasks))
    found = {each.task: each for each in _copies(tasks)}
    for find in (_reworded, _alike):
        found |= {each.task: each for each in find([t for t in tasks if t.name not in found], pairs, least)}
    return [found[name] for name in sorted(found)]


def _copies(tasks: Sequence[Task]) -> Iterator[Removal]:
    for best, *rest in map(_best_first, _agreeing(tasks, wording, start_digest)):
        reason = f"has the instruction and the starting files of {best}"
        yield from (Removal(task=name, kind="copy", reason=reason, of=best) for name in rest)


def _reworded(tasks: Sequence[Task], pairs: dict[str, NGrams], least: float) -> Iterator[Removal]:
    for group in _agreeing(tasks, tests_digest, start_digest):
        kept: list[str] = []
        for name in _best_first(group):
            score, of = _closest(name, kept[-_MOST_COMPARED:], pairs)
            if score >= least:
                reason = f"has the starting files, the tests and {score:.0%} of the wording of {of}"
                yield Removal(task=name, kind="reworded", reason=reason, of=of)
            else:
                kept.append(name)


def _alike(tasks: Sequence[Task], pairs: dict[str, NGrams], least: float) -> Iterator[Removal]:
    near, family, names = defaultdict(set), families(tasks, "family"), [task.name for task in tasks]
    for first, second, count, share in rare_in_common([pairs[name] for name in names], TEMPLATE_THRESHOLD):
        one, other = names[first], names[second]
        # The members of a family are meant to be alike.
        if count >= LEAST_OWN_PAIRS and share >= _LEAST_OWN_SHARE and family[one] != family[other]:
            near[one].add(other)
            near[other].add(one)
    kept: set[str] = set()
    for name in _best_first(task for task in tasks if task.name in near):
        score, of = _closest(name, near[name] & kept, pairs)
        if score >= least:
            yield Removal(task=name, kind="alike", reason=f"has {score:.0%} of the wording of {of}", of=of)
        else:
            kept.add(name)


def _closest(name: str, others: Iterable[str], pairs: dict[str, NGrams]) -> tuple[float, str]:
    return max(((similarity(pairs[name], pairs[other]), other) for other in others), default=(-1, ""))


def _agreeing(tasks: Iterable[Task], *keys: Callable[[Task], Hashable]) -> Iterator[list[Task]]:
    """Groups of two or more that agree in every key. Later keys cost more, and are asked of few."""
    groups = defaultdict(list)
    for task in tasks:
        groups[keys[0](task)].append(task)
    for group in groups.values():
        if len(group) > 1:
            yield from _agreeing(group, *keys[1:]) if keys[1:] else [group]


def _best_first(tasks: Iterable[Task]) -> list[str]:
    def rank(task: Task) -> tuple[int, str]:
        found = evidence.load(task)
        return _BEST_FIRST.index(found.audit.status if found else None), task.name

    return [task.name for task in sorted(tasks, key=rank)]
