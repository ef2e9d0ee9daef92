"""RL draws its tasks by their sets' weights and by their signal."""

from collections import Counter
from pathlib import Path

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
    for task_at in (order.evenly, order.by_signal([("small0", 0), ("small1", 1), ("small2", 0)], 8)):
        assert Counter(task_at(place).family for place in range(360)) == {"big": 90, "small": 270}
    assert set(Counter(order.evenly(place).name for place in range(360)).values()) == {1, 90}


def test_tasks_are_drawn_by_their_chance_of_a_mixed_group():
    tasks = [*tasks_of("easy", 50), *tasks_of("hard", 50), *tasks_of("apt", 50)]
    rates = [
        (f"{name}{n}", rate) for name, rate in (("easy", 1), ("hard", 0), ("apt", 0.4)) for n in range(20)
    ]
    task_at = TaskOrder([WeightedSet(tasks)], 0).by_signal([*rates, ("hard0", 0.5)], 8)
    drawn = Counter(task_at(place).name for place in range(4000))
    assert sum(count for name, count in drawn.items() if name.startswith("apt")) > 0.8 * 4000
    assert drawn["hard0"] > 4 * drawn["hard1"] and any(name.startswith("easy") for name in drawn)
