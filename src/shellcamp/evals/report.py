"""Compute the figures of an evaluation. Means are taken within each task first, and then over the tasks.

A score is labelled `proxy` if it cannot be quoted as a benchmark's own, for example because only some tasks
ran. A report can also cover jobs of Harbor, an outside framework that runs agents on terminal tasks.
"""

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
from shellcamp.evals.tokens import TokenCount, count_tokens
from shellcamp.store.index import Row


class Summary(Record):
    """The main figures of some rollouts."""

    tasks: int
    attempts: int
    """The number of rollouts over all tasks, errors included."""
    scored: int
    errors: int
    passed: int
    """The number of rollouts with a reward of at least 1."""
    mean: float | None
    """The mean over the tasks of their scored rollouts. It is None if nothing was scored."""
    mean_errors_as_zero: float | None
    ci95: tuple[float, float] | None
    """The 95% interval of `mean`."""
    ci95_errors_as_zero: tuple[float, float] | None


class Report(Summary):
    """The report on an evaluation: its figures, how far they can be trusted, and its rollouts."""

    path: Path
    benchmark: str | None
    headline: float | None
    """The figure to quote. For a named benchmark it counts errors as zero, as leaderboards do. Otherwise it
    is `mean`, and pooled jobs have none."""
    floor: float | None
    """The score of always giving `floor_answer`, the best constant answer, if the set has answers."""
    floor_answer: str | None
    label: str
    """The score's label, which is `proxy` if there are `label_reasons`, and otherwise `benchmark`."""
    label_reasons: tuple[str, ...]
    notes: tuple[str, ...]
    tampered: int
    """How many rollouts cheated, and so count as 0."""
    verifier: Summary
    """The same figures from the verifiers' own rewards, before cheating is zeroed, as leaderboards count."""
    breaks: int
    """How many turns had a prompt that extends no earlier turn, as after a rewritten history."""
    break_share: float | None
    """The share of breaks among the turns after each rollout's first, if there are any such turns."""
    unfinished: int
    """How many rollouts an interrupted evaluation has yet to run."""
    pass_at_k: dict[int, float]
    """For some numbers k, the chance that at least one of k attempts at a task passes."""
    pass_at_k_errors_as_zero: dict[int, float]
    tokens: TokenCount
    stops: dict[str, int]
    """How many rollouts stopped for each reason."""
    error_kinds: dict[str, int]
    error_causes: tuple[ErrorCause, ...]
    breakdown: dict[str, dict[str, Summary]]
    """The figures by metadata key and value, as in `breakdown["tier"]["0"]`, and by `stop` reason."""
    jobs: dict[str, "Report"]
    """A report for each Harbor job or agent by name, if these figures pool several. Otherwise it is empty."""
    rollouts: tuple[Row, ...]

    @property
    def fault(self) -> str | None:
        """The first error, if nothing was scored."""
        if self.scored:
            return None
        return next((row.error for row in self.rollouts if row.error), None)


def report(folder: str | Path) -> Report:
    """Report on an evaluation, a run's last evaluated stage, or Harbor's jobs at or below the folder."""
    return report_on(read_results(folder))


def report_on(results: Results) -> Report:
    """Report on results that have been read already."""
    rows = results.rows
    summary = summarise(rows)
    tries = () if results.jobs else rows  # pass@k means nothing over pooled models.
    breaks = sum(row.breaks or 0 for row in rows)
    later_turns = sum((row.turns or 1) - 1 for row in rows)
    error_kinds = Counter(row.error_kind or "unknown" for row in rows if row.reward is None)
    return Report(
        **dict(summary),
        path=results.folder,
        benchmark=results.benchmark,
        headline=_headline(results, summary),
        floor=results.floor.score if results.floor else None,
        floor_answer=results.floor.answer if results.floor else None,
        label=label_for(results.label_reasons),
        label_reasons=results.label_reasons,
        notes=results.notes,
        tampered=sum(bool(row.tampering) for row in rows),
        verifier=_by_verifier(rows, summary),
        breaks=breaks,
        break_share=breaks / later_turns if later_turns else None,
        unfinished=results.unfinished,
        pass_at_k=_pass_rates(tries, errors_as_zero=False),
        pass_at_k_errors_as_zero=_pass_rates(tries, errors_as_zero=True),
        tokens=count_tokens(rows),
        stops=dict(Counter(row.stop for row in rows).most_common()),
        error_kinds=dict(error_kinds.most_common()),
        error_causes=error_causes(rows),
        breakdown=_breakdown(results),
        jobs={name: report_on(job) for name, job in results.jobs.items()},
        rollouts=tuple(rows),
    )


def label_for(reasons: Sequence[str]) -> str:
    """Return `proxy` if there are reasons not to quote a score as a benchmark's, and else `benchmark`."""
    return "proxy" if reasons else "benchmark"


def _headline(results: Results, summary: Summary) -> float | None:
    if results.jobs:
        return None
    return summary.mean_errors_as_zero if results.benchmark else summary.mean


def summarise(rows: Sequence[Row]) -> Summary:
    """Compute the main figures of some rollouts."""
    rewards = [row.reward for row in rows if row.reward is not None]
    means = task_means(rows)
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


def task_means(rows: Sequence[Row], *, errors_as_zero: bool = False) -> dict[str, float]:
    """Return each task's mean reward. A task with only errors has none, unless they count as zero."""
    return {task: fmean(rewards) for task, rewards in _rewards_by_task(rows, errors_as_zero).items()}


def _rewards_by_task(rows: Sequence[Row], errors_as_zero: bool) -> dict[str, list[float]]:
    rewards = defaultdict(list)
    for row in rows:
        if row.reward is not None or errors_as_zero:
            rewards[row.task].append(row.reward or 0.0)
    return rewards


def _by_verifier(rows: Sequence[Row], summary: Summary) -> Summary:
    """Summarise the verifiers' own numbers. Usually they equal the rewards, and `summary` is reused."""
    if all(row.reward == row.verifier_reward for row in rows):
        return summary
    return summarise([replace(row, reward=row.verifier_reward) for row in rows])


def _pass_rates(rows: Sequence[Row], *, errors_as_zero: bool) -> dict[int, float]:
    """Return pass@k up to the fewest attempts of any task, so that every k is a mean over the same tasks."""
    counts = []
    for rewards in _rewards_by_task(rows, errors_as_zero).values():
        counts.append((len(rewards), sum(reward >= 1 for reward in rewards)))
    highest = min((attempts for attempts, _ in counts), default=0)
    rates = {}
    for k in range(1, highest + 1):
        is_power_of_two = k.bit_count() == 1
        if k <= 5 or k in (10, highest) or is_power_of_two:
            rates[k] = fmean(pass_at_k(attempts, passed, k) for attempts, passed in counts)
    return rates


def _breakdown(results: Results) -> dict[str, dict[str, Summary]]:
    by_task, by_stop = defaultdict(list), defaultdict(list)
    for row in results.rows:
        by_task[row.task].append(row)
        by_stop[row.stop].append(row)
    breakdown: dict[str, dict[str, Summary]] = {}
    for key, groups in facets({name: results.tasks[name] for name in by_task}).items():
        title = "metadata.stop" if key == "stop" else key  # The title `stop` is for the stop reasons.
        breakdown[title] = {
            value: summarise([row for name in sorted(names) for row in by_task[name]])
            for value, names in groups.items()
        }
    breakdown["stop"] = {stop: summarise(by_stop[stop]) for stop in sorted(by_stop)}
    return breakdown
