"""Evaluate tasks as `eval` does, and keep those whose pass rate lies in a band. This is `tasks calibrate`."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Literal

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record
from shellcamp.evals.command import evaluate, require_finished
from shellcamp.evals.statistics import mean_interval
from shellcamp.factory.sets.copies import CopyFolder, folder_names
from shellcamp.recipe import Recipe
from shellcamp.store.index import Row
from shellcamp.tasks.discover import load_local

logger = logging.getLogger(__name__)

_TWO_NUMBERS = re.compile(r"(\d*\.?\d+)[-,](\d*\.?\d+)")

BandPlace = Literal["below", "inside", "above", "unmeasured"]
"""Where a task's pass rate lies beside the band. It is `unmeasured` if most of its attempts were errors."""


class PassRate(Record):
    """How one task's attempts went."""

    task: str
    passed: int
    scored: int
    errors: int
    tampered: int
    rate: float | None
    """The share of the scored attempts that passed. An error is no verdict, and so no failure."""
    ci95: tuple[float, float] | None
    """Wilson's 95% interval of the rate."""
    mean_reward: float | None
    place: BandPlace
    error: str | None
    """The error of the first attempt that was not scored."""


class Calibration(Record):
    """The result of `tasks calibrate`."""

    band: tuple[float, float]
    attempts: int
    tasks: list[PassRate]
    selected: list[str]
    """The names of the tasks inside the band."""
    results: Path
    """The folder of the evaluation."""
    path: Path | None
    """The folder with copies of the selected tasks, if one was asked for."""


def calibrate(
    source: str | Path,
    recipe: Recipe,
    band: tuple[float, float],
    *,
    out: Path | None = None,
    results: Path | None = None,
    progress: Progress = no_progress,
) -> Calibration:
    """Evaluate the tasks into the folder `results`, and copy those inside the band to `out`."""
    low, high = band
    attempts = recipe.eval.attempts
    if not 0 <= low <= high <= 1:
        raise InputError(
            f"--band {low:g}-{high:g}: give two rates from 0 to 1, the lower first, as in 0.2-0.8"
        )
    if not any(low <= passed / attempts <= high for passed in range(attempts + 1)):
        raise InputError(f"--band {low:g}-{high:g} holds no rate that -k {attempts} can give; raise -k")
    copies = CopyFolder(out, "calibration.json") if out else None
    tasks = {task.name: task for task in load_local(source)} if copies else {}
    if copies:
        copies.check(source)  # This comes before the rollouts, which may take hours.
        if results and results.resolve().is_relative_to(copies.folder.resolve()):
            raise InputError(f"--results {results}: lies in --out, which is for tasks; pick another")
    if recipe.sampling.temperature == 0 and attempts > 1:
        logger.warning("sampling.temperature = 0 makes a task's attempts equal, so its rate will be 0 or 1")

    report = evaluate(source, recipe, results, progress=progress)
    require_finished(report)
    rates = pass_rates(report.rollouts, band)
    selected = [rate.task for rate in rates if rate.place == "inside"]
    if copies:
        names = folder_names(tasks.values())
        details = {"band": band, "agent": recipe.agent.name, "model": recipe.model.name, "tasks": rates}
        copies.write(source, {names[name]: tasks[name] for name in selected}, details, None, progress)
    return Calibration(
        band=band, attempts=attempts, tasks=rates, selected=selected, results=report.path, path=out
    )


def parse_band(text: str) -> tuple[float, float] | None:
    """Read two pass rates such as `0.2-0.8`. Return None unless they lie from 0 to 1, the lower first."""
    match = _TWO_NUMBERS.fullmatch("".join(text.split()))
    if not match:
        return None
    low, high = float(match[1]), float(match[2])
    return (low, high) if low <= high <= 1 else None


def pass_rates(rows: Iterable[Row], band: tuple[float, float]) -> list[PassRate]:
    """Work out each task's pass rate from the rows of an evaluation's rollouts."""
    by_task = defaultdict(list)
    for row in rows:
        by_task[row.task].append(row)
    return [_pass_rate(task, task_rows, band) for task, task_rows in by_task.items()]


def _pass_rate(task: str, rows: list[Row], band: tuple[float, float]) -> PassRate:
    rewards = [row.reward for row in rows if row.reward is not None]
    errors = [row.error for row in rows if row.reward is None]
    passes = [float(reward >= 1) for reward in rewards]
    rate = fmean(passes) if passes else None

    low, high = band
    place: BandPlace
    if rate is None or len(errors) > len(rewards):
        place = "unmeasured"
    elif rate < low:
        place = "below"
    elif rate > high:
        place = "above"
    else:
        place = "inside"
    return PassRate(
        task=task,
        passed=int(sum(passes)),
        scored=len(rewards),
        errors=len(errors),
        tampered=sum(bool(row.tampering) for row in rows),
        rate=rate,
        ci95=mean_interval(passes, len(passes)),  # For one task's attempts this is Wilson's interval.
        mean_reward=fmean(rewards) if rewards else None,
        place=place,
        error=errors[0] if errors else None,
    )
