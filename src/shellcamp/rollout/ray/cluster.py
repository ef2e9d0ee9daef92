"""Which node gets a task's files and images, and which runs a rollout."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.protocols import EnvironmentFactory, Progress
from shellcamp.core.task import Task
from shellcamp.environments.maker import built, checked_for_anywhere, refused
from shellcamp.recipe import RaySettings, Recipe
from shellcamp.rollout.ray import actors, bundles
from shellcamp.rollout.ray.node import NodeClient, TaskBundle
from shellcamp.rollout.ray.pool import NodePool
from shellcamp.rollout.ray.remote import RemoteEnvironment

T = TypeVar("T")
_SPILL_SECONDS = 2
"""How long a rollout waits for a freer node to get its images, when a busy one has them."""
_PREPARE_TRIES = 3


class Cluster:
    """Its state belongs to an event loop of its own, since callers come with none or with several."""

    def __init__(self, recipe: Recipe, settings: RaySettings) -> None:
        self._recipe, self._settings = recipe, settings
        self._loop: asyncio.AbstractEventLoop | None = None
        self._shipments: dict[Path, asyncio.Task[TaskBundle]] = {}

    def _submit(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> Future[T]:
        if self._loop is None:  # Only now, so that a dry run needs no cluster.
            self._members = NodePool(self._recipe, self._settings)
            actors.connect(self._settings.address)
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], name="shellcamp-ray", daemon=True).start()
            self._watching = asyncio.run_coroutine_threadsafe(self._members.watch(), self._loop)
        return asyncio.run_coroutine_threadsafe(work(*arguments), self._loop)

    def admit(self, tasks: Sequence[Task], *, build: bool, progress: Progress) -> list[Task]:
        terminal = not self._recipe.rollout.environment
        admitted = [checked_for_anywhere(task, self._recipe.sandbox) if terminal else task for task in tasks]
        return built(admitted, self.prepare, progress) if build else admitted

    def prepare(self, task: Task) -> Future[None]:
        return self._submit(self._prepare, task)

    async def ready(self, task: Task) -> Task:
        work = self.prepare(task)
        try:
            await asyncio.wrap_future(work)
        except InputError as error:
            return refused(task, error)
        return task

    async def _shipment(self, task: Task) -> TaskBundle:
        def make() -> TaskBundle:
            parcel = bundles.of_task(task, built_in=not self._recipe.rollout.environment)
            return TaskBundle(task, parcel, parcel.key())

        if bundles.origin(task) not in self._shipments:
            self._shipments[bundles.origin(task)] = asyncio.create_task(asyncio.to_thread(make))
        try:
            # The files are the same each time, but training may give the task other limits.
            return replace(await asyncio.shield(self._shipments[bundles.origin(task)]), task=task)
        except OSError as error:
            raise bundles.unreadable(error) from error

    async def _prepare(self, task: Task) -> None:
        """On one node, where its rollouts then go first. Raises InputError if it cannot run."""
        shipment = await self._shipment(task)
        tried: list[NodeClient] = []
        for _ in range(_PREPARE_TRIES):  # After that the rollout meets the fault, and records it.
            nodes = await self._untried(tried)
            if any(node.holds(task) for node in nodes):
                break
            known = [node for node in nodes if node.knows(task)]
            tried.append(node := min(known or nodes, key=self._outlook))
            if not known:
                node.expected.add(bundles.origin(task))
            with suppress(SandboxError, OSError):
                if refusal := await asyncio.shield(node.prepare(shipment)):
                    node.expected.discard(bundles.origin(task))
                    raise InputError(refusal)
                break

    async def _untried(self, tried: Sequence[object]) -> list[NodeClient]:
        nodes = await self._members.some()
        return [node for node in nodes if node not in tried] or nodes

    def _outlook(self, node: NodeClient) -> float:
        each = self._recipe.rl.group_size if self._recipe.rl else self._recipe.eval.attempts
        return (len(node.running) + each * (len(node.expected) + 1)) / node.member.weight

    def _share(self, node: NodeClient) -> int:
        total = sum(each.member.weight for each in {node, *self._members.now()})
        return math.ceil(self._recipe.rollout.concurrency * node.member.weight / total)

    async def _place(self, task: Task, tried: list[object], seat: object) -> RemoteEnvironment:
        shipment, nodes = await self._shipment(task), await self._untried(tried)
        for each in nodes:
            each.expected.discard(bundles.origin(task))

        def holder(shares: int) -> NodeClient | None:
            free = [n for n in nodes if n.holds(task) and len(n.running) < shares * self._share(n)]
            return min((each for each in free if not each.link.lost), key=_load, default=None)

        (node := holder(1) or min(nodes, key=_load)).running.add(seat)
        while not node.holds(task):
            ended, _ = await asyncio.wait([node.prepare(shipment)], timeout=_SPILL_SECONDS)
            if node.holds(task) or (ended and not any(each.holds(task) for each in nodes)):
                break  # If it failed, so does the rollout.
            node.running.discard(seat)
            if ended:  # Another node has the images, so this one is at fault.
                nodes.remove(node)
                node = holder(1) or min(nodes, key=_load)
            else:
                node = holder(2) or node
            node.running.add(seat)
        tried.append(node)
        return RemoteEnvironment(node, shipment)

    @asynccontextmanager
    async def reserve(self, task: Task, tried: list[object]) -> AsyncIterator[EnvironmentFactory]:
        """For one try, on a node that is not in `tried` if there is one. It is added there."""
        if task.refusal:
            yield _refuse
            return
        seat = object()
        try:
            environment = await asyncio.wrap_future(self._submit(self._place, task, tried, seat))
            yield lambda _: environment
        finally:
            if self._loop:
                self._loop.call_soon_threadsafe(self._leave, seat)

    def _leave(self, seat: object) -> None:
        for node in self._members.now():
            node.running.discard(seat)

    def close(self) -> None:
        if loop := self._loop:
            self._submit(self._members.close).result()
            self._loop, self._shipments = None, {}
            loop.call_soon_threadsafe(loop.stop)


def _refuse(task: Task) -> NoReturn:
    raise InputError(task.refusal)


def _load(node: NodeClient) -> float:
    return (len(node.running) + 1) / node.member.weight


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # It ends what is left running.
        loop.run_forever()
