"""Run a script in an agent's place, in a fresh sandbox, and see what the verifier makes of it.

The script is a `Probe`, and one run of it is an `Attempt`. A probe runs as an ordinary rollout, by an agent
that asks no model, so it is graded exactly as a real agent's work would be. For a task without a shell, the
script is a list of tool calls. A tool-database task is replayed instead, so that its clock and its random
seed can be set.
"""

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

SOLVE = "/solution/solve.sh"
"""The command with which a probe runs the task's solution."""

_OUTPUT_CHARACTERS = 6000
_CALL_RESULT_CHARACTERS = 300
_REPLAY_LOG_CHARACTERS = 400

Ending = Literal["yes", "failed", "timeout"]
"""Whether a script finished: with status 0, with another status, or not in time."""

Watcher = Callable[[TerminalEnvironment], Awaitable[object]]
"""A function that looks at the sandbox after a probe's script has run, and before the verifier does."""


class Probe(Record):
    """A script to run in the agent's place."""

    kind: str
    """What the probe tries, such as `nop`, `oracle` or `placeholder`."""
    title: str
    """What the script does, worded as the subject of a sentence: "an empty /app/out.txt"."""
    script: str = ""
    """The script, which runs as the agent's user from /solution/probe.sh. An empty one does nothing.

    For a task without a shell it is `Calls`, as JSON.
    """
    solution: bool = False
    """Whether the task's solution folder is at /solution, as it is for the oracle."""
    step: int = 0
    """The index of the step at which the script runs. The steps before it are solved first."""


class Attempt(Record):
    """One run of a probe, with the verifier's verdict."""

    probe: Probe
    reward: float | None = None
    """The verifier's own number. The scoring rule is not applied, since the verifier is what is tested."""
    finished: Ending = "yes"
    """How the script ended."""
    output: str = ""
    """What the script printed."""
    log: str = ""
    """What the verifier printed."""
    error: str | None = None
    """Why there is no verdict, if there is none."""
    error_kind: str | None = None
    """What failed, such as `verifier`, `sandbox` or `setup`."""
    tampering: tuple[str, ...] = ()
    """The changes to the test runner for which the attempt was flagged."""
    timings: dict[str, float] = {}
    """The seconds that each phase took, such as `agent` and `grade`."""

    @property
    def passed(self) -> bool:
        """Whether the verifier gave the full reward."""
        return self.reward is not None and self.reward >= 1

    @property
    def score(self) -> float | None:
        """What an agent that did the same would earn under the scoring rule."""
        return None if self.reward is None else counted_reward(self.reward, (), self.tampering)


def nop(step: int = 0) -> Probe:
    """Make the probe that does nothing, which every verifier must fail."""
    return Probe(kind="nop", title="doing nothing", step=step)


def oracle(step: int = 0) -> Probe:
    """Make the probe that runs the task's solution, which every verifier must pass."""
    return after_solution("oracle", "the solution", "", step)


def after_solution(kind: str, title: str, script: str, step: int = 0) -> Probe:
    """Make a probe that runs the task's solution and then `script`."""
    return Probe(kind=kind, title=title, script=f"{SOLVE}\n{script}", solution=True, step=step)


def has_solution(task: Task) -> bool:
    """Tell whether the task comes with a way to solve it."""
    return kind_of(task).has_solution(task)


class Calls(Record):
    """The script of a probe for a task that has no shell."""

    calls: Sequence[tuple[str, dict[str, Any]]] = ()
    """The name and the arguments of each tool call."""
    clock: datetime | None = None
    """The time that a tool task's code takes for the present. It is in UTC, unless it names a zone."""
    seed: int | None = None
    """The seed of the random numbers that a tool task's code draws."""

    @property
    def timestamp(self) -> float | None:
        """The clock in seconds since 1970, if one is set."""
        if self.clock is None:
            return None
        return self.clock.replace(tzinfo=self.clock.tzinfo or UTC).timestamp()

    @property
    def script(self) -> str:
        """The JSON text that a `Probe` holds."""
        return json.dumps(self.model_dump(mode="json", exclude_none=True))


