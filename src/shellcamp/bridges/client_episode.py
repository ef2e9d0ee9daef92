"""An episode, which is one attempt at a task, whose agent runs outside shellcamp.

That agent is a client of `shellcamp serve`, or the trainer of the RL library TRL. Nothing here can stop it at
its time limit, so the clock is checked at each call. A task may have several instructions, called steps. Each
has its own time limit, and to hand one in is to have it graded and move on to the next.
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
"""The answer to any call after the episode has ended."""
OUT_OF_TIME = Result(output="The time for the task is up.", exit_code=1)
"""The answer to a call that comes after the time for its instruction has run out."""
_SHORTEST_TIMEOUT = 0.001
"""A call gets at least this many seconds, since to some tools 0 means no limit."""


class ClientEpisode(Episode):
    """An `Episode` that its client drives call by call."""

    def __init__(
        self, task: Task, make: EnvironmentFactory, settings: AgentSettings, *, wall_clock: bool = True
    ) -> None:
        """Prepare an attempt at `task`, in an environment from `make` and with the time limits in `settings`.

        Without `wall_clock`, only the time spent in tool calls counts against the limit. That suits a
        trainer, whose episodes wait while it generates replies for a whole batch.
        """
        self.settings = settings.for_kind(task.kind)
        super().__init__(task, make, self.settings.timeout)
        self._wall_clock = wall_clock
        self.instruction = task.instruction
        self.tools: Sequence[Tool] = ()
        self._clock_start = 0.0
        self._seconds_in_calls = 0.0
        self._closing: asyncio.Future[None] | None = None

    @property
    def seconds_left(self) -> float | None:
        """The time left for the present instruction, or None if there is no limit or the episode is done."""
        if self.seconds is None or self.done:
            return None
        spent = time.monotonic() - self._clock_start if self._wall_clock else self._seconds_in_calls
        return max(0, self.seconds - spent)

    @property
    def command_seconds(self) -> float:
        """The time that the next call may take: the agent's limit for a command, or what time is left."""
        left = self.seconds_left
        if left is None:
            return self.settings.command_timeout
        return min(max(left, _SHORTEST_TIMEOUT), self.settings.command_timeout)

    def _enter_step(self) -> None:
        super()._enter_step()
        self.instruction = self.environment.instruction
        self.tools = self.environment.tools
        self.restart_clock()

    def restart_clock(self) -> None:
        """Start the time for the present instruction anew, as when the agent gets that instruction late."""
        self._clock_start = time.monotonic()
        self._seconds_in_calls = 0

    async def call(self, tool: str, arguments: Mapping[str, Any], timeout: float | None = None) -> Result:
        """Call one of the task's tools. After a final answer, or once the time is up, the work is handed in.

        `timeout` can only shorten the time that the call may take.
        """
        if self.done:
            return OVER
        if self.seconds_left == 0:
            await self.hand_in()
            return OUT_OF_TIME
        names = [offered.name for offered in self.tools]
        if tool not in names:
            return no_such_tool(tool, names)
        began = time.monotonic()
        seconds = min(timeout, self.command_seconds) if timeout else self.command_seconds
        async with self.guarded():
            try:
                result = await self.environment.call(tool, arguments, timeout=seconds)
            except LimitReached:  # The agent caused this, so its work is graded.
                await self.hand_in()
                return OVER
            self._seconds_in_calls += time.monotonic() - began
            if ends_the_task(tool, result) or self.seconds_left == 0:
                await self.hand_in()
            return result
        return FAILED  # The guard has caught a fault, and has ended the episode.

    async def finish(self) -> float | None:
        """Hand in every instruction that is left. Return the reward, or None if there is no verdict."""
        while not self.done:
            await self.hand_in()
        return self.reward

    async def close(self) -> None:
        """End the episode. Closing goes on even if the caller is cancelled, as when a client leaves."""
        self.done = True
        if self._is_open or self._closing:
            self._closing = self._closing or asyncio.ensure_future(super().close())
            await asyncio.shield(self._closing)
