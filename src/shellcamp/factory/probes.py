"""For a task without a shell, a probe's script is a list of calls, as JSON."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import ValidationError

from shellcamp.core.errors import InputError, SetupError, ShellcampError
from shellcamp.core.logs import shorten_log
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Key, Result, Rollout
from shellcamp.core.scoring import counted_reward
from shellcamp.core.task import Record, Task
from shellcamp.core.text import head_and_tail
from shellcamp.environments.kind import ToolUse, kind_of, offers
from shellcamp.environments.maker import Environments
from shellcamp.environments.terminal.environment import TerminalEnvironment, local_terminal
from shellcamp.environments.tools.environment import ToolEnvironment, ToolReplay
from shellcamp.models.recorder import RecordingModel
from shellcamp.recipe import Recipe
from shellcamp.rollout.episode import Episode, with_retries
from shellcamp.rollout.play import run_one

_RESULT_CHARACTERS = 300


class Calls(Record):
    calls: Sequence[tuple[str, dict[str, Any]]] = ()
    clock: datetime | None = None
    """What a tool task's code takes for the time. UTC, unless it says otherwise."""
    seed: int | None = None

    @property
    def timestamp(self) -> float | None:
        return self.clock.replace(tzinfo=self.clock.tzinfo or UTC).timestamp() if self.clock else None

    @property
    def script(self) -> str:
        return json.dumps(self.model_dump(mode="json", exclude_none=True))


def read_calls(script: str, where: object = "the script") -> Calls:
    """A bare list will do, as in gold.json."""
    try:
        data = json.loads(script or "[]")
        return Calls.model_validate({"calls": data} if isinstance(data, list) else {"calls": None} | data)
    except (ValidationError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f'{where}: this task has no shell; give JSON such as [["tool", {{"id": 1}}]], '
            'or {"calls": [...], "clock": "2026-01-31T12:00:00", "seed": 1}'
        ) from error


def listing(calls: Sequence[ToolUse], results: Sequence[Result]) -> str:
    return "\n".join(
        f"{name}{' failed' * bool(result.exit_code)}: {head_and_tail(result.output, _RESULT_CHARACTERS)}"
        for (name, _), result in zip(calls, results, strict=False)
    )


SOLVE = "/solution/solve.sh"
_KEPT_CHARACTERS = 6000
Watcher = Callable[[TerminalEnvironment], Awaitable[object]]


class Probe(Record):
    kind: str
    title: str
    """What it does, as the subject of a sentence: "an empty /app/out.txt"."""
    script: str = ""
    """It runs as the agent's user, from /solution/probe.sh. An empty one does nothing.

    For a task without a shell it is `Calls`, as JSON.
    """
    solution: bool = False
    """The task's solution folder is at /solution, as it is for the oracle."""
    step: int = 0
    """The steps before this one are solved first."""


class Attempt(Record):
    probe: Probe
    reward: float | None = None
    """The verifier's own number, since it is the verifier that is being tried."""
    finished: Literal["yes", "failed", "timeout"] = "yes"
    """How the script ended."""
    output: str = ""
    log: str = ""
    """The verifier's."""
    error: str | None = None
    error_kind: str | None = None
    tampering: tuple[str, ...] = ()
    timings: dict[str, float] = {}

    @property
    def passed(self) -> bool:
        return self.reward is not None and self.reward >= 1

    @property
    def score(self) -> float | None:
        """What an agent that did the same would earn under the scoring rule."""
        return None if self.reward is None else counted_reward(self.reward, (), self.tampering)


def nop(step: int = 0) -> Probe:
    return Probe(kind="nop", title="doing nothing", step=step)


def oracle(step: int = 0) -> Probe:
    return after_solution("oracle", "the solution", "", step)


def after_solution(kind: str, title: str, script: str, step: int = 0) -> Probe:
    return Probe(kind=kind, title=title, script=f"{SOLVE}\n{script}", solution=True, step=step)


def has_solution(task: Task) -> bool:
    """Tell whether the task comes with a way to solve it."""
    return kind_of(task).has_solution(task)


class _Prober:
    """An agent that solves the steps before the probe's, and leaves those after it."""

    def __init__(self, probe: Probe, watch: Watcher | None) -> None:
        self._probe, self._watch, self._step = probe, watch, -1
        self.result: Result | None = None

    async def run(self, environment: Environment, model: Model) -> str:
        terminal = _terminal_of(environment)
        self._step += 1
        if self._step < self._probe.step:
            await terminal.solve()
        elif self._step == self._probe.step:
            self.result = await _apply(terminal, self._probe)
            if self._watch:
                await self._watch(terminal)
        return "submitted"


class _Caller:
    """An agent that makes set calls, until one ends the task."""

    def __init__(self, calls: Sequence[ToolUse], seconds: float) -> None:
        self._calls, self._seconds = calls, seconds
        self.result: Result | None = None

    async def run(self, environment: Environment, model: Model) -> str:
        results: list[Result] = []
        for name, arguments in self._calls:
            results.append(await environment.call(name, arguments, timeout=self._seconds))
            if results[-1].finished:
                break
        failed = any(each.exit_code or each.timed_out for each in results)
        self.result = Result(output=listing(self._calls, results), exit_code=int(failed))
        return "submitted"


