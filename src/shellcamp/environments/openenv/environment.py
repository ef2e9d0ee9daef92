"""One episode on an OpenEnv server."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError, LimitReached, ServiceError, VerifierError
from shellcamp.core.openenv import EVALUATE, Remote
from shellcamp.core.records import Result, Tool, no_such_tool
from shellcamp.core.scoring import ALL_STEPS, Score
from shellcamp.environments.openenv.actions import Actions, find_actions, served_tools
from shellcamp.environments.openenv.client import (
    AnswerTimeout,
    MessageRejected,
    OpenEnvConnection,
    SessionCrashed,
    ask,
)
from shellcamp.environments.openenv.observations import absent, instruction_of, table
from shellcamp.environments.openenv.pool import SLOW_SECONDS, ConnectionPools
from shellcamp.environments.openenv.rewards import EpisodeRewards, is_finite
from shellcamp.models.wire import encodable

_SERVED_SECONDS = 4 * 3600
"""`shellcamp serve` holds commands and verifiers to their own limits, and any step may end in grading."""
_RAISED = "the OpenEnv server raised an exception at a step, which the agent was shown as a failed action"
_TAMPERED = "the server found that the test runner was meddled with"


class OpenEnvEnvironment:
    notes: Sequence[str] = ()

    def __init__(self, remote: Remote, servers: ConnectionPools) -> None:
        self._remote, self._servers = remote, servers
        self._episode = EpisodeRewards(remote)
        self._actions = Actions([], "step")
        self._connection: OpenEnvConnection | None = None
        self._step: asyncio.Task[Result] | None = None
        self._turn = asyncio.Lock()
        self._next: Mapping[str, Any] = {}
        self._warnings: set[str] = set()
        self.instruction = ""
        self.agent_seconds: float | None = None
        self.tampering: Sequence[str] = ()

    @property
    def tools(self) -> Sequence[Tool]:
        return self._actions.tools

    @property
    def warnings(self) -> Sequence[str]:
        return [*self._episode.warnings(), *sorted(self._warnings - {""})]

    async def start(self) -> None:
        remote, server = self._remote, self._servers.at(self._remote.url)
        schema = await server.schema(remote)
        self._connection, answer = await server.begin(remote)
        first = _observation(answer)
        self._actions = await find_actions(remote, schema, first, self._connection, self._patience(None))
        self._begin(first)

    def _begin(self, observation: Mapping[str, Any]) -> None:
        known = "{instruction}" if self._actions.way in ("exec", "served") else ""
        self.instruction = instruction_of(self._remote, observation, known)
        if self._actions.way == "served":
            self._actions = Actions(served_tools(observation), "served")
            self.agent_seconds = table(observation.get("info")).get("seconds")

    def _patience(self, command_timeout: float | None) -> float:
        usual = _SERVED_SECONDS if self._actions.way == "served" else command_timeout or SLOW_SECONDS
        return self._remote.timeout or usual

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """A step cannot be called back. If the caller is cancelled, it is still heard out, and counts."""
        if tool not in (names := [each.name for each in self.tools]):
            return no_such_tool(tool, names)
        async with self._turn:
            await self._settle()
            if self._episode.over:  # Not every agent heeds `finished`.
                raise LimitReached("submitted")
            self._step = asyncio.create_task(self._act(tool, arguments, timeout))
            result = await asyncio.shield(self._step)
            if self._episode.cut:
                raise LimitReached("timeout" if result.timed_out else "format_errors")
            return result

    async def _settle(self) -> None:
        """Waits for the last step. Its failure is raised each time, so that no agent can swallow it."""
        if self._step:
            await asyncio.shield(self._step)

    async def _act(self, tool: str, arguments: Mapping[str, Any], timeout: float | None) -> Result:
        assert self._connection
        kind, data = self._actions.message(tool, arguments, timeout)
        try:
            answer = await self._connection.ask(kind, data, seconds := self._patience(timeout))
        except MessageRejected as error:
            self._warnings.add("" if error.invalid else _RAISED)
            text = f"{'Invalid action' if error.invalid else 'Error'}: {error}"
            return Result(output=encodable(text), exit_code=1)
        except SessionCrashed:
            self._episode.cut = "an invalid action made the server end the session"
            return Result(output="", exit_code=1)
        except AnswerTimeout:
            if not await self._agent_is_to_blame():
                raise
            self._episode.cut = f"an action took more than {seconds:g} s"
            return Result(output="", timed_out=True)
        if kind == "step":
            self._episode.add(answer)
        seen = _observation(answer) if kind == "step" else answer
        self._warnings.add(absent(self._remote.observation, seen))
        result = self._actions.result(tool, seen, self._remote.observation)
        finished = result.finished or self._episode.ended
        return result.model_copy(update={"output": encodable(result.output), "finished": finished})

    async def _agent_is_to_blame(self) -> bool:
        """Only where an action decides how long it takes, and the server is well otherwise."""
        rule = self._remote.on_timeout
        if rule == "unfinished" or (rule == "auto" and self._actions.way == "exec"):
            with suppress(ServiceError):
                return await asyncio.to_thread(ask, self._remote, "/health") is not None
        return False

    async def solve(self) -> Result:
        raise InputError("an OpenEnv server gives no reference solution; use another agent than the oracle")

    async def grade(self) -> Sequence[Score]:
        await self._settle()
        served, answer = self._actions.way == "served", None
        closing = self._remote.closing_action or (EVALUATE if self._actions.way in ("exec", "served") else {})
        if closing and not self._episode.over:
            answer = await self._close_with(closing)
            if served and not answer.get("done") and served_tools(_observation(answer)):
                self._next = _observation(answer)
            else:
                self._episode.add(answer, closing=True)
        score = self._episode.score()
        if not (served and self._episode.ended and score.value is not None):
            return [score]
        # With the rest of the verdict, the rollout is stored and scored as one of a local task is.
        info = table(_observation(answer or await self._close_with(EVALUATE)).get("info"))
        self.tampering = (_TAMPERED,) if info.get("tampered") else ()
        if is_finite(own := info.get("verifier_reward")):
            score = score.model_copy(update={"value": own})
        whole = info.get(ALL_STEPS)
        return [score, Score(name=ALL_STEPS, value=whole)] if is_finite(whole) else [score]

    def save_artifacts(self, folder: Path) -> None:
        """They stay on the server."""

    async def _close_with(self, action: Mapping[str, Any]) -> dict[str, Any]:
        assert self._connection
        try:
            return await self._connection.ask("step", action, self._patience(None))
        except MessageRejected as error:
            if error.invalid:
                raise InputError(f"tasks.openenv.closing_action = {action} is invalid: {error}") from None
            raise VerifierError(f"{self._remote.url}: the closing action failed: {error}") from None

    async def next_step(self) -> bool:
        observation, self._next = self._next, {}
        if observation:
            self._begin(observation)
        return bool(observation)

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