def read_calls(script: str, where: object = "the script") -> Calls:
    """Parse a probe's script as `Calls`, or as a bare list of calls like gold.json. Errors name `where`."""
    try:
        data = json.loads(script or "[]")
        if isinstance(data, list):
            return Calls.model_validate({"calls": data})
        # The None makes an object without the key "calls" invalid.
        return Calls.model_validate({"calls": None} | data)
    except (ValidationError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f'{where}: this task has no shell; give JSON such as [["tool", {{"id": 1}}]], '
            'or {"calls": [...], "clock": "2026-01-31T12:00:00", "seed": 1}'
        ) from error


class ProbeRunner:
    """Runs probes, and holds the sandboxes in which tasks are made and checked.

    The sandboxes run on this machine, whatever the recipe's `[ray]` says.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.environments = Environments(recipe.sandbox, recipe.rollout.reward_key)

    async def ready(self, task: Task) -> Task:
        """Build the task's images. A task that cannot run here comes back with a `refusal`."""
        task = self.environments.checked(task)
        return task if task.refusal else await self.environments.ready(task)

    @asynccontextmanager
    async def open(self, task: Task, step: int = 0) -> AsyncIterator[TerminalEnvironment]:
        """Open a terminal task as the agent would find it at `step`, with the earlier steps solved."""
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
        """Run the probe for at most `seconds`, and then the verifier. A fault of the host is retried.

        `watch` is called between the script and the verifier.
        """
        if offers(task, "database"):
            return await self._replay(task, probe)
        recipe = self.recipe
        kind = kind_of(task)
        settings = recipe.agent_for(task.kind)
        result: Result | None = None

        async def roll_out() -> Rollout:
            nonlocal result
            agent: _ScriptAgent | _CallListAgent
            if kind.harbor_format:
                agent = _ScriptAgent(probe, watch)
            else:
                solution = kind.solution(task) if probe.solution else []
                agent = _CallListAgent([*solution, *read_calls(probe.script).calls], settings.command_timeout)
            model = RecordingModel(None, recipe.sampling, settings, 0)
            rollout = await run_one(task, Key(task=task.name), agent, model, self.environments, seconds)
            result = agent.result
            return rollout

        # A verifier that gives no verdict is something that the audit has found, so it is not retried.
        rollout, _ = await with_retries(
            roll_out,
            recipe.rollout.retries,
            is_final=lambda tried: tried.error_kind not in ("sandbox", "setup"),
        )
        return _attempt_of(task, probe, rollout, result)

    async def _replay(self, task: Task, probe: Probe) -> Attempt:
        """Replay the probe's calls on a tool-database task, in a sandbox of its own."""
        environment = ToolEnvironment(task, self.environments)
        try:
            await environment.start(for_replays=True)
            attempt, _ = await replay_probe(environment, probe, kind_of(task).solution(task))
            return attempt
        except (ShellcampError, OSError) as error:
            # The code that sets up a tool task also grades it, so its failure is the verifier's.
            error_kind = "verifier" if isinstance(error, SetupError) else "sandbox"
            return Attempt(probe=probe, error=str(error), error_kind=error_kind)
        finally:
            await environment.close()

    def close(self) -> None:
        """Release what the sandboxes share."""
        self.environments.close()


class _ScriptAgent:
    """An `Agent` that solves the steps before the probe's, runs its script, and leaves later steps alone."""

    def __init__(self, probe: Probe, watch: Watcher | None) -> None:
        self._probe = probe
        self._watch = watch
        self._step = -1  # `run` is called once for each step.
        self.result: Result | None = None

    async def run(self, environment: Environment, model: Model) -> str:
        terminal = _terminal_of(environment)
        probe = self._probe
        self._step += 1
        if self._step < probe.step:
            await terminal.solve()
        elif self._step == probe.step:
            if probe.script:
                self.result = await terminal.run_script(probe.script, solution=probe.solution)
            else:
                self.result = Result(output="")
            if self._watch:
                await self._watch(terminal)
        return "submitted"


