"""The driver's handle on one node."""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shellcamp.core.errors import SandboxError
from shellcamp.core.task import Task
from shellcamp.rollout.ray import bundles
from shellcamp.rollout.ray.actors import ActorClient, NodeInfo
from shellcamp.rollout.ray.bundles import FileBundle
from shellcamp.rollout.ray.node_cache import NotCached
from shellcamp.rollout.ray.worker import NodeSetup, NodeWorker, SerializedError

_PREPARING_AT_ONCE = 16


@dataclass(frozen=True)
class TaskBundle:
    """A task with its files."""

    task: Task
    parcel: FileBundle
    key: str


class NodeClient:
    def __init__(self, member: NodeInfo) -> None:
        self.member, self.link = member, ActorClient(member, NodeWorker)
        self.running: set[object] = set()
        self.expected: set[Path] = set()
        """Tasks that it was given ahead, and that have yet to run."""
        self._prepared: dict[Path, asyncio.Task[str | None]] = {}
        self._turns = asyncio.Semaphore(_PREPARING_AT_ONCE)

    async def call(self, method: str, *arguments: object) -> Any:
        if isinstance(answer := await self.link.call(method, *arguments), SerializedError):
            raise answer.error()
        return answer

    async def set_up(self, setup: NodeSetup, needs: dict[str, FileBundle]) -> None:
        await self.call("greet", setup.version)
        while True:
            try:
                await self.call("set_up", setup)
                return
            except NotCached as missing:
                await self._send(missing.args[0], needs[missing.args[0]])

    async def with_files(self, shipment: TaskBundle, method: str, *arguments: object) -> Any:
        """A call that needs a task's files, which are sent if the node lacks them."""
        with suppress(NotCached):
            return await self.call(method, *arguments, shipment.task, shipment.key)
        await self._send(shipment.key, shipment.parcel)
        return await self.call(method, *arguments, shipment.task, shipment.key)

    async def _send(self, key: str, parcel: FileBundle) -> None:
        name = uuid.uuid4().hex
        try:
            with await asyncio.to_thread(parcel.pack) as archive:
                while chunk := archive.read(bundles.CHUNK_BYTES):
                    await self.call("write", name, chunk)
            await self.call("shelve", name, key)
        except OSError as error:
            raise SandboxError(f"cannot send {parcel.root} to node {self.member.name}: {error}") from error
        finally:
            await self.call("drop", name)

    def knows(self, task: Task) -> bool:
        """It is ready here, or refused, or will be."""
        work = self._prepared.get(bundles.origin(task))
        return work is not None and not (work.done() and (work.cancelled() or work.exception()))

    def holds(self, task: Task) -> bool:
        work = self._prepared.get(bundles.origin(task))
        return work is not None and self.knows(task) and work.done() and not work.result()

    def prepare(self, shipment: TaskBundle) -> "asyncio.Task[str | None]":
        """Gives the reason for which the node refuses it, if any."""
        origin = bundles.origin(shipment.task)
        if not self.knows(shipment.task):
            work = self._prepared[origin] = asyncio.create_task(self._prepare(shipment))
            work.add_done_callback(lambda done: done.cancelled() or done.exception())
        return self._prepared[origin]

    async def _prepare(self, shipment: TaskBundle) -> str | None:
        async with self._turns:
            refusal: str | None = await self.with_files(shipment, "prepare")
            return refusal
