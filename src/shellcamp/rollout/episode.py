"""The episode driver: start an environment, let someone act, grade, go to the next step, and close.

An episode is one try at a task, and a step is one of the task's instructions. Everything that plays a task
goes through `Episode`: a rollout of an agent, a client of `serve`, Hugging Face's trainer TRL, the audit and
a person in `shellcamp shell`. `with_retries` is the one rule for trying again.

    async with Episode(task, make) as episode:
        while not episode.done:
            async with episode.guarded():
                ...  # Act on episode.environment.
            await episode.hand_in()
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Protocol, Self, TypeVar

from shellcamp.core.errors import (
    InputError,
    ModelError,
    SandboxError,
    ServiceError,
    SetupError,
    VerifierError,
)
from shellcamp.core.protocols import EnvironmentFactory
from shellcamp.core.records import ErrorKind
from shellcamp.core.scoring import Score, counted_reward
from shellcamp.core.task import Task
from shellcamp.environments.wrapper import EnvironmentWrapper

_ERROR_KINDS: dict[type[Exception], ErrorKind] = {
    InputError: "task",
    SandboxError: "sandbox",
    SetupError: "setup",
    ModelError: "model",
    ServiceError: "service",
    VerifierError: "verifier",
}
"""Whose fault each class of exception is. Any other exception is a fault in somebody's code."""


class Episode:
    """One try at one task.

    Its methods never raise for a fault of the task or the host. Such a fault ends the episode, with an
    `error` and no reward. `error` and `scores` may quote the tests and name the host's files, so they
    must not be shown to the agent. Use an episode from one asyncio task at a time.
    """

    environment: EnvironmentWrapper

    def __init__(
        self,
        task: Task,
        make: EnvironmentFactory,
        timeout: float | None = None,
        artifacts: Path | None = None,
    ) -> None:
        """Set the episode up, without starting it.

        `make` makes the task's environment. `timeout` caps the agent's seconds for each step. `artifacts` is
        the folder in which to save the files that are taken from the sandbox.
        """
        self.task = task
        self._make, self._timeout, self._artifacts = make, timeout, artifacts
        self._is_open = False
        self.step = 0
        """How many instructions have been graded."""
        self.seconds: float | None = None
        """The agent's time for the present instruction."""
        self.done = False
        self.scores: Sequence[Score] = ()
        self.verifier_reward: float | None = None
        """The verifier's own number. It is None until the last step is graded, and after an error."""
        self.tampering: Sequence[str] = ()
        self.warnings: Sequence[str] = ()
        self.notes: Sequence[str] = ()
        self.exception: Exception | None = None
        """The fault that ended the episode."""
        self.timings: dict[str, float] = {}
        """The seconds spent in each phase, over all steps."""

    @property
    def reward(self) -> float | None:
        """What the episode counts for under the scoring rule, or None if it has no verdict."""
        if self.verifier_reward is None:
            return None
        return counted_reward(self.verifier_reward, self.scores, self.tampering)

    @property
    def error_kind(self) -> ErrorKind | None:
        """Whose fault ended the episode, if one did."""
        if self.exception is None:
            return None
        for error_class, kind in _ERROR_KINDS.items():
            if isinstance(self.exception, error_class):
                return kind
        return "code"

    @property
    def error(self) -> str | None:
        """The message of the fault that ended the episode, if one did."""
        if self.error_kind == "code":
            return f"{type(self.exception).__name__}: {self.exception}"
        return None if self.exception is None else str(self.exception)

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:  # It was cancelled, and `__aexit__` will not be called.
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @asynccontextmanager
    async def guarded(self) -> AsyncIterator[None]:
        """Do work on `environment`. A fault in it ends the episode, and is not raised."""
        try:
            yield
        except Exception as error:
            self.fail(error)
            await self.close()

    def fail(self, error: Exception) -> None:
        """Record a fault, which leaves the episode without a reward. Of several faults, the first is kept."""
        self.exception = self.exception or error
        self.verifier_reward = None

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the time that the block takes to `timings[phase]`, where `phase` is a name such as "grade"."""
        began = time.monotonic()
        try:
            yield
        finally:
            self.timings[phase] = round(self.timings.get(phase, 0) + time.monotonic() - began, 4)

    async def start(self) -> None:
        """Make the environment, and ready the first instruction."""
        async with self.guarded():
            if self.task.refusal:
                raise InputError(self.task.refusal)
            with self.timed("start"):
                self.environment = EnvironmentWrapper(self._make(self.task), self.task)
                self._is_open = True
                await self.environment.start()
            self._enter_step()

    def _enter_step(self) -> None:
        limits = (self._timeout, self.environment.agent_seconds)
        self.seconds = min((seconds for seconds in limits if seconds), default=None)

    async def hand_in(self) -> None:
        """Grade the present instruction, and move to the next. After the last one, close the episode."""
        if self.done:
            return
        async with self.guarded():
            with self.timed("grade"):
                self.scores = tuple(await self.environment.grade())
            self.step += 1
            with self.timed("start"):
                goes_on = await self.environment.next_step()
            if goes_on:
                self._enter_step()
            else:
                self._conclude()
                await self.close()

    def _conclude(self) -> None:
        environment = self.environment
        if self._artifacts:
            environment.save_artifacts(self._artifacts)
        self.tampering = tuple(environment.tampering)
        self.notes = tuple(environment.notes)
        self.warnings = tuple(environment.warnings)
        self.verifier_reward = reward_of(self.scores)

    async def close(self) -> None:
        """End the episode without grading. It may be called more than once."""
        self.done = True
        if not self._is_open:
            return
        self._is_open = False
        try:
            with self.timed("close"):
                await self.environment.close()
        # A failed clean-up casts doubt on the host, so the episode loses its reward.
        except Exception as error:
            self.fail(error)


def reward_of(scores: Sequence[Score]) -> float:
    """Return the value of the score named `reward`, or of the only score."""
    chosen = [score for score in scores if score.name == "reward"] or scores
    if len(chosen) != 1:
        names = ", ".join(score.name for score in scores) or "none"
        raise InputError(
            f"the verifier gave several scores ({names}); set rollout.reward_key to the one to use"
        )
    if chosen[0].value is None:
        raise VerifierError(chosen[0].explanation or "the verifier gave no verdict")
    return chosen[0].value


class Try(Protocol):
    """An episode or a rollout, as far as the rule for retries looks at it."""

    @property
    def error(self) -> str | None:
        """The message of the fault that ended the try, if one did."""

    @property
    def error_kind(self) -> ErrorKind | None:
        """Whose fault that was."""


T = TypeVar("T", bound=Try)


async def with_retries(
    attempt: Callable[[], Awaitable[T]], retries: int, *, is_final: Callable[[T], bool] = lambda _: False
) -> tuple[T, list[str]]:
    """Call `attempt` again after an error, at most `retries` times.

    Return the last try, and the error messages of those before it. An error of the task itself would only
    come again, so it is never retried. Nor is a try for which `is_final` returns true.
    """
    earlier_errors: list[str] = []
    while True:
        tried = await attempt()
        if tried.error is None or tried.error_kind == "task" or is_final(tried):
            return tried, earlier_errors
        if len(earlier_errors) == retries:
            return tried, earlier_errors
        earlier_errors.append(tried.error)
