"""The driver's handle on one node."""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shellcamp.core.errors import SandboxError
from shellcamp.core.task import Task
from shellcamp.rollout.ray import parcels
from shellcamp.rollout.ray.failures import Failure
from shellcamp.rollout.ray.host import Host, Setup
from shellcamp.rollout.ray.link import Link, Member
from shellcamp.rollout.ray.parcels import Parcel
from shellcamp.rollout.ray.shelf import Missing

_PREPARING_AT_ONCE = 16


@dataclass(frozen=True)
class Shipment:
    """A task with its files."""

    task: Task
    parcel: Parcel
    key: str


class Node:
    def __init__(self, member: Member) -> None:
        self.member, self.link = member, Link(member, Host)
        self.running: set[object] = set()
        self.expected: set[Path] = set()
        """Tasks that it was given ahead, and that have yet to run."""
        self._prepared: dict[Path, asyncio.Task[str | None]] = {}
        self._turns = asyncio.Semaphore(_PREPARING_AT_ONCE)

    async def call(self, method: str, *arguments: object) -> Any:
        if isinstance(answer := await self.link.call(method, *arguments), Failure):
            raise answer.error()
        return answer

    async def set_up(self, setup: Setup, needs: dict[str, Parcel]) -> None:
        await self.call("greet", setup.version)
        while True:
            try:
                await self.call("set_up", setup)
                return
            except Missing as missing:
                await self._send(missing.args[0], needs[missing.args[0]])

    async def with_files(self, shipment: Shipment, method: str, *arguments: object) -> Any:
        """A call that needs a task's files, which are sent if the node lacks them."""
        with suppress(Missing):
            return await self.call(method, *arguments, shipment.task, shipment.key)
        await self._send(shipment.key, shipment.parcel)
        return await self.call(method, *arguments, shipment.task, shipment.key)

    async def _send(self, key: str, parcel: Parcel) -> None:
        name = uuid.uuid4().hex
        try:
            with await asyncio.to_thread(parcel.pack) as archive:
                while chunk := archive.read(parcels.CHUNK_BYTES):
                    await self.call("write", name, chunk)
            await self.call("shelve", name, key)
        except OSError as error:
            raise SandboxError(f"cannot send {parcel.root} to node {self.member.name}: {error}") from error
        finally:
            await self.call("drop", name)

    def knows(self, task: Task) -> bool:
        """It is ready here, or refused, or will be."""
        work = self._prepared.get(parcels.origin(task))
        return work is not None and not (work.done() and (work.cancelled() or work.exception()))

    def holds(self, task: Task) -> bool:
        work = self._prepared.get(parcels.origin(task))
        return work is not None and self.knows(task) and work.done() and not work.result()

    def prepare(self, shipment: Shipment) -> "asyncio.Task[str | None]":
        """Gives the reason for which the node refuses it, if any."""
        origin = parcels.origin(shipment.task)
        if not self.knows(shipment.task):
            work = self._prepared[origin] = asyncio.create_task(self._prepare(shipment))
            work.add_done_callback(lambda done: done.cancelled() or done.exception())
        return self._prepared[origin]

    async def _prepare(self, shipment: Shipment) -> str | None:
        async with self._turns:
            refusal: str | None = await self.with_files(shipment, "prepare")
            return refusal
