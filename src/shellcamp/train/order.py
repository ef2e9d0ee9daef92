"""The order in which RL meets its tasks. It depends on the seed and on rewards, never on timing.

There is no shuffled list that is read from the front. The order is an endless row of positions, and the task
at any position can be computed by itself. So steps may ask in any order, and a resumed run finds its place.

A group is the rollouts on one task whose rewards are compared. It has *signal* if those rewards differ, since
only then does it give a gradient. A family is the variants of one problem.
"""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, chain, count

from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Task
from shellcamp.tasks.selection import interleave
from shellcamp.train.difficulty import Feature, chances_of_signal, features_of

_SHARPNESS = 3
"""A task is drawn in proportion to this power of its chance of a group with signal."""
_LOWEST_CHANCE = 0.15
"""Every task counts as having at least this chance, since the policy changes."""
_CACHED_EPOCHS_PER_SET = 4


@dataclass(frozen=True)
class WeightedSet:
    """A set of training tasks. Its share of the groups follows from its weight, whatever its size."""

    tasks: Sequence[Task]
    weight: float = 1


class TaskOrder:
    """Gives each position to one of the sets by their weights, and then to a task of that set."""

    def __init__(self, sets: Sequence[WeightedSet], seed: int) -> None:
        self._sets = [sorted(task_set.tasks, key=lambda task: task.name) for task_set in sets]
        self._seed = seed
        self._draws = heapq.merge(
            *(self._draws_of(set_index, task_set.weight) for set_index, task_set in enumerate(sets))
        )
        self._located: list[tuple[int, int]] = []
        self._epoch = lru_cache(_CACHED_EPOCHS_PER_SET * len(sets))(self._shuffle)

    def evenly(self, position: int) -> Task:
        """Return the task at a position, in the order in which each task of a set comes once in an epoch."""
        set_index, draw = self._locate(position)
        epoch, index = divmod(draw, len(self._sets[set_index]))
        return self._epoch(set_index, epoch)[index]

    def by_signal(self, rates: Iterable[tuple[str, float]]) -> Callable[[int], Task]:
        """Return a function that draws a position's task, and favours those likely to give signal.

        `rates` has the task's name and the pass rate of each past group, oldest first.
        """
        chances = chances_of_signal(self._features, rates)
        cumulative = [
            list(accumulate(max(_LOWEST_CHANCE, chances[task.name]) ** _SHARPNESS for task in tasks))
            for tasks in self._sets
        ]

        def task_at(position: int) -> Task:
            set_index, _ = self._locate(position)
            rng = random.Random(derive_seed(self._seed, "signal", position))
            return rng.choices(self._sets[set_index], cum_weights=cumulative[set_index])[0]

        return task_at

    @cached_property
    def _features(self) -> dict[str, list[Feature]]:
        return features_of(list(chain.from_iterable(self._sets)))

    def _draws_of(self, set_index: int, weight: float) -> Iterator[tuple[float, int, int]]:
        """Yield a set's draws as (time, set index, draw). Merged by time, all sets' draws are the positions.

        Draw N falls at a random time between N / weight and (N + 1) / weight, so the mix is even throughout.
        """
        rng = random.Random(derive_seed(self._seed, "mix", set_index))
        for draw in count():
            yield (draw + rng.random()) / weight, set_index, draw

    def _locate(self, position: int) -> tuple[int, int]:
        """Return the index of the set that has this position, and how many positions that set had before."""
        while len(self._located) <= position:
            _, set_index, draw = next(self._draws)
            self._located.append((set_index, draw))
        return self._located[position]

    def _shuffle(self, set_index: int, epoch: int) -> Sequence[Task]:
        """Return a set's tasks in the order of one epoch, with the families spread evenly."""
        return interleave(self._sets[set_index], derive_seed(self._seed, "rl", epoch))
