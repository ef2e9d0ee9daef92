"""The order in which RL meets its tasks. It depends on the seed and on rewards, never on timing.

There is no shuffled list that is read from the front. The order is an endless row of positions, and the task
at any position can be computed by itself. So steps may ask in any order, and a resumed run finds its place.

A group is the rollouts on one task whose rewards are compared. It has *signal* if those rewards differ, since
only then does it give a gradient. A family is the variants of one problem.
"""

import heapq
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, count
from statistics import fmean

from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Task
from shellcamp.tasks.selection import interleave

_LOWEST_CHANCE = 0.05
"""Every task counts as having at least this chance of a group with signal, since the policy changes."""
_RECENT_GROUPS = 16
"""The number of a family's latest groups from which the chance of its untried tasks is estimated."""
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

    def by_signal(self, rates: Iterable[tuple[str, float]], group_size: int) -> Callable[[int], Task]:
        """Return a function that draws a position's task in proportion to its chance of a group with signal.

        `rates` has the task's name and the pass rate of each past group, oldest first.
        """
        chances = self._chances_of_signal(rates, group_size)
        cumulative = [list(accumulate(set_chances)) for set_chances in chances]

        def task_at(position: int) -> Task:
            set_index, _ = self._locate(position)
            rng = random.Random(derive_seed(self._seed, "signal", position))
            return rng.choices(self._sets[set_index], cum_weights=cumulative[set_index])[0]

        return task_at

    def _chances_of_signal(self, rates: Iterable[tuple[str, float]], group_size: int) -> list[list[float]]:
        """Estimate, for each task of each set, the chance that a group on it both passes and fails.

        A task's pass rate is a moving average, in which each new group gets half the weight. A task that has
        not been tried counts as its family's recent groups did.
        """

        def chance_at(rate: float) -> float:
            return 1 - rate**group_size - (1 - rate) ** group_size

        family_of = {task.name: task.family for task in chain.from_iterable(self._sets)}
        pass_rates: dict[str, float] = {}
        # Each family starts with one chance of 1, so that an untried family is tried soon.
        recent: dict[str, deque[float]] = defaultdict(lambda: deque([1.0], maxlen=_RECENT_GROUPS))
        for name, rate in rates:
            pass_rates[name] = (pass_rates.get(name, rate) + rate) / 2
            recent[family_of.get(name, "")].append(chance_at(rate))
        untried = {family: fmean(recent[family]) for family in set(family_of.values())}

        def chance_of(task: Task) -> float:
            chance = chance_at(pass_rates[task.name]) if task.name in pass_rates else untried[task.family]
            return max(_LOWEST_CHANCE, chance)

        return [list(map(chance_of, tasks)) for tasks in self._sets]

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
