"""Let an agent play one episode, and make the `Rollout` that records it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shellcamp.core.clock import limit
from shellcamp.core.errors import LimitReached
from shellcamp.core.protocols import Agent, Environment, EnvironmentFactory
from shellcamp.core.records import FINAL_ANSWER, Call, Key, Result, Rollout, Turn, latest_action_turn
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.environments.wrapper import EnvironmentWrapper
from shellcamp.models.recorder import RecordingModel
from shellcamp.models.wire import encodable
from shellcamp.rollout.episode import Episode

_KEPT_CHARACTERS = 4000


async def run_one(
    task: Task,
    key: Key,
    agent: Agent,
    model: RecordingModel,
    make: EnvironmentFactory,
    timeout: float | None,
    artifacts: Path | None = None,
) -> Rollout:
    """Let `agent` play one try at `task`, and return the rollout, with `key` as its identity.

    `model` answers the agent and records its turns, so each try needs a new one. `make` makes the task's
    environment. `timeout` caps the agent's seconds for each instruction. `artifacts` is the folder in which
    to save the files that are taken from the sandbox.

    A fault during the try is not raised. The rollout then has an `error` and no reward.
    """
    stop = "error"
    submissions: list[int] = []
    log = _CallLog(model.turns)
    async with Episode(task, make, timeout, artifacts) as episode:
        while not episode.done:
            async with episode.guarded():  # A fault in this block ends the episode, and is kept as its error.
                environment = _LoggedEnvironment(episode.environment, task, log)
                with episode.timed("agent"):
                    stop = await act(agent, environment, model, episode.seconds)
                model.check_not_failed()
                if stop == "submitted" and (turn := latest_action_turn(model.turns)) is not None:
                    submissions.append(turn)
            await episode.hand_in()  # This grades, and then starts the next step or ends the episode.

    def record() -> Rollout:
        # The error kind "code" means an unexpected exception. Its cause may be a stop reason or a score of
        # the wrong type from the user's own agent or environment, so neither is stored.
        is_sound = episode.error_kind != "code"
        return Rollout(
            key=key,
            turns=tuple(model.turns),
            calls=tuple(log.calls),
            last_result=log.last_result,
            submissions=tuple(submissions),
            stop=stop if is_sound else "error",
            scores=tuple(episode.scores) if is_sound else (),
            tampering=tuple(episode.tampering),
            reward=episode.verifier_reward,  # `Rollout` applies the scoring rule to it.
            error=episode.error,
            error_kind=episode.error_kind,
            warnings=tuple(episode.warnings),
            notes=(*episode.notes, *model.notes),
            timings=episode.timings,
        )

    try:
        return record()
    except ValidationError as error:
        episode.fail(error)
        return record()


async def act(agent: Agent, environment: Environment, model: RecordingModel, seconds: float | None) -> str:
    """Run the agent on the present instruction, and return why it stopped."""
    try:
        async with limit(seconds) as deadline:
            return await agent.run(environment, model) or "submitted"
    except LimitReached as reached:
        return reached.stop
    except TimeoutError:
        if not deadline.expired():
            raise
        model.check_not_stalled()
        return "timeout"


class _CallLog:
    """What an agent has done with its environment. `turns` is the list that the model adds to."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self.turns = turns
        self.calls: list[Call] = []
        self.last_result: Result | None = None

    def keep(self, result: Result) -> None:
        """Remember the head and the tail of a result."""
        output = encodable(head_and_tail(result.output, _KEPT_CHARACTERS))
        self.last_result = Result(output=output, exit_code=result.exit_code, timed_out=result.timed_out)


class _LoggedEnvironment(EnvironmentWrapper):
    """A wrapper that the agent gets in place of the environment, and that logs how each call went.

    The user's own environment may return something other than a `Result` to the user's own agent. That is
    passed on, and is not kept.
    """

    def __init__(self, inner: Environment, task: Task, log: _CallLog) -> None:
        super().__init__(inner, task)
        self._log = log

    async def solve(self) -> Result:
        result = await self._inner.solve()
        if isinstance(result, Result):
            self._log.keep(result)
        return result

    async def call(self, tool: str, arguments: Mapping[str, Any], *more: Any, **options: Any) -> Result:
        turn = latest_action_turn(self._log.turns)
        # A call that is cancelled or raises an exception is logged as failed.
        failed, paused = True, False
        try:
            result = await self._inner.call(tool, arguments, *more, **options)
            failed = False
            if isinstance(result, Result):
                failed = result.exit_code != 0 or result.timed_out
                paused = result.request is not None
                if tool != FINAL_ANSWER.name:
                    self._log.keep(result)
            return result
        finally:
            # Code that pauses to call the host is logged only once, when it ends.
            if not paused:
                self._log.calls.append(Call(turn=turn, tool=encodable(str(tool)), failed=failed))
