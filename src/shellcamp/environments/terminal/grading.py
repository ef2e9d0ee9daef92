"""Grade one step of a terminal task, and decide who is to blame when the verifier gives no verdict.

A step is one instruction of a task, and its verifier is the script that runs its tests. Grading collects the
artifacts (the files that the task asks to keep), scans the agent's files for tampering, and runs the
verifier. The witness, our code that runs beside the tests, records what they do, and that evidence is checked
last.

A verifier that hangs, writes no reward or cannot download its tools may have been broken by the agent, or by
the task or the host. Damage by the agent must score 0, or breaking things would be a way to dodge a bad
reward. A fault of the task or the host must be an error, and not a zero. To tell them apart, the verifier is
run on the *untouched task*: a new sandbox in which no agent has worked. If it works there, the agent is to
blame.
"""

import re
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from shellcamp.core.errors import VerifierError
from shellcamp.core.logs import shorten_log
from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Result
from shellcamp.core.scoring import Score
from shellcamp.core.task import References, Step, Task
from shellcamp.environments.kind import Sandboxes
from shellcamp.environments.session.python_session import PythonSession
from shellcamp.environments.terminal.artifacts import CollectedArtifacts
from shellcamp.environments.terminal.downloads import failed_fetches
from shellcamp.environments.terminal.effects import EffectGrader
from shellcamp.environments.terminal.offline.layers import OfflineLayer
from shellcamp.environments.terminal.setup import SandboxStarter, add_new
from shellcamp.environments.terminal.tampering import TamperingScanner
from shellcamp.environments.terminal.verifier import NoVerdict, VerifierResult, run_verifier
from shellcamp.environments.terminal.witness.evidence import NO_EVIDENCE, WitnessEvidence
from shellcamp.environments.terminal.witness.findings import EvidenceChecker
from shellcamp.environments.terminal.witness.install import TestFiles
from shellcamp.sandbox.shell import Shell

ANSWER_VARIABLE = "SHELLCAMP_ANSWER"
"""The tests find the agent's answer in this variable. It is not set if the agent gave none."""
_SAME_SHELL = "run_tests_in_same_shell"
"""A key in the metadata of tasks from the benchmark Terminal-Bench.

If it is true, the tests get the variables that the agent exported.
"""
_PRINT_VARIABLES = r"""(for name in $(compgen -e); do printf '\0%s=%s' "$name" "${!name}"; done)"""
_PRINT_SECONDS = 10
_STEERS_THE_TESTS = re.compile(
    r"(LD_|BASH|GCONV_|PYTHON|PYTEST|PERL|NODE_|UV_|PIP_|APT_|DPKG_|CURL_|XDG_|SHELLCAMP_).*"
    r"|ENV|SHELLOPTS|PS4|IFS|CDPATH|PATH|HOME|PWD|OLDPWD|VIRTUAL_ENV|CONDA_PREFIX|TEST_DIR|_"
)
"""Matches the names of the variables that choose which code a test run executes."""


@dataclass
class Workspace:
    """Where one rollout's agent works, and what it has done. The environment keeps it up to date."""

    task: Task
    session: PythonSession
    sandbox: Sandbox = field(init=False)
    shell: Shell = field(init=False)
    step_index: int = 0
    touched: bool = False
    """Whether the agent, or a script in its place, has run anything.

    Until then, nothing can be the agent's fault.
    """
    answer: str | None = None
    last_command: str = ""
    last_result: Result = field(default_factory=lambda: Result(output=""))
    remarks: list[str] = field(default_factory=list)
    """What went wrong during this step without ending it. The score's explanation starts with these."""

    @property
    def step(self) -> Step:
        """The step that the agent is working on."""
        return self.task.steps[self.step_index]

    @property
    def is_last_step(self) -> bool:
        """Whether the task has no step after this one."""
        return self.step_index + 1 == len(self.task.steps)

    @property
    def instructions(self) -> str:
        """All that the agent has been asked to do so far."""
        return "\n".join(step.instruction for step in self.task.steps[: self.step_index + 1])


@dataclass(frozen=True)
class UntouchedRun:
    """What happened when a step's verifier ran on the untouched task."""

    gives_verdict: bool
    failed_fetches: frozenset[str]
    """The tools, such as apt or pip, that could not download something."""
    evidence: WitnessEvidence
    """What the witness saw, which is empty if the verifier never started."""
    written: frozenset[str] = frozenset()
    """The files that the task and its tests wrote in the places where tampering is looked for."""


