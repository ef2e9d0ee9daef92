"""The gate: a statistical test of whether one evaluation is better than another.

The two sides are paired by task. The newer side passes if the 95% interval of the mean change lies above
zero, and would still do so with its errors counted as zeros.

Either side may also be a job of Harbor, an outside framework that runs agents on terminal tasks. A family is
the variants of one problem. Throughout, `pairs` maps a task's name on the newer side to that on the older.
"""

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
"""The verdict is inconclusive if more than this share of the scored tasks has a score on one side only.

Errors may strike the hard tasks most, and the tasks that remain would then give a biased comparison.
"""
MIN_FAMILY_TASKS = 10
"""Families get verdicts of their own only if each has at least this many tasks."""
Measure = Callable[[Sequence[float], Sequence[float]], float]
"""A function that gives a figure for the gain from one list of task means to another."""


def compare(before: str | Path, after: str | Path) -> Verdict:
    """Decide whether the evaluation in the folder `after` is better than that in `before`.

    Each may also be a run, which stands for its last evaluated stage, or a Harbor job.
    """
    return compare_results(read_results(before), read_results(after))


def compare_results(before: Results, after: Results) -> Verdict:
    """Compare two results as a whole, by kind of task, and by family if the families are few and large."""
    pairs = pair_tasks(before, after)
    kinds = _verdicts_by(attrgetter("kind"), before, after, pairs)
    families = {}
    sizes = Counter(after.tasks[name].family for name in pairs)
    if len(sizes) <= FEW_VALUES and min(sizes.values()) >= MIN_FAMILY_TASKS:
        families = _verdicts_by(attrgetter("family"), before, after, pairs)
    return _verdict(before, after, pairs).model_copy(update={"kinds": kinds, "families": families})


def least_gain(before: str | Path, after: str | Path, measure: Measure) -> float:
    """Measure the gain with the newer side's errors left out and as zeros, and return the lesser.

    `before` and `after` are folders, as for `compare`. Use this for any decision that rests on the size of a
    gain. Otherwise a model whose failures turned into errors would seem to have improved.
    """
    old, new = read_results(before), read_results(after)
    pairs = pair_tasks(old, new)
    without_errors = measure(*_paired_means(old, new, pairs))
    errors_as_zero = measure(*_paired_means(old, new, pairs, errors_as_zero=True))
    return min(without_errors, errors_as_zero)


def _verdict(before: Results, after: Results, pairs: Mapping[str, str]) -> Verdict:
    old_means, new_means = _paired_means(before, after, pairs)
    paired = len(old_means)
    scored = len(task_means(before.rows)) + len(task_means(after.rows)) - paired
    total = len(before.tasks) + len(after.tasks) - len(pairs)
    interval = paired_interval(old_means, new_means) if paired else None
    verdict: Literal["pass", "fail", "inconclusive"] = "inconclusive"
    if interval is None or scored - paired > MAX_UNPAIRED_SHARE * scored:
        explanation = f"only {paired} of {scored} scored tasks were scored on both sides"
    elif interval[0] > 0:
        low, high = paired_interval(*_paired_means(before, after, pairs, errors_as_zero=True))
        if low > 0:
            verdict, explanation = "pass", "the interval lies above zero"
        else:
            explanation = f"with the newer side's missing scores as zeros, it is [{low:+.3f}, {high:+.3f}]"
    elif interval[1] < 0:
        verdict, explanation = "fail", "the interval lies below zero"
    else:
        explanation = "the interval includes zero"
    reasons = tuple(dict.fromkeys(before.label_reasons + after.label_reasons))
    if before.harbor != after.harbor:
        reasons += ("tasks were paired by name, and may differ in version",)
    return Verdict(
        verdict=verdict,
        before=fmean(old_means) if paired else None,
        after=fmean(new_means) if paired else None,
        delta=fmean(new_means) - fmean(old_means) if paired else None,
        ci95=interval,
        tasks=paired,
        unpaired=total - paired,
        better=sum(new > old for old, new in zip(old_means, new_means, strict=True)),
        worse=sum(new < old for old, new in zip(old_means, new_means, strict=True)),
        errors_before=sum(row.reward is None for row in before.rows),
        errors_after=sum(row.reward is None for row in after.rows),
        label=label_for(reasons),
        label_reasons=reasons,
        explanation=explanation,
    )


def _paired_means(
    before: Results, after: Results, pairs: Mapping[str, str], *, errors_as_zero: bool = False
) -> tuple[list[float], list[float]]:
    """Return both sides' means, paired by task. Only the newer side's errors can count as zero."""
    old = task_means(before.rows)
    new = _strict_means(after) if errors_as_zero else task_means(after.rows)
    paired = [(name, twin) for name, twin in sorted(pairs.items()) if name in new and twin in old]
    return [old[twin] for _, twin in paired], [new[name] for name, _ in paired]


def _strict_means(results: Results) -> dict[str, float]:
    """Return each task's mean, with errors and unfinished rollouts as zeros.

    Unfinished rollouts count too, since those that pass tend to finish first.
    """
    rewards: dict[str, list[float]] = {name: [] for name in results.tasks}
    for row in results.rows:
        rewards[row.task].append(row.reward or 0.0)
    return {name: sum(values) / max(len(values), results.attempts, 1) for name, values in rewards.items()}


def _verdicts_by(
    group_of: Callable[[TaskEntry], str], before: Results, after: Results, pairs: Mapping[str, str]
) -> dict[str, Verdict]:
    """Return a verdict for each group of tasks, or none if there is only one group."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name, twin in pairs.items():
        groups[group_of(after.tasks[name])][name] = twin
    if len(groups) < 2:
        return {}

    def restricted(side: Results, group: str, paired: Collection[str]) -> Results:
        names = set(paired) | {name for name, task in side.tasks.items() if group_of(task) == group}
        tasks = {name: task for name, task in side.tasks.items() if name in names}
        return replace(side, tasks=tasks, rows=[row for row in side.rows if row.task in tasks])

    verdicts = {}
    for group, its_pairs in sorted(groups.items()):
        old = restricted(before, group, its_pairs.values())
        new = restricted(after, group, its_pairs.keys())
        verdicts[group] = _verdict(old, new, its_pairs)
    return verdicts


def pair_tasks(before: Results, after: Results) -> dict[str, str]:
    """Map each task's name in `after` to its name in `before`, and refuse sides that cannot be compared."""
    for side in (before, after):
        if side.jobs:
            raise InputError(
                f"{side.folder}: holds the results of several jobs or agents ({', '.join(side.jobs)}); "
                "give the folder of one job with one agent"
            )
    old, new = before.tasks, after.tasks
    pairs = {name: name for name in old.keys() & new.keys()}
    if before.harbor or after.harbor:
        old_names, new_names = _by_bare_name(old), _by_bare_name(new)
        for bare in old_names.keys() & new_names.keys():
            # One side may leave out the organisation. Two organisations mean two tasks.
            if bare in (old_names[bare], new_names[bare]):
                pairs[new_names[bare]] = old_names[bare]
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
    """Map `task` to `org/task`, for each name whose last part no other name has."""
    bare_names = {name: name.rpartition("/")[2] for name in names}
    uses = Counter(bare_names.values())
    return {bare: name for name, bare in bare_names.items() if uses[bare] == 1}
