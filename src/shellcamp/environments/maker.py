"""Check that tasks can run here, build their images, and make an environment for each rollout.

A task that cannot run is *refused*: it stays in its set, with the reason in `task.refusal`. A container whose
image is ready is described by a *spec* (`SandboxSpec`), from which any number of sandboxes can start.
"""

import asyncio
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.protocols import Environment, Progress, Sandbox
from shellcamp.core.task import SESSION_CONTAINER, Container, Task
from shellcamp.environments.kind import all_kinds, kind_of, offers
from shellcamp.environments.session.environment import SessionEnvironment
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.backend import Backend, check_hidden
from shellcamp.sandbox.base import SandboxSpec
from shellcamp.sandbox.images import builder
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.kit import Kit
from shellcamp.sandbox.images.substitutes import substitute_for
from shellcamp.sandbox.native.sandbox import refusals_on_any_host

_REMOTE_SESSION = Task(
    name="session", family="", digest="", instruction="", path=Path("openenv:"), container=SESSION_CONTAINER
)
"""A placeholder task, under which all tasks on a server share the spec of one sandbox.

They need that sandbox only to run the code agent's Python.
"""
_HOST_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
"""Matches `${NAME}` and `${NAME:-default}`. Harbor's task format requires it to be the whole value."""
_QUIET_SECONDS = 2
"""No progress is shown for this long, so that a run whose images are all cached shows none."""


def refused(task: Task, reason: object) -> Task:
    """Return a copy of the task that is refused for this reason. The refusal starts with the task's path."""
    refusal = str(reason)
    if not refusal.startswith(str(task.path)):
        refusal = f"{task.path}: {refusal}"
    return task.model_copy(update={"refusal": refusal})


def refusals_among(tasks: Sequence[Task]) -> list[str]:
    """Return the refusals of the tasks that cannot run. Raise InputError if that is all of them."""
    refusals = [task.refusal for task in tasks if task.refusal]
    if len(refusals) == len(tasks):
        message = refusals[0]
        if len(tasks) > 1:
            message += f" (none of the {len(tasks)} tasks can run)"
        raise InputError(message)
    return refusals


def _expand_host_variables(env: Mapping[str, str], allowed: Collection[str]) -> dict[str, str]:
    """Fill in each `${NAME}` of a task's env table. Only `allowed` names get the host's value."""
    expanded = dict(env)
    for key, value in env.items():
        template = _HOST_VARIABLE.fullmatch(value)
        if not template:
            continue
        name, default = template.groups()
        found = os.environ.get(name, default) if name in allowed else default
        if found is None:
            fix = f"set {name} on this host" if name in allowed else f"pass --allow-env {name} to give it"
            raise InputError(f"env.{key} = {value!r} asks for a variable of the host; {fix}")
        expanded[key] = found
    return expanded


def _variable_refusals(task: Task, settings: SandboxSettings) -> list[str]:
    """Return the reason to refuse a task that asks for a variable of the host which it cannot get."""
    tables = [container.env for container in task.containers]
    tables += [step.verifier.env for step in task.steps]
    try:
        for env in tables:
            _expand_host_variables(env, settings.allow_env)
    except InputError as error:
        return [str(error)]
    return []


def _refused_if_any(task: Task, reasons: list[str]) -> Task:
    return refused(task, "; ".join(dict.fromkeys(reasons))) if reasons else task


def checked_for_anywhere(task: Task, settings: SandboxSettings) -> Task:
    """Return the task, with a `refusal` if no machine could run it.

    Use this for a task that will run on another machine, where this host's abilities do not matter.
    """
    if task.refusal or kind_of(task).on_server:
        return task
    reasons: list[str] = []
    if settings.backend == "native":
        for container in task.containers:
            reasons += refusals_on_any_host(container)
    for name in task.images:
        reference = substitute_for(name, settings.images)
        if reference and reference != "host":
            try:  # A root file system that contains the task would show its tests to the agent.
                check_hidden(task.path, Image(layers={"/": (str(Path(reference).expanduser().resolve()),)}))
            except InputError as error:
                reasons.append(str(error))
    return _refused_if_any(task, reasons + _variable_refusals(task, settings))


def built(tasks: Sequence[Task], prepare: Callable[[Task], Future[Any]], progress: Progress) -> list[Task]:
    """Start the tasks' builds with `prepare`, and wait for all of them.

    A task whose build raises InputError comes back refused.
    """
    builds = {index: prepare(task) for index, task in enumerate(tasks) if not task.refusal}
    admitted = list(tasks)
    began = time.monotonic()
    for done, (index, future) in enumerate(builds.items(), 1):
        try:
            future.result()
        except InputError as error:
            admitted[index] = refused(admitted[index], error)
        if time.monotonic() > began + _QUIET_SECONDS:
            progress("images", done, len(builds))
    return admitted