class _CallListAgent:
    """An `Agent` that makes a fixed list of tool calls, until one of them ends the task."""

    def __init__(self, calls: Sequence[ToolUse], seconds: float) -> None:
        self._calls = calls
        self._seconds = seconds
        self.result: Result | None = None

    async def run(self, environment: Environment, model: Model) -> str:
        results: list[Result] = []
        for name, arguments in self._calls:
            results.append(await environment.call(name, arguments, timeout=self._seconds))
            if results[-1].finished:
                break
        failed = any(result.exit_code or result.timed_out for result in results)
        self.result = Result(output=_describe_calls(self._calls, results), exit_code=int(failed))
        return "submitted"


def _terminal_of(environment: Environment) -> TerminalEnvironment:
    terminal = local_terminal(environment)
    assert terminal, "only a Harbor task is probed with a script"
    return terminal


def _attempt_of(task: Task, probe: Probe, rollout: Rollout, result: Result | None) -> Attempt:
    """Read the verdict on the probe's step from a rollout. `result` is None if the script did not end."""
    step_name = task.steps[probe.step].name if task.steps else ""
    scores = list(rollout.scores)
    reward = rollout.verifier_reward
    error = rollout.error or None
    error_kind = rollout.error_kind
    if step_name:
        scores = [score for score in scores if score.name == f"{step_name}/reward"]
        if scores:
            reward = scores[0].value
            error = error_kind = None  # This step was graded, so an error belongs to a later one.
        else:
            reward = None
            error = error or "the step was not reached"

    finished: Ending = "timeout"
    if result is not None:
        finished = "failed" if result.exit_code else "yes"
    return Attempt(
        probe=probe,
        reward=reward,
        finished=finished,
        output=shorten_log(result.output, _OUTPUT_CHARACTERS) if result else "",
        log=shorten_log(scores[0].explanation, _OUTPUT_CHARACTERS) if scores else "",
        error=error,
        error_kind=error_kind,
        tampering=rollout.tampering,
        timings=rollout.timings,
    )


async def replay_probe(
    environment: ToolEnvironment, probe: Probe, gold: Sequence[ToolUse]
) -> tuple[Attempt, ToolReplay]:
    """Replay a probe's calls on the untouched database of a tool task, and grade the result.

    The task's `verify` alone decides, since the gold calls would always match their own hash. Only a task
    without `verify` is graded by the hash.
    """
    given = read_calls(probe.script)
    calls = [*gold, *given.calls] if probe.solution else list(given.calls)
    replay = await environment.replay(calls, clock=given.timestamp, seed=given.seed)

    reward = replay.verify
    if replay.verify_error:
        log = f"verify fails: {replay.verify_error}"
    elif reward is not None:
        log = f"verify gives {reward}"
    else:
        gold_replay = await environment.replay(gold, clock=given.timestamp)
        same = replay.hash == gold_replay.hash
        reward = float(same)
        log = f"there is no verify, and a gold replay leaves {'the same' if same else 'another'} hash"

    failures = [index for index, result in enumerate(replay.results) if result.exit_code]
    if probe.kind == "oracle" and failures:  # Grading would then have no hash to compare with.
        first = failures[0]
        reward = 0
        log = f"gold call {first + 1} ({calls[first][0]}) fails: {replay.results[first].output}"
    elif probe.kind == "oracle" and replay.hash == replay.untouched_hash:
        reward = 0
        log = "the gold calls change nothing"

    attempt = Attempt(
        probe=probe,
        reward=reward,
        finished="failed" if failures else "yes",
        output=shorten_log(_describe_calls(calls, replay.results), _OUTPUT_CHARACTERS),
        log=shorten_log(log, _REPLAY_LOG_CHARACTERS),
    )
    return attempt, replay


def _describe_calls(calls: Sequence[ToolUse], results: Sequence[Result]) -> str:
    """List each call that was made, by its tool's name and its shortened result."""
    lines = []
    for (name, _), result in zip(calls, results, strict=False):
        label = f"{name} failed" if result.exit_code else name
        lines.append(f"{label}: {head_and_tail(result.output, _CALL_RESULT_CHARACTERS)}")
    return "\n".join(lines)
