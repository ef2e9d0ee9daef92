"""Is one evaluation better than another? Paired by task."""

from pathlib import Path
from statistics import fmean
from typing import Literal

from shellcamp.core.errors import InputError
from shellcamp.core.records import Verdict
from shellcamp.evals.report import Results, label_for, read_results, task_means
from shellcamp.evals.statistics import paired_interval

MAX_UNPAIRED_SHARE = 0.1
"""Errors may pick out the hard tasks, so too many tasks scored on one side alone allow no claim."""


def compare(before: str | Path, after: str | Path) -> Verdict:
    sides = read_results(before), read_results(after)
    _check_comparable(*sides)
    old, new = (task_means(side.rows) for side in sides)
    paired, scored = sorted(old.keys() & new.keys()), old.keys() | new.keys()
    first, second = [old[task] for task in paired], [new[task] for task in paired]
    total = len(sides[0].manifest.tasks.keys() | sides[1].manifest.tasks.keys())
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


def _check_comparable(before: Results, after: Results) -> None:
    old, new = before.manifest.tasks, after.manifest.tasks
    shared = old.keys() & new.keys()
    where = f"{before.folder} and {after.folder}"
    if not shared:
        raise InputError(f"{where} have no task in common; evaluate both on the same tasks")
    for name in sorted(shared):
        if old[name].digest != new[name].digest and old[name].digest and new[name].digest:
            raise InputError(
                f"{where} ran different versions of task {name!r}; evaluate both on the same one"
            )