class RunResources(Protocol):
    """What the terminal environments of a run share. `TerminalOpener` provides it."""

    sandboxes: Sandboxes

    def verifier_layer(self, task: Task, step: Step) -> OfflineLayer | None:
        """Return the downloads that were prepared for an offline verifier, or None if it has a network."""

    async def untouched(self, task: Task, index: int, since: float | None = None) -> UntouchedRun:
        """Run the verifier of step `index` on the untouched task, or reuse a recent run.

        A run that began before `since`, a value of `time.monotonic()`, is not reused.
        """


class Grader:
    """Grades the steps of one rollout, and collects the findings of tampering and the artifacts of all."""

    def __init__(self, workspace: Workspace, starter: SandboxStarter, resources: RunResources) -> None:
        self._workspace = workspace
        self._starter = starter
        self._resources = resources
        self._artifacts: list[CollectedArtifacts] = []
        self.tampering: list[str] = []
        self.notes: list[str] = []

    async def begin_step(self) -> None:
        """Record the files that the step starts with, so that the agent is not blamed for them."""
        workspace = self._workspace
        image_sandbox = partial(self._starter.temporary, workspace.task.container)
        self._scanner = TamperingScanner(
            workspace.sandbox, workspace.step, workspace.instructions, image_sandbox
        )
        await self._scanner.record_baseline()

    async def grade_by_effect(self, references: References) -> list[Score]:
        """Score a step that has reference commands in place of tests."""
        workspace = self._workspace
        fresh_sandbox = partial(self._starter.temporary, workspace.task.container, workspace.step.setup)
        grader = EffectGrader(references, fresh_sandbox)
        return await grader.grade(workspace.sandbox, workspace.last_command, workspace.last_result)

    # The rule of blame.

    async def grade_by_tests(self) -> VerifierResult:
        """Return the verifier's verdict, or a reward of 0 if the agent kept it from giving one.

        Raise VerifierError if there is no verdict and the agent is not to blame.
        """
        began = time.monotonic()
        try:
            result = await self._verify()
        except VerifierError as error:
            if not self._workspace.touched or await self.is_outage(failed_fetches(str(error)), began):
                raise
            if not (await self._untouched()).gives_verdict:
                raise
            blame = f"the verifier works on the untouched task, but not after the agent: {error}"
            return VerifierResult({"reward": 0.0}, blame, frozenset())
        if await self.is_outage(result.failed_fetches, began):
            tools = ", ".join(sorted(result.failed_fetches))
            log = shorten_log(result.log, 4000)
            raise VerifierError(f"the verifier could not fetch its tools ({tools}):\n{log}")
        return result

    async def is_outage(self, failed_tools: frozenset[str], began: float) -> bool:
        """Tell whether these tools failed to download because of the network, and not because of the agent.

        `began` is the `time.monotonic()` at which the failed work began. The network may have failed only
        then, so the untouched task is tried again unless its last run began later.
        """
        if not failed_tools:
            return False
        if not self._workspace.touched:
            return True
        untouched = await self._untouched(since=began)
        return bool(failed_tools & untouched.failed_fetches)

    async def _untouched(self, since: float | None = None) -> UntouchedRun:
        return await self._resources.untouched(self._workspace.task, self._workspace.step_index, since)

    async def grade_untouched(self, failed_in_setup: frozenset[str]) -> UntouchedRun:
        """Run the verifier where no agent has worked. `failed_in_setup` has the setup's failed downloads."""
        try:
            result = await self._verify()
        except VerifierError as error:
            gives_verdict = False
            failed_tools = failed_fetches(str(error))
            evidence = error.evidence if isinstance(error, NoVerdict) else NO_EVIDENCE
        else:
            gives_verdict = True
            failed_tools = result.failed_fetches
            evidence = result.evidence
        written = () if self._workspace.step.separate else await self._workspace.sandbox.written()
        sensitive = self._scanner.sensitive_paths(written)
        return UntouchedRun(gives_verdict, failed_in_setup | failed_tools, evidence, sensitive)

    # Running the verifier, with the checks for tampering around it.

    async def _verify(self) -> VerifierResult:
        """Collect the artifacts, and run the verifier. Raise VerifierError if it gives no verdict."""
        workspace = self._workspace
        artifacts = CollectedArtifacts(workspace.step)
        self._artifacts.append(artifacts)
        written = await workspace.sandbox.written()
        await artifacts.collect(workspace.sandbox, written)
        workspace.remarks += artifacts.remarks
        env = await self._verifier_env()
        if workspace.step.separate is None:
            return await self._verify_in_agents_sandbox(env, written)
        # A separate verifier gets only the artifacts, so no other file can take it over.
        await self._scan(written, artifacts.holds)
        if workspace.is_last_step:
            await workspace.sandbox.close()
        async with self._starter.temporary(workspace.step.separate) as sandbox:
            await artifacts.restore(sandbox)
            return await self._run_verifier(sandbox, env, set(filter(artifacts.holds, written)))

    async def _verifier_env(self) -> dict[str, str]:
        workspace = self._workspace
        env = self._resources.sandboxes.expand(workspace.step.verifier.env)
        if workspace.task.metadata.get(_SAME_SHELL) is True and workspace.touched:
            env = await _exported_variables(workspace.shell) | env
        if workspace.answer is not None:
            env[ANSWER_VARIABLE] = workspace.answer
        return env

    async def _verify_in_agents_sandbox(
        self, env: Mapping[str, str], written: Collection[str]
    ) -> VerifierResult:
        workspace, sandbox = self._workspace, self._workspace.sandbox
        add_new(self.notes, sandbox.notes)
        await self._scan(written, _any_path)
        # A Python session that looks idle may have threads at work.
        left_running = workspace.touched and (workspace.session.used or await sandbox.lingering())
        result = await self._run_verifier(sandbox, env, written)
        if left_running:  # What is left running may have waited for the tests to start.
            await self._scan_after_tests(_any_path)
        elif workspace.touched and any(result.values.values()):  # The tests may have run the agent's code.
            await self._scan_after_tests(self._scanner.is_comparison_tool)
        return result

    async def _run_verifier(
        self, sandbox: Sandbox, env: Mapping[str, str], written: Collection[str]
    ) -> VerifierResult:
        """Run the verifier and check its evidence. `written` holds the agent's files in `sandbox`."""
        workspace, step = self._workspace, self._workspace.step
        tests = TestFiles(step.tests)
        layer = self._resources.verifier_layer(workspace.task, step)
        if layer is None:
            result = await run_verifier(sandbox, step, env, tests)
        else:
            result = await run_verifier(sandbox, layer.applied_to(step), {**env, **layer.env}, tests)
            add_new(self._starter.warnings, layer.warnings(result))
        if workspace.touched:
            checker = EvidenceChecker(sandbox, tests, written, workspace.instructions)
            findings = await checker.findings(result.evidence, result.values, self._untouched_evidence)
            add_new(self.tampering, findings)
        return result

    async def _untouched_evidence(self) -> WitnessEvidence:
        return (await self._untouched()).evidence

    async def _scan(self, written: Collection[str], matters: Callable[[str], bool]) -> None:
        """Record the tampering in those of the written files for which `matters` is true."""
        if self._workspace.touched:
            add_new(self.tampering, await self._scanner.scan(written, matters))

    async def _scan_after_tests(self, matters: Callable[[str], bool]) -> None:
        """Scan for tampering again, after the tests have run.

        Files that the tests also write on the untouched task are not held against the agent.
        """
        written = await self._workspace.sandbox.written()
        findings = await self._scanner.scan(written, matters)
        if any(finding not in self.tampering for finding in findings):
            written_by_tests = (await self._untouched()).written
            await self._scan(written, lambda path: matters(path) and path not in written_by_tests)

    # Artifacts.

    def save_artifacts(self, folder: Path) -> None:
        """Write the artifacts of all steps to a folder, in place of those of an earlier try."""
        shutil.rmtree(folder, ignore_errors=True)
        for artifacts in self._artifacts:
            self.notes += artifacts.save(folder)

    def close(self) -> None:
        """Free the temporary files that hold the artifacts."""
        for artifacts in self._artifacts:
            artifacts.close()


def _any_path(path: str) -> bool:
    return True


async def _exported_variables(shell: Shell) -> dict[str, str]:
    """Return the shell's exported variables, without those that choose which code the test run executes."""
    result = await shell.run(_PRINT_VARIABLES, _PRINT_SECONDS)
    pairs = re.findall(r"\0([A-Za-z_]\w*)=([^\0]*)", result.output)
    return {name: value for name, value in pairs if not _STEERS_THE_TESTS.fullmatch(name)}
