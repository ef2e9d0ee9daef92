"""The user's own environments. Where the code agent works on one, it gets a sandbox for its session."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial

from shellcamp.core.errors import InputError
from shellcamp.core.plugins import build_object, load_object
from shellcamp.core.protocols import Environment, EnvironmentFactory, Sandbox
from shellcamp.core.records import Result, Tool
from shellcamp.core.task import SESSION_CONTAINER, Task
from shellcamp.environments.maker import EnvironmentMaker, Environments
from shellcamp.environments.session.environment import SessionEnvironment
from shellcamp.recipe import Recipe


class OwnEnvironments(EnvironmentMaker):
    """Makes the environments that `rollout.environment` names."""

    def __init__(self, recipe: Recipe, with_python: Collection[str]) -> None:
        """The user's callable gets the `recipe`. `with_python` has the kinds whose agent runs Python."""
        self._sandbox_settings, self._with_python = recipe.sandbox, with_python
        key, reference = "rollout.environment", recipe.rollout.environment
        self._make: EnvironmentFactory = load_object(key, reference)
        if not (isinstance(self._make, type) and issubclass(self._make, PlainEnvironment)):
            self._make = build_object(key, reference, recipe)

    def __call__(self, task: Task) -> Environment:
        environment = self._make(task)
        if task.kind not in self._with_python:
            return environment
        return SessionEnvironment(environment, task, partial(self._sandbox, task))

    @cached_property
    def _sandboxes(self) -> Environments:
        return Environments(self._sandbox_settings)

    async def _sandbox(self, task: Task) -> Sandbox:
        bare = task.model_copy(update={"container": SESSION_CONTAINER, "steps": ()})
        return await self._sandboxes.sandbox(bare, SESSION_CONTAINER)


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
