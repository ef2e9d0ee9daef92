"""Is one evaluation better than another? Paired by task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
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
Measure = Callable[[Sequence[float], Sequence[float]], float]
"""A figure for the gain from one list of task means to another."""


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


def least_gain(before: str | Path, after: str | Path, measure: Measure) -> float:
    """Measure the gain with the newer side's errors left out and as zeros, and return the lesser.

    A decision that goes by the gain must go by this, or turning failures into errors would pass for one.
    """
    sides = read_results(before), read_results(after)
    pairs = pair_tasks(*sides)
    return min(measure(*_paired_means(sides, pairs, errors_as_zero=zero)) for zero in (False, True))


def _paired_means(
    sides: tuple[Results, Results], pairs: Mapping[str, str], *, errors_as_zero: bool = False
) -> tuple[list[float], list[float]]:
    """Return both sides' means, paired by task. Only the newer side's errors can count as zero."""
    old, new = (
        task_means(sides[0].rows),
        _strict_means(sides[1]) if errors_as_zero else task_means(sides[1].rows),
    )
    paired = [(name, twin) for name, twin in sorted(pairs.items()) if name in new and twin in old]
    return [old[twin] for _, twin in paired], [new[name] for name, _ in paired]


def _strict_means(results: Results) -> dict[str, float]:
    """Count errors as zeros, and unfinished rollouts too, since those that pass tend to finish first."""
    rewards: dict[str, list[float]] = {name: [] for name in results.tasks}
    for row in results.rows:
        rewards[row.task].append(row.reward or 0.0)
    return {name: sum(values) / max(len(values), results.attempts, 1) for name, values in rewards.items()}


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
    first, second = _paired_means(sides, pairs)
    paired = len(first)
    scored = len(task_means(sides[0].rows)) + len(task_means(sides[1].rows)) - paired
    total = len(sides[0].tasks) + len(sides[1].tasks) - len(pairs)
    interval = paired_interval(first, second) if paired else None
    verdict: Literal["pass", "fail", "inconclusive"] = "inconclusive"
    if interval is None or scored - paired > MAX_UNPAIRED_SHARE * scored:
        explanation = f"only {paired} of {scored} scored tasks were scored on both sides"
    elif interval[0] > 0:
        low, high = paired_interval(*_paired_means(sides, pairs, errors_as_zero=True))
        if low > 0:
            verdict, explanation = "pass", "the interval lies above zero"
        else:
            explanation = f"with the newer side's missing scores as zeros, it is [{low:+.3f}, {high:+.3f}]"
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
        tasks=paired,
        unpaired=total - paired,
        better=sum(new > old for old, new in zip(first, second, strict=True)),
        worse=sum(new < old for old, new in zip(first, second, strict=True)),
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
