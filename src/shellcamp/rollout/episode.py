"""One try at one task, driven from outside: by a client of ours, or by another trainer."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from shellcamp.agents.tools import ends_the_task
from shellcamp.core.errors import InputError, LimitReached, ShellcampError
from shellcamp.core.protocols import Environment, EnvironmentFactory
from shellcamp.core.records import FAILED, Result, Score, Task, Tool, no_such_tool
from shellcamp.core.scoring import counted_reward
from shellcamp.environments import optional
from shellcamp.recipe import AgentSettings
from shellcamp.rollout.one import reward_of

OVER = Result(output="The task is over.", exit_code=1)
OUT_OF_TIME = Result(output="The time for the task is up.", exit_code=1)


class Episode:
    """Its methods never raise for a fault of the task or the host: that ends it, with `error` and no reward.

    `error` and `scores` may quote the tests and name the host's files, so they are not for the agent.
    Use it from one task at a time.
    """

    environment: Environment

    def __init__(
        self, task: Task, make: EnvironmentFactory, settings: AgentSettings, *, wall_clock: bool = True
    ) -> None:
        """Without `wall_clock`, only the time in calls counts: for agents that wait for a whole batch."""
        self.task, self.settings = task, settings.for_kind(task.kind)
        self._make, self._wall_clock = make, wall_clock
        self.instruction = task.instruction
        self.tools: Sequence[Tool] = ()
        self.step = 0
        """How many instructions have been graded."""
        self.done = False
        self.reward: float | None = None
        """What the episode counts for under the scoring rule, once it is done."""
        self.verifier_reward: float | None = None
        self.tampering: Sequence[str] = ()
        self.scores: Sequence[Score] = ()
        self.error: str | None = None
        self.seconds: float | None = None
        """The agent's time for the present instruction."""
        self._began, self._in_calls = 0.0, 0.0
        self._open = False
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

    @asynccontextmanager
    async def guarded(self) -> AsyncIterator[None]:
        """For work on `environment`. A fault in it ends the episode."""
        try:
            yield
        except Exception as error:
            self.error = (
                str(error) if isinstance(error, ShellcampError) else f"{type(error).__name__}: {error}"
            )
            await self.close()

    async def start(self) -> None:
        async with self.guarded():
            if self.task.refusal:
                raise InputError(self.task.refusal)
            self.environment, self._open = self._make(self.task), True
            await self.environment.start()
            self._enter_step()

    def _enter_step(self) -> None:
        environment = self.environment
        own = optional.agent_seconds(environment, self.task)
        self.seconds = min(filter(None, (self.settings.timeout, own)), default=None)
        self.instruction, self.tools = environment.instruction, environment.tools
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

    async def hand_in(self) -> None:
        """Grade the present instruction. Afterwards there is the next one, or it is done and closed."""
        if self.done:
            return
        async with self.guarded():
            self.scores = tuple(await self.environment.grade())
            self.step += 1
            if await optional.next_step(self.environment):
                self._enter_step()
            else:
                self.verifier_reward = reward_of(self.scores)
                self.tampering = optional.tampering(self.environment)
                self.reward = counted_reward(self.verifier_reward, self.scores, self.tampering)
                await self.close()

    async def finish(self) -> float | None:
        """Hand in every instruction that is left. None is no verdict."""
        while not self.done:
            await self.hand_in()
        return self.reward

    async def close(self) -> None:
        """Without grading. It may be called again, and goes on although its caller is cancelled."""
        self.done = True
        if self._open:
            self._closing = self._closing or asyncio.ensure_future(self._close())
            await asyncio.shield(self._closing)

    async def _close(self) -> None:
        try:
            await self.environment.close()
        except Exception as error:  # As in a rollout: a host that cannot clean up is not trusted.
            self.reward, self.verifier_reward, self.error = None, None, self.error or str(error)
