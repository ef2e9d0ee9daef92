"""The tasks that `shellcamp serve` offers, and what a client may know of them.

A client starts an attempt at a task with the message `reset` of OpenEnv, a protocol for RL environments.
"""

import itertools
from collections.abc import Sequence

from shellcamp.bridges.server.messages import Json, RequestRefused, Reset
from shellcamp.core.errors import suggest
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of

NAME = "shellcamp"
"""The name of the server's only environment, in OpenEnv's routes."""
SPLIT = "all"
"""The name of the only split. OpenEnv lists tasks by split, as data sets have "train" and "test"."""
_MAX_TASKS_FOR_HINT = 20
_MAX_NAME_SHOWN = 200


class TaskCatalog:
    """The server's tasks, from which each reset chooses one."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.rows = [_public_row(index, task) for index, task in enumerate(tasks)]
        """What a client may know of each task."""
        self._by_name = {task.name: task for task in tasks}
        self._by_folder: dict[str, list[Task]] = {}
        """The tasks by their folder's name, which a client may give in place of `organisation/name`."""
        for task in tasks:
            if kind_of(task).has_folder:
                self._by_folder.setdefault(task.path.name, []).append(task)
        self._runnable = [task for task in tasks if not task.refusal]
        self._round_robin = itertools.cycle(self._runnable)
        """Yields the runnable tasks in turn, for the resets that choose none."""

    def choose(self, reset: Reset) -> Task:
        """Return the task that a reset chooses by name, index or seed, or else the next task in turn."""
        if reset.task_id is not None:
            return self._find(str(reset.task_id))
        if reset.task_name is not None:
            return self._find(reset.task_name)
        if reset.index is not None:
            self.check_index(reset.index)
            return self.tasks[reset.index]
        if reset.seed is not None:
            return self._runnable[reset.seed % len(self._runnable)]
        return next(self._round_robin)

    def check_index(self, index: int) -> None:
        """Refuse an index that no task has."""
        if not 0 <= index < len(self.tasks):
            raise RequestRefused(
                "VALIDATION_ERROR", f"There is no task {index}; the last is {len(self.tasks) - 1}."
            )

    def _find(self, name: str) -> Task:
        if name in self._by_name:
            return self._by_name[name]
        in_folder = self._by_folder.get(name, [])
        if len(in_folder) == 1:
            return in_folder[0]
        shown = name[:_MAX_NAME_SHOWN]
        if len(self.tasks) <= _MAX_TASKS_FOR_HINT:
            hint = suggest(shown, self._by_name)
        else:
            hint = f"POST /{NAME}/tasks lists them"
        raise RequestRefused("VALIDATION_ERROR", f"There is no task {shown!r}; {hint}")


def _public_row(index: int, task: Task) -> Json:
    """Return what a client may know of a task.

    The metadata is left out, since it may hold the answer. So is the digest of a task whose answer is known
    without running anything, since guesses could be tried against that digest.
    """
    digest = task.digest if kind_of(task).true_answer(task) is None else ""
    shown = task.model_dump(include={"kind", "family", "instruction"})
    return {"task_id": task.name, "index": index, "digest": digest, **shown}
