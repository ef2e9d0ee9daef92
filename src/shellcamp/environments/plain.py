"""The parts of an environment that a user's own mostly has no use for."""

from collections.abc import Sequence

from shellcamp.core.errors import InputError
from shellcamp.core.records import Result, Tool
from shellcamp.core.task import Task


class PlainEnvironment:
    """Add `tools`, `call` and `grade`, and name the class as `rollout.environment`."""

    tools: Sequence[Tool] = ()
    warnings: Sequence[str] = ()

    def __init__(self, task: Task) -> None:
        self.task, self.instruction = task, task.instruction

    async def start(self) -> None:
        pass

    async def solve(self) -> Result:
        raise InputError(
            f"{type(self).__name__} has no reference solution; add `solve`, or use another agent"
        )

    async def close(self) -> None:
        pass
