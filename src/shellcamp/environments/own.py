"""Environments that the user writes, and names in a recipe as `rollout.environment`."""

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


class PlainEnvironment:
    """A base class for your own `Environment`, with defaults for the parts that most do not need.

    Add `tools`, `call` and `grade`, and name the class as `rollout.environment`.
    """

    tools: Sequence[Tool] = ()
    warnings: Sequence[str] = ()

    def __init__(self, task: Task) -> None:
        self.task = task
        self.instruction = task.instruction

    async def start(self) -> None:
        pass

    async def solve(self) -> Result:
        raise InputError(
            f"{type(self).__name__} has no reference solution; add `solve`, or use another agent"
        )

    async def close(self) -> None:
        pass


class OwnEnvironments(EnvironmentMaker):
    """The `EnvironmentMaker` for the environments that `rollout.environment` names.

    Where the agent runs Python, each environment also gets a sandbox for that session.
    """

    def __init__(self, recipe: Recipe, with_python: Collection[str]) -> None:
        """Load the class or the function that `rollout.environment` names.

        Unless it is a `PlainEnvironment` class, it is called with `recipe` and returns the factory.
        `with_python` names the kinds of task whose agent runs Python, such as "question".
        """
        self._sandbox_settings = recipe.sandbox
        self._with_python = with_python
        key = "rollout.environment"
        self._make: EnvironmentFactory = load_object(key, recipe.rollout.environment)
        # A PlainEnvironment class is the factory itself. Any other callable returns the factory.
        if not (isinstance(self._make, type) and issubclass(self._make, PlainEnvironment)):
            self._make = build_object(key, recipe.rollout.environment, recipe)

    def __call__(self, task: Task) -> Environment:
        environment = self._make(task)
        if task.kind not in self._with_python:
            return environment
        return SessionEnvironment(environment, task, partial(self._session_sandbox, task))

    @cached_property
    def _sandboxes(self) -> Environments:
        return Environments(self._sandbox_settings)

    async def _session_sandbox(self, task: Task) -> Sandbox:
        """Make a sandbox with only a Python in it, whatever image the task names."""
        bare = task.model_copy(update={"container": SESSION_CONTAINER, "steps": ()})
        return await self._sandboxes.sandbox(bare, SESSION_CONTAINER)
