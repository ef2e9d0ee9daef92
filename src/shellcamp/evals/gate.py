"""Is one evaluation better than another? Paired by task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Literal

from shellcamp.core.errors import InputError
from shellcamp.core.records import Verdict
from shellcamp.evals.facets import FEW_VALUES
from shellcamp.evals.report import label_for, task_means
from shellcamp.evals.results import Results, read_results
from shellcamp.evals.statistics import paired_interval
from shellcamp.store.runs import TaskEntry

MAX_UNPAIRED_SHARE = 0.1
"""Errors may pick out the hard tasks, so too many tasks scored on one side alone allow no claim."""
MIN_FAMILY_TASKS = 10


def compare(before: str | Path, after: str | Path) -> Verdict:
    return compare_results(read_results(before), read_results(after))


def compare_results(before: Results, after: Results) -> Verdict:
    sides = before, after
    pairs = pair_tasks(*sides)
    kinds, families = _parts(sides, pairs, attrgetter("kind")), {}
    sizes = Counter(sides[1].tasks[name].family for name in pairs)
    if len(sizes) <= FEW_VALUES and min(sizes.values()) >= MIN_FAMILY_TASKS:
        families = _parts(sides, pairs, attrgetter("family"))
    return _gate(sides, pairs).model_copy(update={"kinds": kinds, "families": families})


def paired_means(before: str | Path, after: str | Path) -> tuple[list[float], list[float]]:
    """Of each task that was scored on both sides."""
    old, new = (task_means(read_results(side).rows) for side in (before, after))
    paired = sorted(old.keys() & new.keys())
    return [old[task] for task in paired], [new[task] for task in paired]


def _parts(
    sides: tuple[Results, Results], pairs: Mapping[str, str], part_of: Callable[[TaskEntry], str]
) -> dict[str, Verdict]:
    """A verdict for each part, where there are several."""
    own: dict[str, dict[str, str]] = defaultdict(dict)
    for name, twin in pairs.items():
        own[part_of(sides[1].tasks[name])][name] = twin
    if len(own) < 2:
        return {}

    def only(side: Results, part: str, paired: Collection[str]) -> Results:
        names = set(paired) | {name for name, task in side.tasks.items() if part_of(task) == part}
        tasks = {name: task for name, task in side.tasks.items() if name in names}
        return replace(side, tasks=tasks, rows=[row for row in side.rows if row.task in tasks])

    return {
        part: _gate((only(sides[0], part, each.values()), only(sides[1], part, each)), each)
        for part, each in sorted(own.items())
    }


def _gate(sides: tuple[Results, Results], pairs: Mapping[str, str]) -> Verdict:
    old = task_means(sides[0].rows)
    new = {pairs.get(task, task): mean for task, mean in task_means(sides[1].rows).items()}
    paired, scored = sorted(old.keys() & new.keys()), old.keys() | new.keys()
    first, second = [old[task] for task in paired], [new[task] for task in paired]
    total = len(sides[0].tasks) + len(sides[1].tasks) - len(pairs)
    interval = paired_interval(first, second) if paired else None
    verdict: Literal["pass", "fail", "inconclusive"] = "inconclusive"
    if interval is None or len(scored) - len(paired) > MAX_UNPAIRED_SHARE * len(scored):
        explanation = f"only {len(paired)} of {len(scored)} scored tasks were scored on both sides"
    elif interval[0] > 0:
        verdict, explanation = "pass", "the interval lies above zero"
    elif interval[1] < 0:
        verdict, explanation = "fail", "the interval lies below zero"
    else:
        explanation = "the interval includes zero"
    reasons = tuple(dict.fromkeys(sides[0].label_reasons + sides[1].label_reasons))
    if sides[0].harbor != sides[1].harbor:
        reasons += ("tasks were paired by name, and may differ in version",)
    errors = [sum(row.reward is None for row in side.rows) for side in sides]
    return Verdict(
        verdict=verdict,
        before=fmean(first) if paired else None,
        after=fmean(second) if paired else None,
        delta=fmean(second) - fmean(first) if paired else None,
        ci95=interval,
        tasks=len(paired),
        unpaired=total - len(paired),
        better=sum(new[task] > old[task] for task in paired),
        worse=sum(new[task] < old[task] for task in paired),
        errors_before=errors[0],
        errors_after=errors[1],
        label=label_for(reasons),
        label_reasons=reasons,
        explanation=explanation,
    )


def pair_tasks(before: Results, after: Results) -> dict[str, str]:
    """A task's name in `after` -> its name in `before`."""
    for side in (before, after):
        if side.jobs:
            raise InputError(
                f"{side.folder}: holds the results of several jobs or agents ({', '.join(side.jobs)}); "
                "give the folder of one job with one agent"
            )
    old, new = before.tasks, after.tasks
    pairs = {name: name for name in old.keys() & new.keys()}
    if before.harbor or after.harbor:
        first, second = _by_bare_name(old), _by_bare_name(new)
        # One side may leave out the organisation. Two organisations mean two tasks.
        pairs |= {
            second[bare]: first[bare]
            for bare in first.keys() & second.keys()
            if bare in (first[bare], second[bare])
        }
    where = f"{before.folder} and {after.folder}"
    if not pairs:
        raise InputError(f"{where} have no task in common; evaluate both on the same tasks")
    for name, twin in sorted(pairs.items()):
        digests = {new[name].digest, old[twin].digest} - {""}
        if len(digests) > 1 and before.harbor == after.harbor:  # Harbor's checksums are not our digests.
            raise InputError(
                f"{where} ran different versions of task {name!r}; evaluate both on the same one"
            )
    return pairs


def _by_bare_name(names: Collection[str]) -> dict[str, str]:
    uses = Counter(name.rpartition("/")[2] for name in names)
    return {bare: name for name in names if uses[bare := name.rpartition("/")[2]] == 1}
