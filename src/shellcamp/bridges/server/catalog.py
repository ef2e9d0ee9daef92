"""The tasks on offer, and what a client may know of them."""

import itertools
from collections.abc import Sequence

from shellcamp.bridges.server.messages import Json, Refusal, Reset
from shellcamp.core.errors import suggest
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of

NAME, SPLIT = "shellcamp", "all"


class Catalog:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.rows = [_row(index, task) for index, task in enumerate(tasks)]
        self._named = {task.name: task for task in tasks}
        self._folders: dict[str, list[Task]] = {}
        """A client may know a task by its folder, and not as `organisation/name`."""
        for task in tasks:
            if kind_of(task).has_folder:
                self._folders.setdefault(task.path.name, []).append(task)
        self._runnable = [task for task in tasks if not task.refusal]
        self._turns = itertools.cycle(self._runnable)

    def choose(self, reset: Reset) -> Task:
        if (name := reset.task_name if reset.task_id is None else str(reset.task_id)) is not None:
            return self._by_name(name)
        if reset.index is not None:
            return self.tasks[self.checked(reset.index)]
        return next(self._turns) if reset.seed is None else self._runnable[reset.seed % len(self._runnable)]

    def checked(self, index: int) -> int:
        if not 0 <= index < len(self.tasks):
            raise Refusal("VALIDATION_ERROR", f"There is no task {index}; the last is {len(self.tasks) - 1}.")
        return index

    def _by_name(self, name: str) -> Task:
        if name in self._named:
            return self._named[name]
        if len(found := self._folders.get(name, [])) == 1:
            return found[0]
        hint = suggest(name[:200], self._named) if len(self.tasks) <= 20 else f"POST /{NAME}/tasks lists them"
        raise Refusal("VALIDATION_ERROR", f"There is no task {name[:200]!r}; {hint}")


def _row(index: int, task: Task) -> Json:
    """Metadata may hold the answer, and against a question's digest answers could be tried."""
    digest = task.digest if kind_of(task).true_answer(task) is None else ""
    shown = task.model_dump(include={"kind", "family", "instruction"})
    return {"task_id": task.name, "index": index, "digest": digest, **shown}