async def replayed(
    environment: ToolEnvironment, probe: Probe, gold: Sequence[ToolUse]
) -> tuple[Attempt, ToolReplay]:
    """`verify` alone decides, since a gold replay would always match its own hash. Without one, the hash."""
    given = read_calls(probe.script)
    calls = [*(gold if probe.solution else ()), *given.calls]
    replay = await environment.replay(calls, clock=given.timestamp, seed=given.seed)
    reward, log = replay.verify, f"verify gives {replay.verify}"
    if replay.verify_error:
        log = f"verify fails: {replay.verify_error}"
    elif reward is None:
        same = replay.hash == (await environment.replay(gold, clock=given.timestamp)).hash
        reward, log = (
            same,
            f"there is no verify, and a gold replay leaves {'the same' if same else 'another'} hash",
        )
    failed = next((n for n, result in enumerate(replay.results) if result.exit_code), None)
    if probe.kind == "oracle" and failed is not None:  # Grading then has no hash to compare with.
        reward, log = 0, f"gold call {failed + 1} ({calls[failed][0]}) fails: {replay.results[failed].output}"
    elif probe.kind == "oracle" and replay.hash == replay.untouched_hash:
        reward, log = 0, "the gold calls change nothing"
    attempt = Attempt(
        probe=probe,
        reward=reward,
        finished="yes" if failed is None else "failed",
        output=shorten_log(listing(calls, replay.results), _KEPT_CHARACTERS),
        log=shorten_log(log, 400),
    )
    return attempt, replay


def _terminal_of(environment: Environment) -> TerminalEnvironment:
    terminal = local_terminal(environment)
    assert terminal, "only a Harbor task is probed with a script"
    return terminal


async def _apply(environment: TerminalEnvironment, probe: Probe) -> Result:
    if not probe.script:
        return Result(output="")
    return await environment.run_script(probe.script, solution=probe.solution)


class ProbeRunner:
    """Sandboxes for making and checking tasks. They run on this machine, whatever the recipe's `[ray]`."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.environments = Environments(recipe.sandbox, recipe.rollout.reward_key)

    async def ready(self, task: Task) -> Task:
        """Builds its images. If it cannot run here, it comes back with a `refusal`."""
        task = self.environments.checked(task)
        return task if task.refusal else await self.environments.ready(task)

    @asynccontextmanager
    async def open(self, task: Task, step: int = 0) -> AsyncIterator[TerminalEnvironment]:
        """The task as the agent would find it."""
        async with Episode(task, self.environments) as episode:
            while episode.step < step and not episode.done:
                await episode.environment.solve()
                await episode.hand_in()
            if episode.exception:
                raise episode.exception
            if episode.done:
                raise InputError(f"{task.path}: the solution does not get as far as step {step + 1}")
            yield _terminal_of(episode.environment)

    async def run(
        self, task: Task, probe: Probe, *, seconds: float | None = None, watch: Watcher | None = None
    ) -> Attempt:
        """`watch` is called between the script and the verifier. A fault of the host is tried again."""
        if offers(task, "database"):
            return await self._replay(task, probe)
        recipe, kind = self.recipe, kind_of(task)
        settings = recipe.agent_for(task.kind)
        result: Result | None = None

        async def attempt() -> Rollout:
            nonlocal result
            agent: _Prober | _Caller = _Prober(probe, watch)
            if not kind.harbor_format:
                solution = kind.solution(task) if probe.solution else []
                agent = _Caller([*solution, *read_calls(probe.script).calls], settings.command_timeout)
            model = RecordingModel(None, recipe.sampling, settings, 0)
            rollout = await run_one(task, Key(task=task.name), agent, model, self.environments, seconds)
            result = agent.result
            return rollout

        # A verifier that gives no verdict is something that the audit has found, so it is not retried.
        rollout, _ = await with_retries(
            attempt,
            recipe.rollout.retries,
            is_final=lambda tried: tried.error_kind not in ("sandbox", "setup"),
        )
        return _attempt(task, probe, rollout, result)

    async def _replay(self, task: Task, probe: Probe) -> Attempt:
        environment = ToolEnvironment(task, self.environments)
        try:
            await environment.start(for_replays=True)
            return (await replayed(environment, probe, kind_of(task).solution(task)))[0]
        except (ShellcampError, OSError) as error:
            kind = "verifier" if isinstance(error, SetupError) else "sandbox"  # The task's code also grades.
            return Attempt(probe=probe, error=str(error), error_kind=kind)
        finally:
            await environment.close()

    def close(self) -> None:
        self.environments.close()


def _attempt(task: Task, probe: Probe, rollout: Rollout, result: Result | None) -> Attempt:
    name = task.steps[probe.step].name if task.steps else ""
    scores = [score for score in rollout.scores if not name or score.name == f"{name}/reward"]
    graded = bool(name and scores)  # Then an error belongs to a later step.
    return Attempt(
        probe=probe,
        reward=scores[0].value if graded else None if name else rollout.verifier_reward,
        finished="timeout" if result is None else "failed" if result.exit_code else "yes",
        output=shorten_log(result.output, _KEPT_CHARACTERS) if result else "",
        log=shorten_log(scores[0].explanation, _KEPT_CHARACTERS) if scores else "",
        error=None if graded else rollout.error or ("the step was not reached" if name else None),
        error_kind=None if graded else rollout.error_kind,
        tampering=rollout.tampering,
        timings=rollout.timings,
    )
