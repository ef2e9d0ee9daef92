from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from shellcamp import InputError, Rollout, compare, report
from shellcamp.core.records import Key
from shellcamp.evals.statistics import mean_interval, paired_interval
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, TaskEntry, begin


def results(name, rewards, digest="d", first=0):
    """`rewards` has a list of attempts for each task."""
    tasks = {f"t{first + n}": TaskEntry(family="f", digest=digest) for n in range(len(rewards))}
    settings = {"eval.attempts": max(map(len, rewards))}
    Path(name).mkdir()
    begin(
        Path(name),
        Manifest(kind="eval", settings=settings, tasks=tasks, label_reasons=["made up"]),
        unused=(),
    )
    for task, attempts in zip(tasks, rewards, strict=True):
        for attempt, reward in enumerate(attempts):
            rollout = Rollout(key=Key(task=task, attempt=attempt), stop="x", reward=reward)
            RolloutStore(Path(name, "rollouts")).put(rollout)
    return name


@pytest.mark.parametrize(("passed", "tasks"), [(0, 10), (3, 10), (10, 10), (1, 1), (94, 445)])
def test_one_attempt_each_gives_wilsons_interval(passed, tasks):
    expected = binomtest(passed, tasks).proportion_ci(method="wilson")
    assert mean_interval([1] * passed + [0] * (tasks - passed), tasks) == pytest.approx(tuple(expected))


def test_more_attempts_at_the_same_outcomes_do_not_narrow_the_interval():
    assert mean_interval([1, 0] * 5, 1000) == pytest.approx(mean_interval([1, 0] * 5, 10))


@pytest.mark.parametrize(("tasks", "attempts"), [(5, 1), (20, 1), (20, 5), (150, 1), (150, 5)])
def test_intervals_cover_the_truth(tasks, attempts):
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        rates = rng.beta(0.5, 1.5, tasks)  # Mean 0.25, and 0.4 after the gain.
        before, after = (rng.binomial(attempts, p) / attempts for p in (rates, 0.2 + 0.8 * rates))
        (low, high), (least, most) = mean_interval(before, tasks * attempts), paired_interval(before, after)
        covered.append((low <= 0.25 <= high, least <= 0.15 <= most))
    assert all(0.92 <= share <= (0.985 if tasks > 100 else 1) for share in np.mean(covered, axis=0))


def test_means_are_over_tasks_and_errors_are_apart():
    summary = report(results("a", [[1, 1, None], [0, None, None], [None] * 3]))
    assert (summary.tasks, summary.attempts, summary.scored, summary.errors, summary.passed) == (
        3,
        9,
        3,
        6,
        2,
    )
    assert (summary.mean, summary.label) == (0.5, "proxy")
    assert summary.mean_errors_as_zero == pytest.approx(2 / 9)


def test_an_interrupted_evaluation_says_so():
    summary = report(results("a", [[1, 1], [1]]))
    assert summary.unfinished == 1 and "1 rollouts have not run yet" in summary.label_reasons


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([0] * 20 + [1] * 20, [0] * 12 + [1] * 28, "pass"),  # Unpaired intervals would overlap.
        ([0] * 12 + [1] * 28, [0] * 20 + [1] * 20, "fail"),
        ([0, 1] * 20, [1, 0] * 20, "inconclusive"),
        ([1] * 20, [1] * 20, "inconclusive"),
        ([0, 0], [1, 1], "inconclusive"),
        ([0] * 40, [1] * 20 + [None] * 20, "inconclusive"),
        ([0] * 4, [None] * 4, "inconclusive"),
        ([0] * 30, [1] * 8, "inconclusive"),
        ([0] * 8 + [None] * 2, [1] * 8 + [None] * 2, "pass"),
    ],
)
def test_gate(before, after, verdict):
    assert compare(results("a", [[r] for r in before]), results("b", [[r] for r in after])).verdict == verdict


def test_only_shared_tasks_are_compared():
    verdict = compare(results("a", [[1], [0], [0]]), results("b", [[1], [0], [1]], first=1))
    assert (verdict.before, verdict.after, verdict.delta, verdict.tasks, verdict.unpaired) == (
        0,
        0.5,
        0.5,
        2,
        2,
    )


@pytest.mark.parametrize(
    ("other", "reason"), [({"digest": "e"}, "different versions"), ({"first": 5}, "in common")]
)
def test_unlike_evaluations_are_not_compared(other, reason):
    with pytest.raises(InputError, match=reason):
        compare(results("a", [[1]]), results("b", [[1]], **other))
