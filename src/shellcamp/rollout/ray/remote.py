"""An environment that lives on a node, as its agent in the driver sees it."""

import asyncio
import itertools
import shutil
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from shellcamp.core.records import Result, Tool
from shellcamp.core.scoring import Score
from shellcamp.rollout.ray.actors import NodeLost
from shellcamp.rollout.ray.node import NodeClient, TaskBundle
from shellcamp.rollout.ray.worker import EnvironmentState
from shellcamp.sandbox import archives


class RemoteEnvironment:
    """Always `Stepped` and `Inspected`. The node fills in for an environment that is not."""

    def __init__(self, node: NodeClient, shipment: TaskBundle) -> None:
        self._node, self._shipment = node, shipment
        self._name, self._numbers = uuid.uuid4().hex, itertools.count()
        self._view = EnvironmentState()
        self._opening: asyncio.Task[None] | None = None
        self._artifacts: IO[bytes] | None = None
        self._faults: list[str] = []

    @property
    def instruction(self) -> str:
        return self._view.instruction

    @property
    def tools(self) -> Sequence[Tool]:
        return self._view.tools

    @property
    def warnings(self) -> Sequence[str]:
        return self._view.warnings

    @property
    def agent_seconds(self) -> float | None:
        return self._view.agent_seconds

    @property
    def tampering(self) -> Sequence[str]:
        return self._view.tampering

    @property
    def notes(self) -> Sequence[str]:
        return (*self._view.notes, *self._faults)

    async def _use(self, method: str, *arguments: object) -> Any:
        number = next(self._numbers)
        try:
            result, self._view = await self._node.call("use", self._name, number, method, *arguments)
        except asyncio.CancelledError:
            with suppress(NodeLost):  # Grading meets that again.
                await self._node.call("cancel", self._name, number)
            raise
        return result

    async def start(self) -> None:
        self._opening = asyncio.create_task(self._node.with_files(self._shipment, "open", self._name))
        await asyncio.shield(self._opening)
        await self._use("start")

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        return cast(Result, await self._use("call", tool, dict(arguments), timeout))

    async def solve(self) -> Result:
        return cast(Result, await self._use("solve"))

    async def grade(self) -> Sequence[Score]:
        return cast(Sequence[Score], await self._use("grade"))

    async def next_step(self) -> bool:
        if await self._use("next_step"):
            return True
        try:  # Here, since `save_artifacts` cannot wait for the node.
            if await self._node.call("pack_artifacts", self._name):
                self._artifacts = archives.scratch_file()
                while chunk := await self._node.call("read", self._name):
                    self._artifacts.write(chunk)
        except OSError as error:
            self._faults.append(f"artifacts were not brought from their node ({error})")
        return False

    def save_artifacts(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # Those of an earlier try.
        if self._artifacts and not self._faults:
            try:
                archives.unpack(self._artifacts, folder)
            except OSError as error:
                self._faults.append(f"artifacts were not saved ({error})")

    async def close(self) -> None:
        if self._artifacts:
            self._artifacts.close()
        if self._opening:
            await asyncio.wait([self._opening])  # Else it could open after it was closed.
            with suppress(NodeLost):  # A verdict that was given stands.
                await self._node.call("close", self._name)
