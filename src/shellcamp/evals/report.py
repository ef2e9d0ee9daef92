"""What an evaluation's folder says."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from shellcamp.core.errors import InputError
from shellcamp.core.records import Record
from shellcamp.evals.statistics import mean_interval
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, Manifest, read_manifest

STAGES = ("base", "sft", "rl")


class Row(Record):
    task: str
    attempt: int
    reward: float | None
    stop: str
    error: str | None
    error_kind: str | None
    turns: int
    retries: int


class Summary(Record):
    tasks: int
    attempts: int
    scored: int
    errors: int
    passed: int
    mean: float | None
    mean_errors_as_zero: float | None
    ci95: tuple[float, float] | None


class Report(Summary):
    path: Path
    label: str
    label_reasons: tuple[str, ...]
    unfinished: int
    """Rollouts that an interrupted evaluation has yet to run."""
    stops: dict[str, int]
    breakdown: dict[str, dict[str, Summary]]
    rollouts: tuple[Row, ...]

    @property
    def fault(self) -> str | None:
        """An error, if nothing was scored and the tasks are not to blame."""
        faults = (row.error for row in self.rollouts if row.error_kind in ("sandbox", "model", "code"))
        return None if self.scored else next(faults, None)


@dataclass(frozen=True)
class Results:
    folder: Path
    manifest: Manifest
    rows: Sequence[Row]
    unfinished: int
    label_reasons: tuple[str, ...]


def evaluated_stages(folder: Path) -> list[str]:
    return [stage for stage in STAGES if (folder / stage / MANIFEST).exists()]


def read_results(folder: str | Path) -> Results:
    """Of an evaluation, or of the last stage that a run evaluated."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    if manifest.kind == "run":
        stages = evaluated_stages(folder / "eval")
        if not stages:
            raise InputError(f"{folder}: nothing has been evaluated yet; start the run again to go on")
        return read_results(folder / "eval" / stages[-1])
    attempts = manifest.settings["eval.attempts"]
    rows: list[Row] = []
    warnings: set[str] = set()
    for each in RolloutStore(folder / "rollouts"):
        if each.key.task in manifest.tasks and each.key.attempt < attempts:
            outcome = each.model_dump(include={"reward", "stop", "error", "error_kind"})
            outcome |= {"turns": len(each.turns), "retries": len(each.earlier_errors)}
            rows.append(Row(task=each.key.task, attempt=each.key.attempt, **outcome))
            warnings.update(each.warnings)
    rows.sort(key=lambda row: (row.task, row.attempt))
    unfinished = len(manifest.tasks) * attempts - len(rows)
    reasons = [*manifest.label_reasons, *sorted(warnings)]
    if unfinished:
        reasons.append(f"{unfinished} rollouts have not run yet")
    return Results(folder, manifest, rows, unfinished, tuple(reasons))


def task_means(rows: Sequence[Row], *, errors_as_zero: bool = False) -> dict[str, float]:
    rewards = defaultdict(list)
    for row in rows:
        if row.reward is not None or errors_as_zero:
            rewards[row.task].append(row.reward or 0.0)
    return {task: fmean(values) for task, values in rewards.items()}


def summarise(rows: Sequence[Row]) -> Summary:
    means, strict = task_means(rows), task_means(rows, errors_as_zero=True)
    rewards = [row.reward for row in rows if row.reward is not None]
    return Summary(
        tasks=len(strict),
        attempts=len(rows),
        scored=len(rewards),
        errors=len(rows) - len(rewards),
        passed=sum(reward >= 1 for reward in rewards),
        mean=fmean(means.values()) if means else None,
        mean_errors_as_zero=fmean(strict.values()) if strict else None,
        ci95=mean_interval(list(means.values()), len(rewards)),
    )


def label_for(reasons: Sequence[str]) -> str:
    return "proxy" if reasons else "benchmark"


def report(folder: str | Path) -> Report:
    results = read_results(folder)
    breakdown = {}
    for facet in ("tier", "turns", "family"):
        groups = defaultdict(list)
        for row in results.rows:
            if (value := results.manifest.tasks[row.task].metadata.get(facet)) is not None:
                groups[str(value)].append(row)
        if groups:
            breakdown[facet] = {value: summarise(groups[value]) for value in sorted(groups)}
    return Report(
        **dict(summarise(results.rows)),
        path=results.folder,
        label=label_for(results.label_reasons),
        label_reasons=results.label_reasons,
        unfinished=results.unfinished,
        stops=dict(Counter(row.stop for row in results.rows).most_common()),
        breakdown=breakdown,
        rollouts=tuple(results.rows),
    )
