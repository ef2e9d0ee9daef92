"""RL draws its tasks by their sets' weights and by their signal."""

import math
import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from shellcamp import Task
from shellcamp.train.order import TaskOrder, WeightedSet


def tasks_of(family, count):
    return [
        Task(name=f"{family}{n}", family=family, digest="", instruction="", path=Path()) for n in range(count)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_sets_are_mixed_by_weight_whatever_their_size(seed):
    order = TaskOrder([WeightedSet(tasks_of("big", 90), 1), WeightedSet(tasks_of("small", 3), 3)], seed)
    for task_at in (order.evenly, order.by_signal([("small0", 0), ("small1", 1), ("small2", 0)])):
        assert Counter(task_at(place).family for place in range(360)) == {"big": 90, "small": 270}
    assert set(Counter(order.evenly(place).name for place in range(360)).values()) == {1, 90}


def test_tasks_are_drawn_by_their_chance_of_a_mixed_group():
    tasks = [*tasks_of("easy", 50), *tasks_of("hard", 50), *tasks_of("apt", 50)]
    rates = [
        (f"{name}{n}", rate) for name, rate in (("easy", 1), ("hard", 0), ("apt", 0.4)) for n in range(20)
    ]
    task_at = TaskOrder([WeightedSet(tasks)], 0).by_signal([*rates, ("hard0", 0.5)])
    drawn = Counter(task_at(place).name for place in range(4000))
    assert sum(count for name, count in drawn.items() if name.startswith("apt")) > 0.8 * 4000
    assert drawn["hard0"] > 4 * drawn["hard1"] and any(name.startswith("easy") for name in drawn)


def flat_share(tasks, chance_of_pass, *, by_signal, seed=0):
    """The share of flat groups of 8 in the second half of 40 steps of 12 groups, with a simulated model."""
    order, rng, rates = TaskOrder([WeightedSet(tasks)], seed), random.Random(seed), []
    for step in range(40):
        task_at = order.by_signal(rates) if by_signal else order.evenly
        for task in map(task_at, range(12 * step, 12 * step + 12)):
            rates.append((task.name, fmean(rng.random() < chance_of_pass[task.name] for _ in range(8))))
    return fmean(rate in (0, 1) for _, rate in rates[240:])


@pytest.mark.parametrize("shared", ["family", "labels"])
def test_tasks_that_are_met_once_are_judged_by_what_they_share(shared):
    rng = random.Random(0)
    difficulty = [rng.gauss(2, 6) for _ in range(40)]
    tasks, chance_of_pass = [], {}
    for number in range(1000):
        group = number % 40
        fields = {"family": f"f{group}"}
        if shared == "labels":
            fields = {"family": f"t{number}", "metadata": {"operations": [f"o{group}"], "id": number}}
        tasks.append(Task(name=f"t{number}", digest="", instruction="", path=Path(), **fields))
        chance_of_pass[f"t{number}"] = 1 / (1 + math.exp(difficulty[group] + rng.gauss(0, 1)))
    even = flat_share(tasks, chance_of_pass, by_signal=False)
    assert even > 0.6 and flat_share(tasks, chance_of_pass, by_signal=True) < 0.6 * even


def test_a_family_of_impossible_and_trivial_tasks_is_not_taken_for_one_within_reach():
    tasks = [*tasks_of("split", 200), *tasks_of("apt", 200)]
    rates = [(f"{name}{n}", rate) for n in range(20) for name, rate in (("split", n % 2), ("apt", 0.5))]
    task_at = TaskOrder([WeightedSet(tasks)], 0).by_signal(rates)
    assert Counter(task_at(place).family for place in range(1000))["apt"] > 900
