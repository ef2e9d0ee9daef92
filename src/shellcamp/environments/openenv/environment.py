"""One episode on an OpenEnv server."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from shellcamp.core.errors import InputError, LimitReached, ServiceError, VerifierError, suggest
from shellcamp.core.openenv import Remote
from shellcamp.core.records import Result, Score, Tool
from shellcamp.environments.openenv import tools
from shellcamp.environments.openenv.connection import Connection, Late, Rejected
from shellcamp.environments.openenv.episode import Episode
from shellcamp.environments.openenv.observations import opening
from shellcamp.environments.openenv.seats import SLOW_SECONDS, Servers
from shellcamp.models.wire import encodable
from shellcamp.tasks.openenv_http import ask

_SHELL_GRACE = 30
"""A server may stop a command at the same limit, and should be heard."""


class RemoteEnvironment:
    def __init__(self, remote: Remote, servers: Servers) -> None:
        self._remote, self._servers, self._dialect = remote, servers, remote.dialect
        self._episode = Episode(remote)
        self._connection: Connection | None = None
        self._step: asyncio.Task[Result] | None = None
        self._turn = asyncio.Lock()
        self._cut = ""
        self._raised = ""
        self.instruction = ""
        self.tools: Sequence[Tool] = ()

    @property
    def warnings(self) -> Sequence[str]:
        raised = (
            "the OpenEnv server raised an exception at a step, and the agent was shown it as a failed action"
        )
        return [*self._episode.warnings(), *([raised] if self._raised else ())]

    async def start(self) -> None:
        remote, server = self._remote, self._servers.at(self._remote.url)
        schema = await server.schema(remote)
        self._connection, answer = await server.begin(remote)
        self.instruction = opening(remote, _observation(answer))
        if self._dialect == "tools" or (self._dialect == "schema" and tools.lists_its_tools(schema)):
            with suppress(Rejected):
                listed = await self._connection.ask("step", {"type": "list_tools"}, self._slow)
                self.tools = tools.listed_tools(_observation(listed).get("tools"))
            self._dialect = "tools" if self.tools else "schema"
        self.tools = self.tools or tools.own_tools(self._dialect, schema)

    @property
    def _slow(self) -> float:
        return self._remote.timeout or SLOW_SECONDS

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """A step cannot be called back. If the caller is cancelled, it is still heard out, and counts."""
        if tool not in (names := [each.name for each in self.tools]):
            return Result(output=f"There is no tool {tool[:100]!r}; {suggest(tool, names)}", exit_code=1)
        async with self._turn:
            await self._settle()
            if not (self._episode.ended or self._cut):
                grace = _SHELL_GRACE * (self._dialect == "terminal")
                seconds = self._remote.timeout or (timeout + grace if timeout else SLOW_SECONDS)
                action = tools.action_for(self._dialect, tool, arguments)
                self._step = asyncio.create_task(self._act(action, seconds))
                result = await asyncio.shield(self._step)
                if not self._cut:
                    return result
            # Not every agent heeds `finished`.
            raise LimitReached("timeout" if self._cut else "submitted")

    async def _settle(self) -> None:
        """Waits for the last step. Its failure is raised each time, so no agent can swallow it."""
        if self._step:
            await asyncio.shield(self._step)

    async def _act(self, action: dict[str, Any], seconds: float) -> Result:
        assert self._connection
        try:
            answer = await self._connection.ask("step", action, seconds)
        except Rejected as error:
            self._raised = self._raised or ("" if error.invalid else str(error))
            return Result(
                output=encodable(f"{'Invalid action' if error.invalid else 'Error'}: {error}"), exit_code=1
            )
        except Late:
            if not await self._agent_is_to_blame():
                raise
            self._cut = f"an action took more than {seconds:g} s"
            return Result(output="", timed_out=True)
        self._episode.add(answer)
        result = tools.result_of(self._dialect, self._remote, _observation(answer))
        return result.model_copy(update={"output": encodable(result.output), "finished": self._episode.ended})

    async def _agent_is_to_blame(self) -> bool:
        """Only where an action decides how long it takes, and the server is well otherwise."""
        rule = self._remote.on_timeout
        if rule == "error" or (rule == "auto" and self._dialect != "terminal"):
            return False
        with suppress(ServiceError):
            return await asyncio.to_thread(ask, self._remote, "/health") is not None
        return False

    async def solve(self) -> Result:
        raise InputError("an OpenEnv server gives no reference solution; use another agent than the oracle")

    async def grade(self) -> Sequence[Score]:
        assert self._connection
        await self._settle()
        if (closing := self._remote.closing_action) and not (self._episode.ended or self._cut):
            try:
                self._episode.add(await self._connection.ask("step", closing, self._slow), closing=True)
            except Rejected as error:
                if error.invalid:
                    raise InputError(
                        f"tasks.openenv.closing_action = {closing} is invalid: {error}"
                    ) from None
                raise VerifierError(f"{self._remote.url}: the closing action failed: {error}") from None
        return [self._episode.score(cut=self._cut)]

    async def close(self) -> None:
        try:
            if self._step:
                self._step.cancel()
                await asyncio.gather(self._step, return_exceptions=True)
        finally:
            if self._connection:
                await self._servers.at(self._remote.url).release(self._connection, reuse=self._remote.reuse)


def _observation(answer: Mapping[str, Any]) -> dict[str, Any]:
    observation = answer.get("observation")
    return observation if isinstance(observation, dict) else {"observation": observation}
