"""An environment that lives on a node, as its agent in the driver sees it.

The driver is the process that runs the recipe, and a node is a machine of the Ray cluster.
"""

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
    """An `Environment` that passes every call on to a node.

    It always has the optional methods of the protocols `Stepped` and `Inspected`. If the real environment
    lacks them, the node supplies defaults.
    """

    def __init__(self, node: NodeClient, bundle: TaskBundle) -> None:
        self._node = node
        self._bundle = bundle
        self._name = uuid.uuid4().hex
        self._call_numbers = itertools.count()
        self._state = EnvironmentState()
        self._opening: asyncio.Task[None] | None = None
        self._artifacts: IO[bytes] | None = None
        self._faults: list[str] = []

    @property
    def instruction(self) -> str:
        return self._state.instruction

    @property
    def tools(self) -> Sequence[Tool]:
        return self._state.tools

    @property
    def warnings(self) -> Sequence[str]:
        return self._state.warnings

    @property
    def agent_seconds(self) -> float | None:
        return self._state.agent_seconds

    @property
    def tampering(self) -> Sequence[str]:
        return self._state.tampering

    @property
    def notes(self) -> Sequence[str]:
        return (*self._state.notes, *self._faults)

    async def _use(self, method: str, *arguments: object) -> Any:
        """Call a method of the environment on the node. Cancelling this call cancels the work there too."""
        number = next(self._call_numbers)
        try:
            result, self._state = await self._node.call("use", self._name, number, method, *arguments)
        except asyncio.CancelledError:
            with suppress(NodeLost):  # Grading will meet the lost node again.
                await self._node.call("cancel", self._name, number)
            raise
        return result

    async def start(self) -> None:
        self._opening = asyncio.create_task(self._node.call_with_files(self._bundle, "open", self._name))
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
        # The artifacts are fetched now, since `save_artifacts` is not async and cannot wait for the node.
        try:
            if await self._node.call("pack_artifacts", self._name):
                self._artifacts = archives.scratch_file()
                while chunk := await self._node.call("read", self._name):
                    self._artifacts.write(chunk)
        except OSError as error:
            self._faults.append(f"artifacts were not brought from their node ({error})")
        return False

    def save_artifacts(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # An earlier try may have left artifacts.
        if self._artifacts and not self._faults:
            try:
                archives.unpack(self._artifacts, folder)
            except OSError as error:
                self._faults.append(f"artifacts were not saved ({error})")

    async def close(self) -> None:
        if self._artifacts:
            self._artifacts.close()
        if self._opening:
            # The node must finish opening the environment first, or it would be left open.
            await asyncio.wait([self._opening])
            # Losing the node now must not take away a reward that was already given.
            with suppress(NodeLost):
                await self._node.call("close", self._name)
