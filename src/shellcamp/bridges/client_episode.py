"""An episode whose agent is somewhere else: a client of `serve`, or TRL's trainer.

Nothing here can stop such an agent at its time limit, so the clock is checked at each call.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from shellcamp.agents.tools import ends_the_task
from shellcamp.core.errors import LimitReached
from shellcamp.core.protocols import EnvironmentFactory
from shellcamp.core.records import FAILED, Result, Tool, no_such_tool
from shellcamp.core.task import Task
from shellcamp.recipe import AgentSettings
from shellcamp.rollout.episode import Episode

OVER = Result(output="The task is over.", exit_code=1)
OUT_OF_TIME = Result(output="The time for the task is up.", exit_code=1)


class ClientEpisode(Episode):
    """An episode that is driven call by call."""

    def __init__(
        self, task: Task, make: EnvironmentFactory, settings: AgentSettings, *, wall_clock: bool = True
    ) -> None:
        """Without `wall_clock`, only the time in calls counts, for agents that wait for a whole batch."""
        self.settings = settings.for_kind(task.kind)
        super().__init__(task, make, self.settings.timeout)
        self._wall_clock = wall_clock
        self.instruction = task.instruction
        self.tools: Sequence[Tool] = ()
        self._began, self._in_calls = 0.0, 0.0
        self._closing: asyncio.Future[None] | None = None

    @property
    def seconds_left(self) -> float | None:
        if self.seconds is None or self.done:
            return None
        return max(0, self.seconds - (time.monotonic() - self._began if self._wall_clock else self._in_calls))

    @property
    def command_seconds(self) -> float:
        left = self.seconds_left
        most = self.settings.command_timeout
        return most if left is None else min(max(left, 0.001), most)  # To some tools, 0 is no limit.

    def _enter_step(self) -> None:
        super()._enter_step()
        self.instruction, self.tools = self.environment.instruction, self.environment.tools
        self.restart_clock()

    def restart_clock(self) -> None:
        """For an agent that gets its instruction late."""
        self._began, self._in_calls = time.monotonic(), 0

    async def call(self, tool: str, arguments: Mapping[str, Any], timeout: float | None = None) -> Result:
        """It hands the work in by itself after a final answer, or when the time is up."""
        if self.done:
            return OVER
        if self.seconds_left == 0:
            await self.hand_in()
            return OUT_OF_TIME
        if tool not in (names := [each.name for each in self.tools]):
            return no_such_tool(tool, names)
        began, seconds = time.monotonic(), min(filter(None, (timeout, self.command_seconds)))
        async with self.guarded():
            try:
                result = await self.environment.call(tool, arguments, timeout=seconds)
            except LimitReached:  # The agent's doing, so it is graded.
                await self.hand_in()
                return OVER
            self._in_calls += time.monotonic() - began
            if ends_the_task(tool, result) or self.seconds_left == 0:
                await self.hand_in()
            return result
        return FAILED

    async def finish(self) -> float | None:
        """Hand in every instruction that is left. None is no verdict."""
        while not self.done:
            await self.hand_in()
        return self.reward

    async def close(self) -> None:
        """Closing goes on even if the caller is cancelled, as it is when a client leaves."""
        self.done = True
        if self._is_open or self._closing:
            self._closing = self._closing or asyncio.ensure_future(super().close())
            await asyncio.shield(self._closing)
