"""Play one episode on an OpenEnv server, which hosts an RL environment.

`start` resets the server's environment, and the first observation becomes the instruction. Each tool call is
one action, which OpenEnv calls a step. If the server has given no verdict by the end, `grade` sends the
*closing action*, which asks for one. It then combines the steps' rewards.

Two servers are known by name: tbench2_env, OpenEnv's server for the benchmark Terminal-Bench 2, and our own
`shellcamp serve`. Only ours can give a task several instructions in turn. Those are the steps that
`next_step` and `ALL_STEPS` mean.
"""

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
    request_json,
)
from shellcamp.environments.openenv.observations import as_dict, instruction_of, missing_field_message
from shellcamp.environments.openenv.pool import SLOW_SECONDS, ConnectionPools
from shellcamp.environments.openenv.rewards import EpisodeRewards, is_finite
from shellcamp.models.wire import encodable

_SERVED_SECONDS = 4 * 3600
"""How long `shellcamp serve` may take to answer. It holds commands and verifiers to their own limits, and any
step may end in grading."""
_RAISED = "the OpenEnv server raised an exception at a step, which the agent was shown as a failed action"
_TAMPERED = "the server found that the test runner was meddled with"


class OpenEnvEnvironment:
    """The `Environment` of one episode on a server.

    It is also `Stepped` and `Inspected`, to pass on the later instructions and the findings of tampering that
    `shellcamp serve` reports.
    """

    notes: Sequence[str] = ()

    def __init__(self, remote: Remote, pools: ConnectionPools) -> None:
        self._remote = remote
        self._pools = pools
        self._rewards = EpisodeRewards(remote)
        self._actions = Actions([], "step")
        self._connection: OpenEnvConnection | None = None
        self._last_action: asyncio.Task[Result] | None = None
        self._lock = asyncio.Lock()
        self._next_instruction: Mapping[str, Any] = {}
        """The observation with which `shellcamp serve` has begun the task's next step, if it has."""
        self._warnings: set[str] = set()
        self.instruction = ""
        self.agent_seconds: float | None = None
        self.tampering: Sequence[str] = ()

    @property
    def tools(self) -> Sequence[Tool]:
        return self._actions.tools

    @property
    def warnings(self) -> Sequence[str]:
        return [*self._rewards.warnings(), *sorted(self._warnings)]

    @property
    def _is_served(self) -> bool:
        """Whether the server is `shellcamp serve`."""
        return self._actions.style == "served"

    @property
    def _follows_tbench(self) -> bool:
        """Whether the server gives the field `instruction`, and grades on `EVALUATE`, as tbench2_env does."""
        return self._actions.style in ("exec", "served")

    async def start(self) -> None:
        pool = self._pools.for_url(self._remote.url)
        schema = await pool.schema(self._remote)
        self._connection, answer = await pool.acquire(self._remote)
        observation = _observation_in(answer)
        self._actions = await find_actions(
            self._remote, schema, observation, self._connection, self._answer_seconds()
        )
        self._read_instruction(observation)

    def _read_instruction(self, observation: Mapping[str, Any]) -> None:
        template = "{instruction}" if self._follows_tbench else ""
        self.instruction = instruction_of(self._remote, observation, template)
        if self._is_served:
            self._actions = Actions(served_tools(observation), "served")
            self.agent_seconds = as_dict(observation.get("info")).get("seconds")

    def _answer_seconds(self, command_timeout: float | None = None) -> float:
        """Return how long to wait for the server's answer."""
        if self._remote.timeout:
            return self._remote.timeout
        if self._is_served:
            return _SERVED_SECONDS
        return command_timeout or SLOW_SECONDS

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """Take one action. It cannot be taken back, so its reward counts even if the caller is cancelled."""
        names = [offered.name for offered in self.tools]
        if tool not in names:
            return no_such_tool(tool, names)
        async with self._lock:
            await self._wait_for_last_action()
            if self._rewards.over:  # Not every agent heeds `finished`.
                raise LimitReached("submitted")
            self._last_action = asyncio.create_task(self._act(tool, arguments, timeout))
            result = await asyncio.shield(self._last_action)
            if self._rewards.abort_reason:
                raise LimitReached("timeout" if result.timed_out else "format_errors")
            return result

    async def _wait_for_last_action(self) -> None:
        """Wait for the last action's answer. Its failure is raised each time, so no agent can swallow it."""
        if self._last_action:
            await asyncio.shield(self._last_action)

    async def _act(self, tool: str, arguments: Mapping[str, Any], timeout: float | None) -> Result:
        assert self._connection
        kind, data = self._actions.message(tool, arguments, timeout)
        seconds = self._answer_seconds(timeout)
        try:
            answer = await self._connection.ask(kind, data, seconds)
        except MessageRejected as error:
            if error.invalid:
                return Result(output=encodable(f"Invalid action: {error}"), exit_code=1)
            self._warnings.add(_RAISED)
            return Result(output=encodable(f"Error: {error}"), exit_code=1)
        except SessionCrashed:
            self._rewards.abort_reason = "an invalid action made the server end the session"
            return Result(output="", exit_code=1)
        except AnswerTimeout:
            if not await self._agent_caused_timeout():
                raise
            self._rewards.abort_reason = f"an action took more than {seconds:g} s"
            return Result(output="", timed_out=True)
        observation = answer
        if kind == "step":
            self._rewards.add(answer)
            observation = _observation_in(answer)
        if warning := missing_field_message(self._remote.observation, observation):
            self._warnings.add(warning)
        result = self._actions.result(tool, observation, self._remote.observation)
        finished = result.finished or self._rewards.ended
        return result.model_copy(update={"output": encodable(result.output), "finished": finished})

    async def _agent_caused_timeout(self) -> bool:
        """Tell whether the agent is to blame for an action that got no answer in time.

        The server must still be healthy. By default the action must also be a shell command, since the agent
        then decides how long it takes. The setting `on_timeout` overrides that default.
        """
        rule = self._remote.on_timeout
        if rule == "unfinished" or (rule == "auto" and self._actions.style == "exec"):
            with suppress(ServiceError):
                return await asyncio.to_thread(request_json, self._remote, "/health") is not None
        return False

    async def solve(self) -> Result:
        raise InputError("an OpenEnv server gives no reference solution; use another agent than the oracle")

    async def grade(self) -> Sequence[Score]:
        await self._wait_for_last_action()
        closing_action = self._remote.closing_action
        if not closing_action and self._follows_tbench:
            closing_action = EVALUATE
        verdict = None
        if closing_action and not self._rewards.over:
            verdict = await self._ask_for_verdict(closing_action)
            if self._is_served and not verdict.get("done") and served_tools(_observation_in(verdict)):
                self._next_instruction = _observation_in(verdict)
            else:
                self._rewards.add(verdict, closing=True)
        score = self._rewards.score()
        if self._is_served and self._rewards.ended and score.value is not None:
            return self._served_scores(score, verdict or await self._ask_for_verdict(EVALUATE))
        return [score]

    def _served_scores(self, score: Score, verdict: Mapping[str, Any]) -> list[Score]:
        """Read the details in a verdict of `shellcamp serve`, so that the rollout counts as a local one."""
        info = as_dict(_observation_in(verdict).get("info"))
        self.tampering = (_TAMPERED,) if info.get("tampered") else ()
        verifier_reward = info.get("verifier_reward")
        if is_finite(verifier_reward):
            score = score.model_copy(update={"value": verifier_reward})
        all_steps = info.get(ALL_STEPS)
        if is_finite(all_steps):
            return [score, Score(name=ALL_STEPS, value=all_steps)]
        return [score]

    async def _ask_for_verdict(self, action: Mapping[str, Any]) -> dict[str, Any]:
        assert self._connection
        try:
            return await self._connection.ask("step", action, self._answer_seconds())
        except MessageRejected as error:
            if error.invalid:
                raise InputError(f"tasks.openenv.closing_action = {action} is invalid: {error}") from None
            raise VerifierError(f"{self._remote.url}: the closing action failed: {error}") from None

    def save_artifacts(self, folder: Path) -> None:
        """Save nothing, because a task's artifacts stay on the server."""

    async def next_step(self) -> bool:
        observation = self._next_instruction
        if not observation:
            return False
        self._next_instruction = {}
        self._read_instruction(observation)
        return True

    async def close(self) -> None:
        try:
            if self._last_action:
                self._last_action.cancel()
                await asyncio.gather(self._last_action, return_exceptions=True)
        finally:
            if self._connection:
                pool = self._pools.for_url(self._remote.url)
                await pool.release(self._connection, reuse=self._remote.reuse)


def _observation_in(answer: Mapping[str, Any]) -> dict[str, Any]:
    """Return an answer's observation as named fields. A bare value becomes the field `observation`."""
    observation = answer.get("observation")
    return observation if isinstance(observation, dict) else {"observation": observation}
