"""The figures of an evaluation."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from shellcamp.core.task import Record
from shellcamp.evals.causes import ErrorCause, error_causes
from shellcamp.evals.facets import facets
from shellcamp.evals.results import Results, read_results
from shellcamp.evals.statistics import mean_interval, pass_at_k
from shellcamp.store.index import Row


class Summary(Record):
    tasks: int
    attempts: int
    scored: int
    errors: int
    passed: int
    mean: float | None
    mean_errors_as_zero: float | None
    ci95: tuple[float, float] | None
    ci95_errors_as_zero: tuple[float, float] | None


class Report(Summary):
    path: Path
    benchmark: str | None
    headline: float | None
    """For a named benchmark it counts errors as zero, as leaderboards do. Otherwise it is `mean`."""
    floor: float | None
    """For a set with answers: the score of always giving `floor_answer`, the best constant answer."""
    floor_answer: str | None
    label: str
    label_reasons: tuple[str, ...]
    notes: tuple[str, ...]
    tampered: int
    """How many rollouts cheated, and so count as 0."""
    verifier: Summary
    """The same figures by the verifiers' own numbers, for comparison with leaderboards."""
    breaks: int
    """Turns that did not go on from a recorded one, as after a rewritten history."""
    break_share: float | None
    """Of the turns after each rollout's first, if there are any."""
    unfinished: int
    """Rollouts that an interrupted evaluation has yet to run."""
    pass_at_k: dict[int, float]
    pass_at_k_errors_as_zero: dict[int, float]
    stops: dict[str, int]
    error_kinds: dict[str, int]
    error_causes: tuple[ErrorCause, ...]
    breakdown: dict[str, dict[str, Summary]]
    jobs: dict[str, "Report"]
    """The parts, where the figures pool several Harbor jobs or agents."""
    rollouts: tuple[Row, ...]

    @property
    def fault(self) -> str | None:
        """The first error, if nothing was scored."""
        return None if self.scored else next((row.error for row in self.rollouts if row.error), None)


def _rewards(rows: Sequence[Row], errors_as_zero: bool) -> dict[str, list[float]]:
    rewards = defaultdict(list)
    for row in rows:
        if row.reward is not None or errors_as_zero:
            rewards[row.task].append(row.reward or 0.0)
    return rewards


def task_means(rows: Sequence[Row], *, errors_as_zero: bool = False) -> dict[str, float]:
    return {task: fmean(values) for task, values in _rewards(rows, errors_as_zero).items()}


def summarise(rows: Sequence[Row]) -> Summary:
    rewards, means = [row.reward for row in rows if row.reward is not None], task_means(rows)
    strict = means if len(rewards) == len(rows) else task_means(rows, errors_as_zero=True)
    return Summary(
        tasks=len(strict),
        attempts=len(rows),
        scored=len(rewards),
        errors=len(rows) - len(rewards),
        passed=sum(reward >= 1 for reward in rewards),
        mean=fmean(means.values()) if means else None,
        mean_errors_as_zero=fmean(strict.values()) if strict else None,
        ci95=mean_interval(list(means.values()), len(rewards)),
        ci95_errors_as_zero=mean_interval(list(strict.values()), len(rows)),
    )


def _by_verifier(rows: Sequence[Row], summary: Summary) -> Summary:
    if all(row.reward == row.verifier_reward for row in rows):
        return summary
    return summarise([replace(row, reward=row.verifier_reward) for row in rows])


def _pass_rates(rows: Sequence[Row], *, errors_as_zero: bool) -> dict[int, float]:
    """Up to the fewest attempts of any task, so that every k is a mean over the same tasks."""
    counts = [(len(each), sum(r >= 1 for r in each)) for each in _rewards(rows, errors_as_zero).values()]
    most = min((attempts for attempts, _ in counts), default=0)
    shown = [k for k in range(1, most + 1) if k <= 5 or k in (10, most) or k.bit_count() == 1]
    return {k: fmean(pass_at_k(attempts, passed, k) for attempts, passed in counts) for k in shown}


def _breakdown(results: Results) -> dict[str, dict[str, Summary]]:
    by_task, by_stop = defaultdict(list), defaultdict(list)
    for row in results.rows:
        by_task[row.task].append(row)
        by_stop[row.stop].append(row)
    breakdown = {
        "metadata.stop" if key == "stop" else key: {
            value: summarise([row for name in sorted(names) for row in by_task[name]])
            for value, names in groups.items()
        }
        for key, groups in facets({name: results.tasks[name] for name in by_task}).items()
    }
    return breakdown | {"stop": {stop: summarise(by_stop[stop]) for stop in sorted(by_stop)}}


def label_for(reasons: Sequence[str]) -> str:
    return "proxy" if reasons else "benchmark"


def report(folder: str | Path) -> Report:
    """Of an evaluation, a run's last evaluated stage, or Harbor's jobs at or below the folder."""
    return _report(read_results(folder))


def _report(results: Results) -> Report:
    rows, summary = results.rows, summarise(results.rows)
    tries = () if results.jobs else rows  # Attempts of different models are not tries of one.
    breaks, later = sum(row.breaks or 0 for row in rows), sum((row.turns or 1) - 1 for row in rows)
    return Report(
        **dict(summary),
        path=results.folder,
        benchmark=results.benchmark,
        headline=None if results.jobs else summary.mean_errors_as_zero if results.benchmark else summary.mean,
        floor=results.floor.score if results.floor else None,
        floor_answer=results.floor.answer if results.floor else None,
        label=label_for(results.label_reasons),
        label_reasons=results.label_reasons,
        notes=results.notes,
        tampered=sum(bool(row.tampering) for row in rows),
        verifier=_by_verifier(rows, summary),
        breaks=breaks,
        break_share=breaks / later if later else None,
        unfinished=results.unfinished,
        pass_at_k=_pass_rates(tries, errors_as_zero=False),
        pass_at_k_errors_as_zero=_pass_rates(tries, errors_as_zero=True),
        stops=dict(Counter(row.stop for row in rows).most_common()),
        error_kinds=dict(Counter(r.error_kind or "unknown" for r in rows if r.reward is None).most_common()),
        error_causes=error_causes(rows),
        breakdown=_breakdown(results),
        jobs={name: _report(job) for name, job in results.jobs.items()},
        rollouts=tuple(rows),
    )
