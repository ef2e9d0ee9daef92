"""The driver's client for one node, which sends it files and has it prepare tasks.

The driver is the process that runs the recipe, and a node is a machine of the Ray cluster. Files travel as
bundles (see `bundles.py`), which a node caches by their keys. To prepare a task is to pull or build its
images.
"""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shellcamp.core.errors import SandboxError
from shellcamp.core.task import Task
from shellcamp.rollout.ray import bundles
from shellcamp.rollout.ray.actors import ActorClient, NodeInfo, retrieve_exception
from shellcamp.rollout.ray.bundles import FileBundle
from shellcamp.rollout.ray.node_cache import MissingBundle
from shellcamp.rollout.ray.worker import NodeSetup, NodeWorker, SerializedError

_PREPARING_AT_ONCE = 16


@dataclass(frozen=True)
class TaskBundle:
    """A task with its files."""

    task: Task
    files: FileBundle
    key: str
    """The key of `files`, which is computed only once."""


class NodeClient:
    """Starts a `NodeWorker` on a node, calls it, and remembers which tasks it has prepared."""

    def __init__(self, info: NodeInfo) -> None:
        self.info = info
        self.actor = ActorClient(info, NodeWorker)
        self.running: set[object] = set()
        """A token for each rollout that holds a slot on the node."""
        self.expected: set[Path] = set()
        """The origins of the tasks that the node was given ahead, and that have yet to run."""
        self._preparations: dict[Path, asyncio.Task[str | None]] = {}
        self._preparing = asyncio.Semaphore(_PREPARING_AT_ONCE)

    async def call(self, method: str, *arguments: object) -> Any:
        """Call the worker's method `_METHOD`, and return its result or raise its error."""
        answer = await self.actor.call(method, *arguments)
        if isinstance(answer, SerializedError):
            raise answer.error()
        return answer

    async def set_up(self, setup: NodeSetup, needed: dict[str, FileBundle]) -> None:
        """Check the worker's version and set it up. Of the `needed` bundles, it is sent those it lacks."""
        await self.call("greet", setup.version)
        while True:
            try:
                await self.call("set_up", setup)
                return
            except MissingBundle as missing:
                key = missing.args[0]
                await self._send(key, needed[key])

    async def call_with_files(self, bundle: TaskBundle, method: str, *arguments: object) -> Any:
        """Make a call that needs a task's files, and send them first if the node lacks them."""
        with suppress(MissingBundle):
            return await self.call(method, *arguments, bundle.task, bundle.key)
        await self._send(bundle.key, bundle.files)
        return await self.call(method, *arguments, bundle.task, bundle.key)

    async def _send(self, key: str, files: FileBundle) -> None:
        name = uuid.uuid4().hex
        try:
            with await asyncio.to_thread(files.pack) as archive:
                while chunk := archive.read(bundles.CHUNK_BYTES):
                    await self.call("write", name, chunk)
            await self.call("unpack", name, key)
        except OSError as error:
            raise SandboxError(f"cannot send {files.root} to node {self.info.name}: {error}") from error
        finally:
            await self.call("drop", name)

    def has_begun(self, task: Task) -> bool:
        """Tell whether the node is preparing the task, or has prepared or refused it.

        A preparation that raised an error does not count, so it can be started again.
        """
        work = self._preparations.get(bundles.origin(task))
        if work is None:
            return False
        has_failed = work.done() and (work.cancelled() or work.exception())
        return not has_failed

    def is_ready_for(self, task: Task) -> bool:
        """Tell whether the node has the task's files and images."""
        if not self.has_begun(task):
            return False
        work = self._preparations[bundles.origin(task)]
        return work.done() and not work.result()

    def prepare(self, bundle: TaskBundle) -> "asyncio.Task[str | None]":
        """Have the node prepare a task, unless it has begun to.

        The asyncio task that is returned gives the reason why the task cannot run, or None if it can.
        """
        origin = bundles.origin(bundle.task)
        if not self.has_begun(bundle.task):
            self._preparations[origin] = asyncio.create_task(self._prepare(bundle))
            self._preparations[origin].add_done_callback(retrieve_exception)
        return self._preparations[origin]

    async def _prepare(self, bundle: TaskBundle) -> str | None:
        async with self._preparing:
            refusal: str | None = await self.call_with_files(bundle, "prepare")
            return refusal
