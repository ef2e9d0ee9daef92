"""The order in which training meets its tasks. It depends on the seed and on rewards, never on timing."""

import heapq
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, count
from statistics import fmean

from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Task
from shellcamp.tasks.selection import interleave

_FLOOR = 0.05  # Every task keeps this chance, relative to the best, since the policy changes.
_RECENT = 16


@dataclass(frozen=True)
class WeightedSet:
    tasks: Sequence[Task]
    weight: float = 1


class TaskOrder:
    """An endless row of places. Each belongs to a set, and the sets get them by weight."""

    def __init__(self, sets: Sequence[WeightedSet], seed: int) -> None:
        self._sets = [sorted(each.tasks, key=lambda task: task.name) for each in sets]
        self._seed = seed
        self._turns = heapq.merge(*(self._turns_of(n, each.weight) for n, each in enumerate(sets)))
        self._places: list[tuple[int, int]] = []
        self._epoch = lru_cache(4 * len(sets))(
            lambda number, epoch: interleave(self._sets[number], derive_seed(seed, "rl", epoch))
        )

    def _turns_of(self, number: int, weight: float) -> Iterator[tuple[float, int, int]]:
        rng = random.Random(derive_seed(self._seed, "mix", number))
        return (((index + rng.random()) / weight, number, index) for index in count())

    def _locate(self, place: int) -> tuple[int, int]:
        """The place's set, and how many places that set had before."""
        while len(self._places) <= place:
            self._places.append(next(self._turns)[1:])
        return self._places[place]

    def evenly(self, place: int) -> Task:
        """Each task of a set once, before any comes again."""
        number, index = self._locate(place)
        epoch, index = divmod(index, len(self._sets[number]))
        return self._epoch(number, epoch)[index]

    def by_signal(self, rates: Iterable[tuple[str, float]], group_size: int) -> Callable[[int], Task]:
        """Tasks drawn by their chance of a mixed group. `rates` has past groups' pass rates, oldest first.

        A task that has not been tried counts as its family's recent groups did.
        """

        def chance(rate: float) -> float:
            return 1 - rate**group_size - (1 - rate) ** group_size

        family_of = {task.name: task.family for tasks in self._sets for task in tasks}
        known: dict[str, float] = {}
        families: dict[str, deque[float]] = defaultdict(lambda: deque([1.0], _RECENT))
        for name, rate in rates:
            known[name] = (known.get(name, rate) + rate) / 2
            families[family_of.get(name, "")].append(chance(rate))
        untried = {family: fmean(families[family]) for family in set(family_of.values())}
        totals = [
            list(
                accumulate(
                    max(_FLOOR, chance(known[task.name]) if task.name in known else untried[task.family])
                    for task in tasks
                )
            )
            for tasks in self._sets
        ]

        def draw(place: int) -> Task:
            number, _ = self._locate(place)
            rng = random.Random(derive_seed(self._seed, "signal", place))
            return rng.choices(self._sets[number], cum_weights=totals[number])[0]

        return draw
