"""`tasks calibrate`: evaluate as `eval` does, and keep the tasks whose pass rate lies in a band."""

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
from shellcamp.factory.sets.copies import Copies, folder_names
from shellcamp.recipe import Recipe
from shellcamp.store.index import Row
from shellcamp.tasks.discover import load_local

logger = logging.getLogger(__name__)


class Rate(Record):
    task: str
    passed: int
    scored: int
    errors: int
    tampered: int
    rate: float | None
    """Of the scored attempts. An error is no verdict, and so no failure."""
    ci95: tuple[float, float] | None
    mean_reward: float | None
    place: Literal["below", "inside", "above", "unmeasured"]
    """`unmeasured` if most of its attempts were errors."""
    error: str | None


def parse_band(text: str) -> tuple[float, float] | None:
    """Read two pass rates such as `0.2-0.8`. Return None unless they lie from 0 to 1, the lower first."""
    found = re.fullmatch(r"(\d*\.?\d+)[-,](\d*\.?\d+)", "".join(text.split()))
    if not found:
        return None
    low, high = float(found[1]), float(found[2])
    return (low, high) if low <= high <= 1 else None


def pass_rates(rows: Iterable[Row], band: tuple[float, float]) -> list[Rate]:
    by_task = defaultdict(list)
    for row in rows:
        by_task[row.task].append(row)
    return [_rate(name, each, *band) for name, each in by_task.items()]


def _rate(task: str, rows: list[Row], low: float, high: float) -> Rate:
    rewards = [row.reward for row in rows if row.reward is not None]
    passes = [float(reward >= 1) for reward in rewards]
    rate = fmean(passes) if passes else None
    place: Literal["below", "inside", "above", "unmeasured"] = "unmeasured"
    if rate is not None and 2 * len(rewards) >= len(rows):
        place = "below" if rate < low else "above" if rate > high else "inside"
    return Rate(
        task=task,
        passed=int(sum(passes)),
        scored=len(rewards),
        errors=len(rows) - len(rewards),
        tampered=sum(bool(row.tampering) for row in rows),
        rate=rate,
        ci95=mean_interval(passes, len(passes)),  # For one task's attempts this is Wilson's own.
        mean_reward=fmean(rewards) if rewards else None,
        place=place,
        error=next((row.error for row in rows if row.reward is None), None),
    )


class Calibration(Record):
    band: tuple[float, float]
    attempts: int
    tasks: list[Rate]
    selected: list[str]
    results: Path
    path: Path | None


def calibrate(
    source: str | Path,
    recipe: Recipe,
    band: tuple[float, float],
    *,
    out: Path | None = None,
    results: Path | None = None,
    progress: Progress = no_progress,
) -> Calibration:
    """`results` is the evaluation's folder, and `out` gets the copies."""
    low, high, attempts = *band, recipe.eval.attempts
    if not 0 <= low <= high <= 1:
        raise InputError(
            f"--band {low:g}-{high:g}: give two rates from 0 to 1, the lower first, as in 0.2-0.8"
        )
    if not any(low <= passed / attempts <= high for passed in range(attempts + 1)):
        raise InputError(f"--band {low:g}-{high:g} holds no rate that -k {attempts} can give; raise -k")
    copies = Copies(out, "calibration.json") if out else None
    tasks = {task.name: task for task in load_local(source)} if copies else {}
    if copies:
        copies.check(source)  # Before the rollouts, which may take hours.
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
