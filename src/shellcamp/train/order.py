"""The order in which training meets its tasks."""

import random
from collections import defaultdict
from collections.abc import Sequence

from shellcamp.core.records import Task
from shellcamp.core.seeds import derive_seed


def interleave(tasks: Sequence[Task], seed: int) -> list[Task]:
    """Shuffled so that each family is spread evenly, and any stretch holds a fair mix."""
    rng = random.Random(seed)
    families: dict[str, list[Task]] = defaultdict(list)
    for task in sorted(tasks, key=lambda task: task.name):
        families[task.family].append(task)
    placed = []
    for members in families.values():
        rng.shuffle(members)
        placed += [((index + rng.random()) / len(members), task) for index, task in enumerate(members)]
    return [task for _, task in sorted(placed, key=lambda pair: pair[0])]


class TaskOrder:
    """Endless, and a function of the seed alone, so a resumed run needs only its place."""

    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        self._tasks, self._seed = tasks, seed
        self._epoch, self._order = -1, list(tasks)

    def __getitem__(self, place: int) -> Task:
        epoch, index = divmod(place, len(self._tasks))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, interleave(self._tasks, derive_seed(self._seed, "rl", epoch))
        return self._order[index]
