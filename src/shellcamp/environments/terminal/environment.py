"""The environment of a terminal task: the agent's sandbox and shell, the oracle, and the task's steps.

A step is one instruction of a task, with its own tests. Most tasks have one. All steps of a task share one
sandbox. Each step gets a new shell, and ends when `grading.py` has graded it.

The oracle is the agent that runs the task's reference solution. Where this module cites Harbor, it means the
benchmark framework whose task format and scoring it follows.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from shellcamp.core.errors import InputError, SetupError
from shellcamp.core.logs import shorten_log
from shellcamp.core.protocols import Environment, Sandbox
from shellcamp.core.records import FINAL_ANSWER, Result, Tool
from shellcamp.core.scoring import ALL_STEPS, Score
from shellcamp.core.task import Step, Task
from shellcamp.environments.program.agent_program import PROGRAM, AgentProgram
from shellcamp.environments.session.python_session import CELL, PythonSession
from shellcamp.environments.terminal import setup
from shellcamp.environments.terminal.downloads import failed_fetches
from shellcamp.environments.terminal.grading import Grader, RunResources, UntouchedRun, Workspace
from shellcamp.models.wire import encodable
from shellcamp.sandbox.shell import Shell

BASH = Tool(
    name="bash",
    description="Run a command in a live bash shell, and get its output and exit code.",
    parameters={
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The command to run."}},
        "required": ["command"],
    },
)
"""The tool that every terminal task offers."""
MAX_ANSWER_CHARACTERS = 20_000
"""A longer answer is cut, because it reaches the tests in an environment variable."""
_SOLVE_SCRIPT = "/solution/solve.sh"
_PROBE_SCRIPT = "/solution/probe.sh"
_ANSWER_MARK = "\n[the answer]\n"


def local_terminal(environment: Environment) -> "TerminalEnvironment | None":
    """Return the terminal behind an environment and its wrappers, if it has one on this machine."""
    return getattr(environment, "local_terminal", None)


class TerminalEnvironment:
    """The `Environment` of one rollout of a terminal task. It is also `Stepped` and `Inspected`."""

    def __init__(self, task: Task, resources: RunResources) -> None:
        self._task = task
        self._resources = resources
        self.tools = (BASH, FINAL_ANSWER) if task.wants_answer else (BASH,)
        self._starter = setup.SandboxStarter(task, resources.sandboxes)
        self._workspace = Workspace(task, PythonSession(self, self._sandbox_and_user))
        self._grader = Grader(self._workspace, self._starter, resources)
        self._cleanup = AsyncExitStack()
        self._cleanup.callback(self._grader.close)
        self._step_values: list[Mapping[str, float]] = []
        """The verifier's values for each step that has been graded."""
        self._step_logs: list[str] = []
        self._has_next_step = False

    @property
    def local_terminal(self) -> Self:
        """This environment, for callers that need its sandbox itself and not only its tools."""
        return self

    @property
    def sandbox(self) -> Sandbox:
        """The agent's sandbox, once the environment has started."""
        return self._workspace.sandbox

    @property
    def step(self) -> Step:
        """The step that the agent is working on."""
        return self._workspace.step

    @property
    def instruction(self) -> str:
        return self.step.instruction

    @property
    def agent_seconds(self) -> float | None:
        return self.step.agent.seconds

    @property
    def warnings(self) -> Sequence[str]:
        return self._starter.warnings

    @property
    def notes(self) -> Sequence[str]:
        return self._grader.notes

    @property
    def tampering(self) -> Sequence[str]:
        return self._grader.tampering

    # Starting and closing.

    async def start(self) -> None:
        self._workspace.sandbox = await self._starter.start(self._task.container, self._cleanup)
        await self._enter_step()

    async def _enter_step(self) -> None:
        """Prepare the sandbox for the present step, and give the agent a new shell in it."""
        workspace, step, container = self._workspace, self.step, self._task.container
        await self.sandbox.set_network(container.network)
        workspace.remarks += await setup.run_scripts(self.sandbox, step.setup)
        if not workspace.touched:
            await setup.check_user(self.sandbox, step.agent.user)
        await setup.start_step(self.sandbox, step, container.build_seconds)
        await self._grader.begin_step()
        await self.sandbox.set_network(step.agent.network)
        workspace.shell = Shell(self.sandbox, step.agent.user)
        if step.shell_setup:
            await workspace.shell.run(step.shell_setup, setup.SCRIPT_SECONDS)
        self._program = AgentProgram(self.sandbox, step.agent.user, step.instruction)
        await workspace.session.kill_kernel()  # Python restarts too, since this step's user may differ.

    async def open_shell(self) -> None:
        """Start the agent's bash now, so that its first command does not have to wait for that."""
        if not self.step.shell_setup:  # That script has started it already.
            await self._workspace.shell.run(":", setup.SCRIPT_SECONDS)

    async def _sandbox_and_user(self) -> tuple[Sandbox, str | None]:
        return self.sandbox, self.step.agent.user

    def save_artifacts(self, folder: Path) -> None:
        self._grader.save_artifacts(folder)

    async def close(self) -> None:
        await self._cleanup.aclose()

    # The agent's tools.

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        if tool == CELL:
            self._workspace.touched = True
            return await self._workspace.session.call(tool, arguments, timeout)
        if tool == PROGRAM:
            return await self._run_program(arguments)
        if tool == FINAL_ANSWER.name and self.step.answer:
            return self._record_answer(arguments.get("answer"))
        command = arguments.get("command")
        if tool != BASH.name or not isinstance(command, str):
            return Result(output="The only tool is bash(command), where command is a string.", exit_code=2)
        return await self._run_in_shell(command, timeout)

    async def _run_program(self, arguments: Mapping[str, Any]) -> Result:
        self._workspace.touched = True
        result = await self._program.call(arguments)
        if result.exit_code:
            output = shorten_log(result.output, 2000)
            self._workspace.remarks.append(f"the agent program ended with {result.exit_code}: {output}")
        return result

    async def _run_in_shell(self, command: str, timeout: float | None = None) -> Result:
        workspace = self._workspace
        workspace.touched = True
        result = await workspace.shell.run(command, timeout)
        workspace.last_command = command
        workspace.last_result = result
        return result

    def _record_answer(self, answer: object) -> Result:
        """Keep the answer for the tests. The result never tells whether it is right."""
        if answer is None:
            return Result(output="final_answer takes one argument, `answer`.", exit_code=1)
        self._workspace.answer = encodable(str(answer)).replace("\0", "").strip()[:MAX_ANSWER_CHARACTERS]
        return Result(output='"Answer recorded."')

    # The oracle, a person, and the audit's probes (scripts that try the task's grading) can act in the
    # agent's place.

    async def solve(self) -> Result:
        if self.step.references:  # A folder /solution would change what `ls /` prints.
            return await self._run_in_shell(self.step.references.commands[0])
        solution = self.step.solution
        if not (solution / "solve.sh").is_file():
            raise InputError(f"{solution / 'solve.sh'}: missing, so the oracle has nothing to run")
        result = await self._run_as_oracle(_SOLVE_SCRIPT, solution=True)
        if result.exit_code:
            output = shorten_log(result.output, 2000)
            self._workspace.remarks.append(f"solve.sh exited with {result.exit_code}: {output}")
        return result

    async def run_script(self, script: str, *, solution: bool) -> Result:
        """Run the text of a bash script in place of the reference solution.

        With `solution`, the script may call /solution/solve.sh. Without it, the script has only what an agent
        has.
        """
        if self.step.references:
            if solution:
                script = script.replace(_SOLVE_SCRIPT, self.step.references.commands[0])
            return await self._run_in_shell(script)
        await self.sandbox.write(_PROBE_SCRIPT, script.encode(errors="surrogateescape"), 0o755)
        return await self._run_as_oracle(f"$BASH {_PROBE_SCRIPT}", solution=solution)

    async def _run_as_oracle(self, command: str, *, solution: bool) -> Result:
        """Run a command outside the shell. With `solution`, it gets the solution's files and variables."""
        self._workspace.touched = True
        env = {"DEBIAN_FRONTEND": "noninteractive"}
        if solution:
            await setup.upload(self.sandbox, self.step.solution, "/solution", scripts=True)
            env |= self._resources.sandboxes.expand(self._task.solution_env)
        if not self.step.answer:
            return await self.sandbox.exec(command, env=env, user=self.step.agent.user)
        # The answer is what the script prints on stdout, so that is kept apart from its stderr.
        command = f'answer=$({command}); code=$?; printf %s "{_ANSWER_MARK}$answer"; exit $code'
        result = await self.sandbox.exec(command, env=env, user=self.step.agent.user)
        errors, _, answer = result.output.rpartition(_ANSWER_MARK)
        self._record_answer(answer)
        output = errors + answer if result.exit_code else answer
        return result.model_copy(update={"output": output})

    async def interact(self, user: str | None = None) -> int:
        """Give the person at this program's terminal a shell in the sandbox, and return its exit code."""
        self._workspace.touched = True
        return await self.sandbox.interact(user or self.step.agent.user)

    # Grading, and moving on to the next step.

    async def grade(self) -> Sequence[Score]:
        """Grade the present step, enter the next one if there is one, and return the scores so far."""
        await self._program.stop()  # If the agent reached a limit, its program still waits for a reply.
        if self.step.references:
            return await self._grader.grade_by_effect(self.step.references)
        result = await self._grader.grade_by_tests()
        values = dict(result.values)
        reward_key = self._resources.sandboxes.reward_key
        if reward_key in values:
            values["reward"] = values[reward_key]
        elif len(values) == 1 and self.step.name:
            values["reward"] = next(iter(values.values()))
        self._step_values.append(values)
        self._step_logs.append("\n".join([*self._workspace.remarks, result.log]))
        self._workspace.remarks.clear()
        # This cannot wait for `next_step`, because a step that fails to start may change the scores.
        self._has_next_step = await self._enter_next_step()
        return _combine_steps(self._task, self._step_values, self._step_logs)

    async def next_step(self) -> bool:
        return self._has_next_step

    async def _enter_next_step(self) -> bool:
        """Enter the next step, if there is one and the last one earned enough. Tell whether that was done."""
        if self._workspace.is_last_step or not _reaches(self._step_values[-1], self.step.min_reward):
            return False
        self._workspace.step_index += 1
        began = time.monotonic()
        try:
            await self._enter_step()
        except SetupError as error:
            if await self._grader.is_outage(failed_fetches(str(error)), began):
                raise
            # A later step's setup checks the agent's earlier work. Failing it ends the task, as in Harbor.
            self._grader.notes.append(
                f"step {self.step.name} could not start after the agent's earlier steps"
            )
            if self._task.final_step_decides:
                self._step_values.append({"reward": 0.0})
                self._step_logs.append(str(error))
            return False
        return True

    async def run_untouched(self, step_index: int) -> UntouchedRun:
        """Start, go to the step with this index without any agent, and run its verifier.

        This shows how the verifier behaves when no agent can be at fault. Only `close` may be called
        afterwards.
        """
        await self.start()
        failed_in_setup: frozenset[str] = frozenset()
        while self._workspace.step_index < step_index:
            self._workspace.step_index += 1
            try:
                await self._enter_step()
            except SetupError as error:  # The step's setup may count on work that no agent has done.
                failed_in_setup |= failed_fetches(str(error))
        return await self._grader.grade_untouched(failed_in_setup)


