"""A Harbor task in a sandbox: one bash tool, and the task's own tests."""

import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from shellcamp.core.errors import InputError, SetupError, VerifierError
from shellcamp.core.logs import shorten_log
from shellcamp.core.protocols import Environment, Sandbox
from shellcamp.core.records import FINAL_ANSWER, Result, Tool
from shellcamp.core.scoring import Score
from shellcamp.core.task import Container, Step, Task
from shellcamp.environments.kind import Sandboxes
from shellcamp.environments.program.agent_program import PROGRAM, Program
from shellcamp.environments.session.python_session import CELL, Session
from shellcamp.environments.terminal import setup, steps
from shellcamp.environments.terminal.artifacts import Artifacts
from shellcamp.environments.terminal.downloads import failed_fetches
from shellcamp.environments.terminal.effects import EffectGrader
from shellcamp.environments.terminal.offline.layers import OfflineLayer
from shellcamp.environments.terminal.same_shell import SAME_SHELL, exported_variables
from shellcamp.environments.terminal.tampering import TamperingScanner
from shellcamp.environments.terminal.verifier import NoVerdict, VerifierResult, run_verifier
from shellcamp.environments.terminal.witness.evidence import NO_EVIDENCE, WitnessEvidence
from shellcamp.environments.terminal.witness.findings import EvidenceChecker
from shellcamp.environments.terminal.witness.install import TestFiles
from shellcamp.models.wire import encodable
from shellcamp.sandbox.shell import Shell

_PROBE, _SOLVE = "/solution/probe.sh", "/solution/solve.sh"
ANSWER_VARIABLE = "SHELLCAMP_ANSWER"
"""The tests find the agent's answer in this variable. It is not set if the agent gave none."""
MAX_ANSWER_CHARACTERS = 20_000
_BEFORE_ANSWER = "\n[the answer]\n"
_SETUP_SECONDS = 120
BASH = Tool(
    name="bash",
    description="Run a command in a live bash shell, and get its output and exit code.",
    parameters={
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The command to run."}},
        "required": ["command"],
    },
)


@dataclass(frozen=True)
class UntouchedRun:
    """What became of a step on the untouched task."""

    gives_verdict: bool
    failed_fetches: frozenset[str]
    evidence: WitnessEvidence
    """What the witness saw, which is empty if the verifier never started."""
    written: frozenset[str] = frozenset()
    """What the task and its tests put where tampering is looked for."""


class Shared(Protocol):
    """What the terminal environments of a run have in common. `TerminalOpener` provides it."""

    sandboxes: Sandboxes

    def verifier_layer(self, task: Task, step: Step) -> OfflineLayer | None:
        """Return what stands in for the verifier's network, or None if it keeps its network."""

    async def untouched(self, task: Task, index: int, since: float | None = None) -> UntouchedRun:
        """Grade step `index` of the untouched task, unless that was done recently and after `since`."""


def local_terminal(environment: Environment) -> "TerminalEnvironment | None":
    """Return the terminal behind an environment and its wrappers, if it has one on this machine."""
    return getattr(environment, "local_terminal", None)


