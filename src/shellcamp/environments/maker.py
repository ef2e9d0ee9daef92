"""Check that tasks can run here, build their images, and make an environment for each rollout."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.protocols import Environment, Progress, Sandbox
from shellcamp.core.task import SESSION_CONTAINER, Container, Task
from shellcamp.environments import host_variables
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

_SESSION = Task(
    name="session", family="", digest="", instruction="", path=Path("openenv:"), container=SESSION_CONTAINER
)
"""Stands for all remote tasks. Only the code agent needs a sandbox for them."""


def refused(task: Task, reason: object) -> Task:
    text = str(reason)
    return task.model_copy(
        update={"refusal": text if text.startswith(str(task.path)) else f"{task.path}: {text}"}
    )


def refusals_among(tasks: Sequence[Task]) -> list[str]:
    """Raises InputError if no task can run."""
    refusals = [task.refusal for task in tasks if task.refusal]
    if len(refusals) == len(tasks):
        raise InputError(refusals[0] + f" (none of the {len(tasks)} tasks can run)" * (len(tasks) > 1))
    return refusals


def _checked(task: Task, settings: SandboxSettings, reasons: list[str]) -> Task:
    try:
        for env in [each.env for each in task.containers] + [step.verifier.env for step in task.steps]:
            host_variables.expand(env, settings.allow_env)
    except InputError as error:
        reasons.append(str(error))
    return refused(task, "; ".join(dict.fromkeys(reasons))) if reasons else task


def checked_for_anywhere(task: Task, settings: SandboxSettings) -> Task:
    """What can be told of a task that will run on another machine."""
    if task.refusal or kind_of(task).on_server:
        return task
    containers = task.containers if settings.backend == "native" else []
    reasons = [reason for each in containers for reason in refusals_on_any_host(each)]
    for name in task.images:
        reference = substitute_for(name, settings.images)
        if reference and reference != "host":
            try:  # The folder would take the task with it.
                check_hidden(task.path, Image(layers={"/": (str(Path(reference).expanduser().resolve()),)}))
            except InputError as error:
                reasons.append(str(error))
    return _checked(task, settings, reasons)


def built(tasks: Sequence[Task], prepare: Callable[[Task], Future[Any]], progress: Progress) -> list[Task]:
    """Waits for their images. One whose future raises InputError comes back refused."""
    work = {index: prepare(task) for index, task in enumerate(tasks) if not task.refusal}
    admitted, began = list(tasks), time.monotonic()
    for done, (index, future) in enumerate(work.items(), 1):
        try:
            future.result()
        except InputError as error:
            admitted[index] = refused(admitted[index], error)
        if time.monotonic() > began + 2:  # Not for images that were all cached.
            progress("images", done, len(work))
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
        """Check the tasks, and with `build` wait for their images. Those that fail come back refused."""
        return list(tasks)

    def prepare(self, task: Task) -> Future[list[SandboxSpec]]:
        """Start on the task's images. The result has a spec for each of its containers."""
        nothing: Future[list[SandboxSpec]] = Future()
        nothing.set_result([])
        return nothing

    async def ready(self, task: Task) -> Task:
        """Wait for the task's images. If they cannot be had, it comes back refused."""
        return task

    def close(self) -> None:  # noqa: B027
        """Give up the builds that nothing waits for any more."""


class Environments(EnvironmentMaker):
    """Makes the built-in environments of a run, and builds their images a few at a time."""

    def __init__(
        self,
        settings: SandboxSettings,
        reward_key: str = "",
        *,
        look_only: bool = False,
        kits: Sequence[Kit] = (),
    ) -> None:
        """The arguments are explained in `Sandboxes`, which is how each kind's opener sees this object."""
        self.settings, self.reward_key, self.look_only, self.kits = settings, reward_key, look_only, kits
        self.backend = Backend(settings, look_only=look_only)
        self._builds = ThreadPoolExecutor(settings.builds, "shellcamp-build")
        self._specs: dict[Path, Future[list[SandboxSpec]]] = {}
        self._openers = {name: kind.opener(self) for name, kind in all_kinds().items()}

    def __call__(self, task: Task) -> Environment:
        environment = self._openers[task.kind].open(task)
        if offers(task, "sandbox"):  # The code agent's Python runs there.
            return environment
        owner = _SESSION if kind_of(task).on_server else task
        return SessionEnvironment(environment, task, lambda: self.sandbox(owner, owner.container))

    def expand(self, env: Mapping[str, str]) -> dict[str, str]:
        return host_variables.expand(env, self.settings.allow_env)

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
        users = [phase.user for step in task.steps for phase in (step.agent, step.verifier)]
        reasons = [reason for each in task.containers for reason in self.backend.refusals(each, users)]
        reasons += self._openers[task.kind].refusals(task)
        return _checked(task, self.settings, reasons)

    def prepare(self, task: Task) -> Future[list[SandboxSpec]]:
        """The specs are made once, unless their images were pruned since or the host failed."""
        if kind_of(task).on_server:
            return super().prepare(task)
        known = self._specs.get(task.path)
        if known is None or (known.done() and not _still_holds(known)):
            known = self._specs[task.path] = self._builds.submit(self._prepare, task)
        return known

    def _prepare(self, task: Task) -> list[SandboxSpec]:
        specs = [
            self.backend.prepare(each.model_copy(update={"env": self.expand(each.env)}))
            for each in task.containers
        ]
        specs = self._openers[task.kind].prepare(task, specs)
        check_hidden(task.path, specs[0].image)
        return specs

    async def _await_specs(self, task: Task) -> list[SandboxSpec]:
        future = self.prepare(task)
        return future.result() if future.done() else await asyncio.shield(asyncio.wrap_future(future))

    async def ready(self, task: Task) -> Task:
        try:
            with suppress(SandboxError, OSError):  # The rollout meets it again, and records it.
                await self._await_specs(task)
        except InputError as error:
            return refused(task, error)
        return task

    async def sandbox(self, task: Task, container: Container) -> Sandbox:
        return self.backend.make((await self._await_specs(task))[task.containers.index(container)])

    def close(self) -> None:
        for opener in self._openers.values():
            opener.close()
        self._builds.shutdown(wait=False, cancel_futures=True)
        while not all(future.done() for future in self._specs.values()):
            builder.interrupt()
            time.sleep(0.05)


def _still_holds(future: Future[list[SandboxSpec]]) -> bool:
    if error := future.exception():
        return isinstance(error, InputError)
    return all(image.is_kept() for spec in future.result() for image in spec.images)