def _reaches(values: Mapping[str, float], minimums: Mapping[str, float]) -> bool:
    """Tell whether a step's values reach all of its `min_reward`. A missing value does not."""
    return all(name in values and values[name] >= minimum for name, minimum in minimums.items())


def _combine_steps(
    task: Task, step_values: Sequence[Mapping[str, float]], logs: Sequence[str]
) -> list[Score]:
    """Return Harbor's scores: each key's mean over the steps that were graded, or the last one's values.

    A task with named steps also gets each step's reward, and the score `all_steps`, in which the steps that
    never ran count as 0.

    `step_values` and `logs` have the verifier's numbers and its output for each graded step, in order.
    """
    if not task.steps[0].name:
        return [Score(name=name, value=value, explanation=logs[0]) for name, value in step_values[0].items()]
    counted = step_values[-1:] if task.final_step_decides else step_values
    names = dict.fromkeys(chain.from_iterable(counted))
    means = {name: fmean(values.get(name, 0) for values in counted) for name in names}
    scores = [Score(name=name, value=mean, explanation=logs[-1]) for name, mean in means.items()]
    if "reward" not in means:
        return scores
    weight = len(step_values) / len(task.steps)
    if task.final_step_decides and weight != 1:
        weight = 0  # The step that decides was never reached.
    scores.append(Score(name=ALL_STEPS, value=means["reward"] * weight))
    for step, values, log in zip(task.steps, step_values, logs, strict=False):
        scores.append(Score(name=f"{step.name}/reward", value=values.get("reward"), explanation=log))
    return scores