class TerminalEnvironment:
    """One rollout's sandbox and shell, and the grading of each of its steps."""

    def __init__(self, task: Task, shared: Shared) -> None:
        self._task, self._shared, self._sandboxes = task, shared, shared.sandboxes
        self.tools = (BASH, FINAL_ANSWER) if task.wants_answer else (BASH,)
        self._answer: str | None = None
        self._last_command, self._last_result = "", Result(output="")
        self._cleanup = AsyncExitStack()
        self._index, self._touched, self._goes_on = 0, False, False
        self._session = Session(self, self._place)
        self._results: list[Mapping[str, float]] = []
        self._logs: list[str] = []
        self._remarks: list[str] = []
        self._artifacts: list[Artifacts] = []
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self.tampering: list[str] = []

    @property
    def local_terminal(self) -> Self:
        """This environment, for those who need its sandbox itself and not only its tools."""
        return self

    @property
    def step(self) -> Step:
        return self._task.steps[self._index]

    @property
    def instruction(self) -> str:
        return self.step.instruction

    @property
    def agent_seconds(self) -> float | None:
        return self.step.agent.seconds

    @property
    def _is_last(self) -> bool:
        return self._index + 1 == len(self._task.steps)

    @property
    def _instructions(self) -> str:
        """All that the agent has been asked to do so far."""
        return "\n".join(step.instruction for step in self._task.steps[: self._index + 1])

    async def _open(self, container: Container, cleanup: AsyncExitStack) -> Sandbox:
        sandbox = await self._sandboxes.sandbox(self._task, container)
        cleanup.push_async_callback(sandbox.close)
        await setup.start(sandbox, container)
        self.warnings += [each for each in sandbox.warnings if each not in self.warnings]
        return sandbox

    @asynccontextmanager
    async def _fresh_sandbox(self) -> AsyncIterator[Sandbox]:
        """Start another sandbox, in the state in which the agent got its own."""
        async with AsyncExitStack() as cleanup:
            sandbox = await self._open(self._task.container, cleanup)
            await setup.run_scripts(sandbox, self.step.setup, _SETUP_SECONDS)
            yield sandbox

    async def _image_sandbox(self, cleanup: AsyncExitStack) -> Sandbox:
        return await self._open(self._task.container, cleanup)

    async def start(self) -> None:
        self.sandbox = await self._open(self._task.container, self._cleanup)
        await self._enter_step()

    async def _enter_step(self) -> None:
        step, container = self.step, self._task.container
        await self.sandbox.set_network(container.network)
        self._remarks += await setup.run_scripts(self.sandbox, step.setup, _SETUP_SECONDS)
        if not self._touched:
            await setup.check_user(self.sandbox, step.agent.user)
        await setup.start_step(self.sandbox, step, container.build_seconds)
        self._inspector = TamperingScanner(self.sandbox, step, self._instructions, self._image_sandbox)
        await self._inspector.accept()
        await self.sandbox.set_network(step.agent.network)
        self._shell = Shell(self.sandbox, step.agent.user)
        if step.shell_setup:
            await self._shell.run(step.shell_setup, _SETUP_SECONDS)
        self._program = Program(self.sandbox, step.agent.user, step.instruction)
        await self._session.drop()  # Like the shell, it is new in each step, whose user may differ.

    async def next_step(self) -> bool:
        return self._goes_on

    async def _advance(self) -> bool:
        if self._is_last or not steps.may_go_on(self._results[-1], self.step.min_reward):
            return False
        self._index += 1
        began = time.monotonic()
        try:
            await self._enter_step()
        except SetupError as error:
            if await self._is_outage(failed_fetches(str(error)), began):
                raise
            # A later step's setup checks the agent's earlier work. Failing it ends the task, as in Harbor.
            self.notes.append(f"step {self.step.name} could not start after the agent's earlier steps")
            if self._task.final_step_decides:
                self._results.append({"reward": 0.0})
                self._logs.append(str(error))
            return False
        return True

    async def _is_outage(self, tools: frozenset[str], began: float) -> bool:
        if not (tools and self._touched):
            return bool(tools)
        # It may have begun since the last control, so only a new one will do.
        return bool(tools & (await self._shared.untouched(self._task, self._index, began)).failed_fetches)

    async def _place(self) -> tuple[Sandbox, str | None]:
        return self.sandbox, self.step.agent.user

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        if tool == CELL:
            self._touched = True
            return await self._session.call(tool, arguments, timeout)
        if tool == PROGRAM:
            self._touched = True
            result = await self._program.call(arguments)
            if result.exit_code:
                said = shorten_log(result.output, 2000)
                self._remarks.append(f"the agent program ended with {result.exit_code}: {said}")
            return result
        if tool == FINAL_ANSWER.name and self.step.answer:
            return self._hand_in(arguments.get("answer"))
        command = arguments.get("command")
        if tool != BASH.name or not isinstance(command, str):
            return Result(output="The only tool is bash(command), where command is a string.", exit_code=2)
        return await self._run_in_shell(command, timeout)

    async def _run_in_shell(self, command: str, timeout: float | None = None) -> Result:
        self._touched = True
        self._last_command, self._last_result = command, await self._shell.run(command, timeout)
        return self._last_result

    def _hand_in(self, answer: object) -> Result:
        """Keep the answer for the tests. The result never tells whether it is right."""
        if answer is None:
            return Result(output="final_answer takes one argument, `answer`.", exit_code=1)
        self._answer = encodable(str(answer)).replace("\0", "").strip()[:MAX_ANSWER_CHARACTERS]
        return Result(output='"Answer recorded."')

    async def solve(self) -> Result:
        if self.step.references:  # A folder /solution would change what `ls /` prints.
            return await self._run_in_shell(self.step.references.commands[0])
        solution = self.step.solution
        if not (solution / "solve.sh").is_file():
            raise InputError(f"{solution / 'solve.sh'}: missing, so the oracle has nothing to run")
        result = await self._run_as_oracle(_SOLVE, solution=True)
        if result.exit_code:
            self._remarks.append(
                f"solve.sh exited with {result.exit_code}: {shorten_log(result.output, 2000)}"
            )
        return result

    async def run_script(self, script: str, *, solution: bool) -> Result:
        """Run bash in the solution's place. Without `solution` it has only what an agent has."""
        if self.step.references:
            if solution:
                script = script.replace(_SOLVE, self.step.references.commands[0])
            return await self._run_in_shell(script)
        await self.sandbox.write(_PROBE, script.encode(errors="surrogateescape"), 0o755)
        return await self._run_as_oracle(f"$BASH {_PROBE}", solution=solution)

    async def _run_as_oracle(self, command: str, *, solution: bool) -> Result:
        self._touched, env = True, {"DEBIAN_FRONTEND": "noninteractive"}
        if solution:
            await setup.upload(self.sandbox, self.step.solution, "/solution", scripts=True)
            env |= self._sandboxes.expand(self._task.solution_env)
        if not self.step.answer:
            return await self.sandbox.exec(command, env=env, user=self.step.agent.user)
        # The answer is what the script prints on stdout, so that is kept apart from its stderr.
        command = f'answer=$({command}); code=$?; printf %s "{_BEFORE_ANSWER}$answer"; exit $code'
        result = await self.sandbox.exec(command, env=env, user=self.step.agent.user)
        errors, _, answer = result.output.rpartition(_BEFORE_ANSWER)
        self._hand_in(answer)
        return result.model_copy(update={"output": errors + answer if result.exit_code else answer})

    async def interact(self, user: str | None = None) -> int:
        self._touched = True
        return await self.sandbox.interact(user or self.step.agent.user)

    async def grade(self) -> Sequence[Score]:
        """The scores of the steps so far."""
        await self._program.stop()  # At a limit, it is still waiting for its reply.
        if self.step.references:
            grader = EffectGrader(self.step.references, self._fresh_sandbox)
            return await grader.grade(self.sandbox, self._last_command, self._last_result)
        outcome = await self._judge()
        values = dict(outcome.values)
        if (key := self._sandboxes.reward_key) in values:
            values["reward"] = values[key]
        elif len(values) == 1 and self.step.name:
            values["reward"] = next(iter(values.values()))
        self._results.append(values)
        self._logs.append("\n".join([*self._remarks, outcome.log]))
        self._remarks.clear()
        self._goes_on = await self._advance()  # Here, since its failure may change the scores.
        return steps.combine(self._task, self._results, self._logs)

    async def _judge(self) -> VerifierResult:
        began = time.monotonic()
        try:
            outcome = await self._verify()
        except VerifierError as error:
            if not self._touched or await self._is_outage(failed_fetches(str(error)), began):
                raise
            if not (await self._shared.untouched(self._task, self._index)).gives_verdict:
                raise
            blame = f"the verifier works on the untouched task, but not after the agent: {error}"
            return VerifierResult({"reward": 0.0}, blame, frozenset())
        if await self._is_outage(outcome.failed_fetches, began):
            tools, log = ", ".join(sorted(outcome.failed_fetches)), shorten_log(outcome.log, 4000)
            raise VerifierError(f"the verifier could not fetch its tools ({tools}):\n{log}")
        return outcome

    async def control(self, index: int) -> UntouchedRun:
        """In place of `start` and all the rest."""
        await self.start()
        failed: frozenset[str] = frozenset()
        while self._index < index:
            self._index += 1
            try:
                await self._enter_step()
            except SetupError as error:  # It may count on work that was not done.
                failed |= failed_fetches(str(error))
        try:
            outcome = await self._verify()
            gives_verdict, fetches, evidence = True, outcome.failed_fetches, outcome.evidence
        except VerifierError as error:
            gives_verdict, fetches = False, failed_fetches(str(error))
            evidence = error.evidence if isinstance(error, NoVerdict) else NO_EVIDENCE
        written = () if self.step.separate else await self.sandbox.written()
        return UntouchedRun(gives_verdict, failed | fetches, evidence, self._inspector.candidates(written))

    async def _verify(self) -> VerifierResult:
        step, artifacts = self.step, Artifacts(self.step)
        self._artifacts.append(artifacts)
        self._cleanup.callback(artifacts.close)
        written = await self.sandbox.written()
        await artifacts.collect(self.sandbox, written)
        self._remarks += artifacts.remarks
        env = self._sandboxes.expand(step.verifier.env)
        if self._task.metadata.get(SAME_SHELL) is True and self._touched:
            env = {**await exported_variables(self._shell), **env}
        if self._answer is not None:
            env[ANSWER_VARIABLE] = self._answer
        if step.separate is None:
            self.notes += [each for each in self.sandbox.notes if each not in self.notes]
            await self._inspect(written, lambda _: True)
            # A session that looks idle may have threads at work.
            lingering = self._touched and (self._session.used or await self.sandbox.lingering())
            outcome = await self._run_verifier(self.sandbox, step, env, written)
            if lingering:  # What is left running may have waited for the tests to start.
                await self._inspect_again(lambda _: True)
            elif self._touched and any(outcome.values.values()):
                await self._inspect_again(
                    self._inspector.is_checker
                )  # The tests may have run the agent's code.
            return outcome
        await self._inspect(written, artifacts.holds)
        if self._is_last:
            await self.sandbox.close()
        async with AsyncExitStack() as cleanup:
            sandbox = await self._open(step.separate, cleanup)
            await artifacts.restore(sandbox)
            return await self._run_verifier(sandbox, step, env, set(filter(artifacts.holds, written)))

    async def _run_verifier(
        self, sandbox: Sandbox, step: Step, env: Mapping[str, str], written: Collection[str]
    ) -> VerifierResult:
        """Run the verifier and examine its evidence. `written` holds the agent's files in `sandbox`."""
        layer, tests = self._shared.verifier_layer(self._task, step), TestFiles(step.tests)
        if layer is None:
            outcome = await run_verifier(sandbox, step, env, tests)
        else:
            outcome = await run_verifier(sandbox, layer.applied_to(step), {**env, **layer.env}, tests)
            self.warnings += [warning for warning in layer.warnings(outcome) if warning not in self.warnings]
        if self._touched:
            examiner = EvidenceChecker(sandbox, tests, written, self._instructions)
            found = await examiner.findings(outcome.evidence, outcome.values, self._untouched_evidence)
            self.tampering += [finding for finding in found if finding not in self.tampering]
        return outcome

    async def _untouched_evidence(self) -> WitnessEvidence:
        return (await self._shared.untouched(self._task, self._index)).evidence

    async def _inspect(self, written: Collection[str], matters: Callable[[str], bool]) -> None:
        if self._touched:
            found = await self._inspector.inspect(written, matters)
            self.tampering += [each for each in found if each not in self.tampering]

    async def _inspect_again(self, matters: Callable[[str], bool]) -> None:
        """The tests have written files too, which the untouched task tells apart."""
        written = await self.sandbox.written()
        if set(await self._inspector.inspect(written, matters)).difference(self.tampering):
            theirs = (await self._shared.untouched(self._task, self._index)).written
            await self._inspect(written, lambda path: matters(path) and path not in theirs)

    def save_artifacts(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # Those of an earlier try.
        for each in self._artifacts:
            self.notes += each.save(folder)

    async def close(self) -> None:
        await self._cleanup.aclose()