class EnvironmentMaker(ABC):
    """Gives tasks their environments on this machine. The defaults suit a maker that needs no images."""

    @abstractmethod
    def __call__(self, task: Task) -> Environment:
        """Make the environment of one rollout."""

    def checked(self, task: Task) -> Task:
        """Return the task, with a `refusal` if it cannot run here. Nothing is built."""
        return task

    def admit(self, tasks: Sequence[Task], *, build: bool, progress: Progress) -> list[Task]:
        """Check the tasks, and with `build` wait for their images. Those that fail come back refused.

        The result has every task, in the same order. `progress` is told how many builds have finished.
        """
        return list(tasks)

    def prepare(self, task: Task) -> Future[list[SandboxSpec]]:
        """Start to pull or build the task's images. The result has a spec for each of its containers."""
        nothing: Future[list[SandboxSpec]] = Future()
        nothing.set_result([])
        return nothing

    async def ready(self, task: Task) -> Task:
        """Wait for the task's images. If they cannot be had, it comes back refused."""
        return task

    def close(self) -> None:  # noqa: B027
        """Give up the builds that nothing waits for any more."""


class Environments(EnvironmentMaker):
    """The `EnvironmentMaker` for the built-in kinds. It builds their images a few at a time.

    Each kind of task has an `Opener`, which makes its environments. The openers get their sandboxes from
    this object, through the protocol `Sandboxes`. Both of those are in `kind.py`.
    """

    def __init__(
        self,
        settings: SandboxSettings,
        reward_key: str = "",
        *,
        look_only: bool = False,
        kits: Sequence[Kit] = (),
    ) -> None:
        """`reward_key` names the verifier's score that is the reward. With `look_only`, nothing is built.

        `kits` are the Python packages that outside agents bring into a task's sandbox.
        """
        self.settings = settings
        self.reward_key = reward_key
        self.look_only = look_only
        self.kits = kits
        self.backend = Backend(settings, look_only=look_only)
        self._builds = ThreadPoolExecutor(settings.builds or builder.builds_for_host(), "shellcamp-build")
        self._specs: dict[Path, Future[list[SandboxSpec]]] = {}
        self._openers = {name: kind.opener(self) for name, kind in all_kinds().items()}

    def __call__(self, task: Task) -> Environment:
        environment = self._openers[task.kind].open(task)
        if offers(task, "sandbox"):  # The code agent's Python runs in the task's own sandbox.
            return environment
        owner = _REMOTE_SESSION if kind_of(task).on_server else task
        return SessionEnvironment(environment, task, lambda: self.sandbox(owner, owner.container))

    def expand(self, env: Mapping[str, str]) -> dict[str, str]:
        return _expand_host_variables(env, self.settings.allow_env)

    def admit(self, tasks: Sequence[Task], *, build: bool, progress: Progress) -> list[Task]:
        admitted = [self.checked(task) for task in tasks]
        if not build:
            return admitted
        for name, opener in self._openers.items():
            opener.check_reachable([task for task in admitted if task.kind == name and not task.refusal])
        return built(admitted, self.prepare, progress)

    def checked(self, task: Task) -> Task:
        if task.refusal or kind_of(task).on_server:
            return task
        users: list[str | None] = []
        for step in task.steps:
            users += [step.agent.user, step.verifier.user]
        reasons: list[str] = []
        for container in task.containers:
            reasons += self.backend.refusals(container, users)
        reasons += self._openers[task.kind].refusals(task)
        return _refused_if_any(task, reasons + _variable_refusals(task, self.settings))

    def prepare(self, task: Task) -> Future[list[SandboxSpec]]:
        """Start to pull or build the task's images, or return the future of an earlier call.

        The work is repeated only if the images have been pruned since, or if it failed through the host's
        fault.
        """
        if kind_of(task).on_server:
            return super().prepare(task)
        known = self._specs.get(task.path)
        if known is None or (known.done() and not _is_reusable(known)):
            known = self._specs[task.path] = self._builds.submit(self._prepare, task)
        return known

    def _prepare(self, task: Task) -> list[SandboxSpec]:
        specs = [
            self.backend.prepare(container.model_copy(update={"env": self.expand(container.env)}))
            for container in task.containers
        ]
        specs = self._openers[task.kind].prepare(task, specs)
        check_hidden(task.path, specs[0].image)
        return specs

    async def _await_specs(self, task: Task) -> list[SandboxSpec]:
        future = self.prepare(task)
        if future.done():
            return future.result()
        # Other rollouts wait for the same build, so cancelling this rollout must not cancel the build.
        return await asyncio.shield(asyncio.wrap_future(future))

    async def ready(self, task: Task) -> Task:
        try:
            # A fault of the host is left to the rollout, which meets it again and records it as an error.
            with suppress(SandboxError, OSError):
                await self._await_specs(task)
        except InputError as error:
            return refused(task, error)
        return task

    async def sandbox(self, task: Task, container: Container) -> Sandbox:
        specs = await self._await_specs(task)
        return self.backend.make(specs[task.containers.index(container)])

    def close(self) -> None:
        for opener in self._openers.values():
            opener.close()
        self._builds.shutdown(wait=False, cancel_futures=True)
        while not all(future.done() for future in self._specs.values()):
            builder.interrupt()
            time.sleep(0.05)


def _is_reusable(future: Future[list[SandboxSpec]]) -> bool:
    """Tell whether a finished build would end the same way again, and its images are still cached."""
    if error := future.exception():
        return isinstance(error, InputError)
    return all(image.is_kept() for spec in future.result() for image in spec.images)
