"""Intervals, gates and pass@k, against SciPy and simulations."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from shellcamp import InputError, Rollout, compare, report
from shellcamp.campaign.history import findings_of_run, helped
from shellcamp.core.records import Key
from shellcamp.evals.gate import least_gain
from shellcamp.evals.statistics import mean_interval, paired_interval, pass_at_k
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, TaskEntry, begin


def results(name, rewards, digest="d", first=0, metadata=lambda n: {}):
    """`rewards` has a list of attempts for each task."""
    tasks = {
        f"t{first + n}": TaskEntry(family="f", digest=digest, metadata=metadata(n))
        for n in range(len(rewards))
    }
    settings = {"eval.attempts": max(map(len, rewards))}
    Path(name).mkdir()
    begin(
        Path(name),
        Manifest(kind="eval", settings=settings, tasks=tasks, label_reasons=["made up"]),
    )
    for task, attempts in zip(tasks, rewards, strict=True):
        for attempt, reward in enumerate(attempts):
            rollout = Rollout(key=Key(task=task, attempt=attempt), stop="x" if reward else "y", reward=reward)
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


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([[1, 1, 0, 0]] * 12, [[1, None, None, None]] * 12, "inconclusive"),
        ([[1, 1, 0, 0]] * 12, [[1, 1, None, None]] * 12, "inconclusive"),
        ([[0]] * 6 + [[1]] * 54, [[1]] * 54 + [[None]] * 6, "inconclusive"),
        ([[1, 1, 0, 0]] * 30, [[1, 1, 0, 0]] + [[1, 1]] * 29, "inconclusive"),  # It is unfinished.
        ([[1, 0, 0, 0]] * 30, [[1, 1, 1, None]] * 30, "pass"),
        ([[1, None, None, None]] * 30, [[1, 1, 1, 1]] * 30, "inconclusive"),  # Older errors are no zeros.
    ],
)
def test_failures_that_became_errors_are_no_gain(before, after, verdict):
    assert compare(results("a", before), results("b", after)).verdict == verdict


def test_a_campaign_goes_by_the_gain_with_the_newer_errors_as_zeros():
    sides = results("a", [[1, 1, 0, 0]] * 3), results("b", [[1, None, None, None]] * 3)
    assert least_gain(*sides, lambda old, new: np.mean(new) - np.mean(old)) == -0.25


def test_a_planner_is_not_told_that_errors_helped():
    Path("run/eval").mkdir(parents=True)
    results("run/eval/base", [[1]] * 30 + [[0]] * 70)
    results("run/eval/rl", [[None]] * 60 + [[1]] * 20 + [[0]] * 20)
    findings = findings_of_run(Path("run"), "rl")
    assert (findings.score, findings.gain) == pytest.approx((0.2, -0.1)) and not helped(findings)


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


@pytest.mark.parametrize("seed", range(20))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass_and_has_no_bias(seed):
    rng = np.random.default_rng(seed)
    attempts, rate = int(rng.integers(1, 10)), rng.random()
    k, outcomes = int(rng.integers(1, attempts + 1)), rng.random(attempts) < rate
    share = np.mean([any(subset) for subset in combinations(outcomes, k)])
    assert pass_at_k(attempts, int(outcomes.sum()), k) == pytest.approx(share)
    expected = sum(binom.pmf(c, attempts, rate) * pass_at_k(attempts, c, k) for c in range(attempts + 1))
    assert expected == pytest.approx(1 - (1 - rate) ** k)


@pytest.mark.parametrize("seed", range(10))
def test_a_reports_figures_agree_with_each_other(seed):
    rng = np.random.default_rng(seed)
    rewards = rng.choice([0, 1, None], (rng.integers(1, 12), 4), p=[0.5, 0.4, 0.1]).tolist()
    summary = report(results("a", rewards, metadata=lambda n: {"category": n % 3}))
    assert summary.pass_at_k[1] == pytest.approx(summary.mean)
    strict = summary.pass_at_k_errors_as_zero
    assert strict[1] == pytest.approx(summary.mean_errors_as_zero)
    assert strict[4] == pytest.approx(np.mean([1 in attempts for attempts in rewards]))
    assert all(list(rates.values()) == sorted(rates.values()) for rates in (strict, summary.pass_at_k))
    for groups in (summary.breakdown["category"], summary.breakdown["stop"]):
        for count in ("attempts", "passed", "errors"):
            assert sum(getattr(group, count) for group in groups.values()) == getattr(summary, count)


def test_pass_at_k_with_errors_and_partial_credit():
    summary = report(results("a", [[1, None, 0], [0.9, 0.9, 0.9], [None] * 3]))
    assert summary.pass_at_k == {1: 0.25, 2: 0.5}
    assert summary.pass_at_k_errors_as_zero == pytest.approx({1: 1 / 9, 2: 2 / 9, 3: 1 / 3})


def test_the_breakdown_has_the_metadata_that_groups_tasks():
    def metadata(n):
        tags = ["all", "all", *["odd"] * (n % 2)]
        return {"family": f"f{n}", "id": n, "tags": tags, "stop": True, "table": {"a": 1}, "essay": "x" * 999}

    breakdown = report(results("a", [[n % 2] for n in range(20)], metadata=metadata)).breakdown
    assert list(breakdown) == ["family", "metadata.stop", "tags", "stop"]
    assert {tag: (each.attempts, each.mean) for tag, each in breakdown["tags"].items()} == {
        "all": (20, 0.5),
        "odd": (10, 1),
    }
    assert {stop: each.mean for stop, each in breakdown["stop"].items()} == {"x": 1, "y": 0}
