"""Makes an environment for each rollout, and holds what they share: images and controls."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.protocols import Environment, Progress, Sandbox
from shellcamp.core.records import Task
from shellcamp.core.task import SESSION_CONTAINER, Container, Step
from shellcamp.environments import host_variables
from shellcamp.environments.openenv.environment import OpenEnvEnvironment
from shellcamp.environments.openenv.http import check_reachable
from shellcamp.environments.openenv.seats import Servers
from shellcamp.environments.question.environment import QuestionEnvironment
from shellcamp.environments.session.environment import SessionEnvironment
from shellcamp.environments.shared import Control
from shellcamp.environments.terminal.environment import TerminalEnvironment
from shellcamp.environments.terminal.offline.layers import Layer, Layers
from shellcamp.environments.tools.environment import ToolEnvironment
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.backend import Backend, check_hidden
from shellcamp.sandbox.base import Spec
from shellcamp.sandbox.images import builder
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.kit import Kit, mounts
from shellcamp.sandbox.images.substitutes import substitute_for
from shellcamp.sandbox.native.sandbox import refusals_on_any_host

CONTROL_SECONDS = 60
_SESSION = Task(
    name="session", family="", digest="", instruction="", path=Path("openenv:"), container=SESSION_CONTAINER
)
"""Stands for all remote tasks. Only the code agent needs a sandbox for them."""


@dataclass
class _Latest:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    began: float = 0
    ended: float = 0
    outcome: Control | None = None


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
    if task.refusal or task.remote:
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


class Environments:
    def __init__(
        self,
        settings: SandboxSettings,
        reward_key: str = "",
        *,
        look_only: bool = False,
        kits: Sequence[Kit] = (),
    ) -> None:
        """`kits` are what outside agents bring into the sandboxes of terminal tasks."""
        self._kits = kits
        self.backend, self.reward_key = Backend(settings, look_only=look_only), reward_key
        self._settings = settings
        self._builds = ThreadPoolExecutor(settings.builds, "shellcamp-build")
        self._specs: dict[Path, Future[list[Spec]]] = {}
        self._controls: dict[tuple[Path, int], _Latest] = {}
        self._servers = Servers()
        self._layer_maker = Layers(self.backend, settings, look_only=look_only)
        self._layers: dict[tuple[Path, str], Layer] = {}

    def __call__(self, task: Task) -> Environment:
        if task.remote:
            remote = OpenEnvEnvironment(task.remote, self._servers)
            return SessionEnvironment(remote, task, lambda: self.sandbox(_SESSION, SESSION_CONTAINER))
        if task.kind == "question":
            return self._with_session(QuestionEnvironment(task), task)
        if task.kind == "tools":
            return self._with_session(ToolEnvironment(task, self), task)
        return TerminalEnvironment(task, self)

    def _with_session(self, environment: Environment, task: Task) -> Environment:
        return SessionEnvironment(environment, task, lambda: self.sandbox(task, task.container))

    def expand(self, env: Mapping[str, str]) -> dict[str, str]:
        return host_variables.expand(env, self._settings.allow_env)

    def admit(self, tasks: Sequence[Task], *, build: bool, progress: Progress) -> list[Task]:
        """Those that cannot run come back refused."""
        admitted = [self.checked(task) for task in tasks]
        if build:
            check_reachable(task.remote for task in admitted if task.remote and not task.refusal)
        return built(admitted, self.prepare, progress) if build else admitted

    def checked(self, task: Task) -> Task:
        if task.refusal or task.remote:
            return task
        users = [phase.user for step in task.steps for phase in (step.agent, step.verifier)]
        reasons = [reason for each in task.containers for reason in self.backend.refusals(each, users)]
        if self._settings.offline_verifiers and task.steps and self.backend.name.startswith("harbor:"):
            reasons.append("--offline-verifiers needs --sandbox native or docker")
        return _checked(task, self._settings, reasons)

    def prepare(self, task: Task) -> Future[list[Spec]]:
        """A Spec for each of its containers. Made once, unless pruned since or failed by the host."""
        if task.remote:
            nothing: Future[list[Spec]] = Future()
            nothing.set_result([])
            return nothing
        known = self._specs.get(task.path)
        if known is None or (known.done() and not _still_holds(known)):
            known = self._specs[task.path] = self._builds.submit(self._prepare, task)
        return known

    def _prepare(self, task: Task) -> list[Spec]:
        specs = [
            self.backend.prepare(each.model_copy(update={"env": self.expand(each.env)}))
            for each in task.containers
        ]
        for step in task.steps if self._settings.offline_verifiers else ():
            spec = specs[task.containers.index(step.separate or task.container)]
            layer = self._layer_maker.prepare(step, spec, self.expand(step.verifier.env))
            self._layers[task.path, step.name] = layer
        for kit in self._kits if task.kind == "terminal" else ():
            specs[0] = specs[0].showing(mounts(kit))
        check_hidden(task.path, specs[0].image)
        return specs

    async def _await_specs(self, task: Task) -> list[Spec]:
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

    def verifier_layer(self, task: Task, step: Step) -> Layer | None:
        return self._layers.get((task.path, step.name))

    async def untouched(self, task: Task, index: int, since: float | None = None) -> Control:
        control = self._controls.setdefault((task.path, index), _Latest())
        async with control.lock:
            expired = time.monotonic() >= control.ended + CONTROL_SECONDS
            if control.outcome is None or expired or control.began < (since or control.began):
                began, environment = time.monotonic(), TerminalEnvironment(task, self)
                try:
                    control.outcome = await environment.control(index)
                finally:
                    await environment.close()
                control.began, control.ended = began, time.monotonic()
            return control.outcome

    def close(self) -> None:
        """Give up the builds that nothing waits for any more."""
        self._layer_maker.close()
        self._builds.shutdown(wait=False, cancel_futures=True)
        while not all(future.done() for future in self._specs.values()):
            builder.interrupt()
            time.sleep(0.05)


def _still_holds(future: Future[list[Spec]]) -> bool:
    if error := future.exception():
        return isinstance(error, InputError)
    return all(image.is_kept() for spec in future.result() for image in spec.images)
