"""Decide which node gets a task's files and images, and which node runs each rollout.

A task is prepared ahead on one node, where its rollouts then go first, so that its images are built once.
When that node has its share of the rollouts, the next one goes to the least loaded node, which then prepares
the task too.

A node's share is its part of `rollout.concurrency`, in proportion to its weight, which is how much it has of
`ray.resource`. A slot is a token that stands for one rollout on a node.
"""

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
    """Makes environments on a cluster's nodes, in the place of an `EnvironmentMaker`.

    Its state belongs to an event loop on a thread of its own, since callers have no loop or different ones.
    """

    def __init__(self, recipe: Recipe, settings: RaySettings) -> None:
        self._recipe = recipe
        self._settings = settings
        self._loop: asyncio.AbstractEventLoop | None = None
        self._bundles: dict[Path, asyncio.Task[TaskBundle]] = {}

    def admit(self, tasks: Sequence[Task], *, build: bool, progress: Progress) -> list[Task]:
        """Return the tasks, with a `refusal` on each that cannot run. With `build`, also prepare them."""
        admitted = list(tasks)
        if not self._recipe.rollout.environment:
            admitted = [checked_for_anywhere(task, self._recipe.sandbox) for task in tasks]
        return built(admitted, self.prepare, progress) if build else admitted

    def prepare(self, task: Task) -> Future[None]:
        """Start to prepare a task on one node. The future fails with InputError if the task cannot run."""
        return self._submit(self._prepare, task)

    async def ready(self, task: Task) -> Task:
        """Wait until a node has prepared the task. If it cannot run, it comes back with a `refusal`."""
        work = self.prepare(task)
        try:
            await asyncio.wrap_future(work)
        except InputError as error:
            return refused(task, error)
        return task

    @asynccontextmanager
    async def reserve(self, task: Task, tried: list[object]) -> AsyncIterator[EnvironmentFactory]:
        """Hold a slot on a node for one try, and yield what makes the environment there.

        A node that is not in `tried` is preferred, and the chosen node is added to that list.
        """
        if task.refusal:
            yield _refuse
            return
        slot = object()
        try:
            environment = await asyncio.wrap_future(self._submit(self._place, task, tried, slot))
            yield lambda _: environment
        finally:
            if self._loop:
                self._loop.call_soon_threadsafe(self._release, slot)

    def close(self) -> None:
        """End our processes on all nodes, and stop the event loop."""
        if loop := self._loop:
            self._submit(self._pool.close).result()
            self._loop = None
            self._bundles = {}
            loop.call_soon_threadsafe(loop.stop)

    def _submit(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> Future[T]:
        """Run `work(*arguments)` on the cluster's event loop.

        The first call joins the Ray cluster. A dry run never gets here, so it needs no cluster.
        """
        if self._loop is None:
            self._pool = NodePool(self._recipe, self._settings)
            actors.connect(self._settings.address)
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run_loop, args=[self._loop], name="shellcamp-ray", daemon=True).start()
            self._watching = asyncio.run_coroutine_threadsafe(self._pool.watch(), self._loop)
        return asyncio.run_coroutine_threadsafe(work(*arguments), self._loop)

    # The methods below run on the cluster's loop.

    async def _bundle(self, task: Task) -> TaskBundle:
        """Return the task with its files, which are listed only once."""

        def make() -> TaskBundle:
            files = bundles.of_task(task, built_in=not self._recipe.rollout.environment)
            return TaskBundle(task, files, files.key())

        origin = bundles.origin(task)
        if origin not in self._bundles:
            self._bundles[origin] = asyncio.create_task(asyncio.to_thread(make))
        try:
            # The files are the same each time, but training may give the task other limits.
            return replace(await asyncio.shield(self._bundles[origin]), task=task)
        except OSError as error:
            raise bundles.unreadable(error) from error

    async def _prepare(self, task: Task) -> None:
        bundle = await self._bundle(task)
        tried: list[NodeClient] = []
        # If every try fails, nothing is raised here. The rollout will meet the same fault, and record it.
        for _ in range(_PREPARE_TRIES):
            nodes = await self._untried(tried)
            if any(node.is_ready_for(task) for node in nodes):
                break
            begun = [node for node in nodes if node.has_begun(task)]
            node = min(begun or nodes, key=self._expected_load)
            tried.append(node)
            if not begun:
                node.expected.add(bundles.origin(task))
            with suppress(SandboxError, OSError):
                if refusal := await asyncio.shield(node.prepare(bundle)):
                    node.expected.discard(bundles.origin(task))
                    raise InputError(refusal)
                break

    async def _place(self, task: Task, tried: list[object], slot: object) -> RemoteEnvironment:
        """Choose a node for one rollout, take a slot there, and wait until the node is ready for the task."""
        bundle = await self._bundle(task)
        nodes = await self._untried(tried)
        for node in nodes:
            node.expected.discard(bundles.origin(task))
        chosen = self._ready_node(task, nodes, shares=1) or min(nodes, key=_load)
        chosen.running.add(slot)
        while not chosen.is_ready_for(task):
            ended, _ = await asyncio.wait([chosen.prepare(bundle)], timeout=_SPILL_SECONDS)
            if chosen.is_ready_for(task):
                break
            if ended and not any(node.is_ready_for(task) for node in nodes):
                break  # The preparation failed, and so will the rollout.
            chosen.running.discard(slot)
            if ended:  # Another node has the images, so this one is at fault.
                nodes.remove(chosen)
                chosen = self._ready_node(task, nodes, shares=1) or min(nodes, key=_load)
            else:  # The preparation is slow, so a node that is ready may take twice its share.
                chosen = self._ready_node(task, nodes, shares=2) or chosen
            chosen.running.add(slot)
        tried.append(chosen)
        return RemoteEnvironment(chosen, bundle)

    def _release(self, slot: object) -> None:
        for node in self._pool.usable():
            node.running.discard(slot)

    async def _untried(self, tried: Sequence[object]) -> list[NodeClient]:
        """Return the usable nodes that are not in `tried`, or all of them if every one has been tried."""
        nodes = await self._pool.wait_for_nodes()
        return [node for node in nodes if node not in tried] or nodes

    def _ready_node(self, task: Task, nodes: Sequence[NodeClient], shares: int) -> NodeClient | None:
        """Return the least loaded node that is ready for the task and runs under `shares` times its share."""
        ready = [node for node in nodes if node.is_ready_for(task) and not node.actor.lost]
        free = [node for node in ready if len(node.running) < shares * self._share(node)]
        return min(free, key=_load, default=None)

    def _share(self, node: NodeClient) -> int:
        """Return how many of the rollouts that may run at once are the node's, by its weight."""
        total = sum(other.info.weight for other in {node, *self._pool.usable()})
        return math.ceil(self._recipe.rollout.concurrency * node.info.weight / total)

    def _expected_load(self, node: NodeClient) -> float:
        """Estimate the node's load if it were given one more task to prepare.

        That counts its running rollouts, and all rollouts to come of the tasks that it was given ahead.
        """
        per_task = self._recipe.rl.group_size if self._recipe.rl else self._recipe.eval.attempts
        return (len(node.running) + per_task * (len(node.expected) + 1)) / node.info.weight


def _refuse(task: Task) -> NoReturn:
    raise InputError(task.refusal)


def _load(node: NodeClient) -> float:
    """Return the node's rollouts for each unit of its weight, if it took one more."""
    return (len(node.running) + 1) / node.info.weight


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # On exit, the runner cancels what is left running.
        loop.run_forever()
