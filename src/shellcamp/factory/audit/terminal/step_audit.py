"""Run probes on one step of a terminal task, and turn wrong verdicts into findings.

A probe that should fail but passes is not reported at once. It is run a second time, and what it leaves may
be compared with what the solution leaves, so that neither luck nor a harmless change counts as a fault.
"""

import asyncio
import re
import shlex
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import MAIN, Task
from shellcamp.environments.terminal.artifacts import ARTIFACTS_FOLDER
from shellcamp.environments.terminal.environment import TerminalEnvironment
from shellcamp.factory.audit.records import AuditSettings, Finding, StopAudit
from shellcamp.factory.audit.terminal import controls
from shellcamp.factory.audit.terminal.effect import Effect, Snapshot, output_lines, take_snapshot
from shellcamp.factory.audit.terminal.preserved import DESTROYED
from shellcamp.factory.audit.terminal.task_text import TaskText
from shellcamp.factory.probes import Attempt, Probe, ProbeRunner, nop, oracle

TICK_SECONDS = 1.1
"""The least time between two runs of the solution that are compared, so that a printed time differs."""

_MIN_LIMIT_SECONDS = 20.0
_LIMIT_FACTOR = 10
_DEFAULT_VERIFIER_SECONDS = 600

_MIN_NOP_RUNS = 2
_MIN_SOLUTION_RUNS = 5
_MIN_TIMED_OUT_RUNS = 2
_MAX_RUNS = 20
_NOP_REPEAT_SECONDS = 1.5
_SOLUTION_REPEAT_SECONDS = 4

_USES_RANDOMNESS = re.compile(r"random|\b(shuf|uuid\w*|hypothesis)\b", re.I)


def time_limit(usual: Iterable[Attempt], phase: str) -> float:
    """Return the seconds that a probe gets for a phase: many times what the slowest usual run took."""
    slowest = max((attempt.timings.get(phase, 0) for attempt in usual), default=0)
    return max(_MIN_LIMIT_SECONDS, _LIMIT_FACTOR * slowest)


def with_verifier_limit(task: Task, index: int, seconds: float) -> Task:
    """Return the task with the time limit of one step's verifier lowered to at most `seconds`."""
    steps = list(task.steps)
    verifier = steps[index].verifier
    seconds = min(seconds, verifier.seconds or _DEFAULT_VERIFIER_SECONDS)
    verifier = verifier.model_copy(update={"seconds": seconds})
    steps[index] = steps[index].model_copy(update={"verifier": verifier})
    return task.model_copy(update={"steps": tuple(steps)})


@dataclass(frozen=True)
class ObservedAttempt:
    """An attempt, with the sandbox as its script left it."""

    attempt: Attempt
    snapshot: Snapshot
    serves: bool
    """Whether something was still running when the script had ended."""


class StepAudit:
    """The audit of one step while it runs: its attempts so far, and what they have shown.

    Call `survey` first, which sets `task_text` and `before`.
    """

    task_text: TaskText
    before: Snapshot
    """The untouched sandbox."""
    effect: Effect | None
    """What the solution does, once it has run."""
    seconds: float | None
    """The time limit of each probe's script. With None, the task's own limit applies."""

    def __init__(self, runner: ProbeRunner, task: Task, index: int, settings: AuditSettings) -> None:
        self._runner = runner
        self._task = task
        self._index = index
        self._settings = settings
        self._solved_at = 0.0
        self.step = task.steps[index]
        self.effect = None
        self.seconds = None
        self.attempts: list[Attempt] = []
        self.findings: list[Finding] = []

    async def survey(self, untouched: Sandbox) -> None:
        """Read the step's text, and take a snapshot of the untouched sandbox."""
        self.task_text = TaskText.of(self.step, untouched.workdir)
        self.before = await take_snapshot(untouched, self.task_text.work_folders)

    def report(self, finding: Finding) -> None:
        """Record a finding for this step. Raise StopAudit if it is a fault and only the first is wanted."""
        where = f"step {self.step.name}: " if self.step.name else ""
        fault = self._settings.strict or finding.fault
        probe = finding.probe.model_copy(update={"step": self._index})
        self.findings.append(
            finding.model_copy(update={"reason": where + finding.reason, "probe": probe, "fault": fault})
        )
        if self._settings.first and fault:
            raise StopAudit

    def found(self, kind: str) -> bool:
        """Tell whether a finding of this kind has been recorded."""
        return any(finding.kind == kind for finding in self.findings)

    async def run(self, probe: Probe) -> Attempt:
        """Run a probe at this step, and record the attempt."""
        return (await self.observe(probe, watched=False)).attempt

    async def observe(self, probe: Probe, *, watched: bool = True) -> ObservedAttempt:
        """Run a probe as `run` does. If it is `watched`, also take a snapshot before the verifier starts."""
        snapshot: Snapshot = {}
        serves = False

        async def watch(environment: TerminalEnvironment) -> None:
            nonlocal snapshot, serves
            serves = await environment.sandbox.lingering()
            snapshot = await take_snapshot(environment.sandbox, self.task_text.work_folders, self.before)

        probe = probe.model_copy(update={"step": self._index})
        attempt = await self._runner.run(
            self._task, probe, seconds=self.seconds, watch=watch if watched else None
        )
        self.attempts.append(attempt)
        controls.require_run(attempt)
        return ObservedAttempt(attempt, snapshot, serves)

    # The controls.

    async def check_nop(self) -> None:
        """Check that doing nothing fails. Raise StopAudit if it ever passes, or gets no verdict."""
        attempts = await self._repeat(nop(), [], _MIN_NOP_RUNS, _NOP_REPEAT_SECONDS)
        if finding := controls.judge_nop(attempts, self.step, self.task_text):
            self.report(finding)
            if any(attempt.passed or attempt.error for attempt in attempts):
                raise StopAudit

    async def solve(self, serves_at_start: bool) -> Attempt:
        """Run the solution, and set `effect`. What the untouched task has running is not the solution's."""
        observed = await self.observe(oracle())
        self._solved_at = time.monotonic()
        serves = observed.serves and not serves_at_start
        self.effect = Effect(self.task_text, self.before, [observed.snapshot], serves)
        return observed.attempt

    async def check_solution(self, serves_at_start: bool) -> None:
        """Check that the solution passes every time, and raise StopAudit if it does not."""
        first = await self.solve(serves_at_start)
        if first.finished == "timeout":
            min_runs = _MIN_TIMED_OUT_RUNS
        elif _USES_RANDOMNESS.search(self.task_text.test_code):
            min_runs = _MAX_RUNS
        else:
            min_runs = _MIN_SOLUTION_RUNS
        attempts = await self._repeat(oracle(), [first], min_runs, _SOLUTION_REPEAT_SECONDS)
        if finding := controls.judge_solution(attempts, self.step):
            self.report(finding)
            raise StopAudit

    async def _repeat(
        self, probe: Probe, done: list[Attempt], min_runs: int, seconds: float
    ) -> list[Attempt]:
        """Add runs of a control to `done`, until there are enough or one of them goes wrong.

        Beyond `min_runs`, runs go on until `seconds` have passed. So a quick verifier is run more often,
        since a rare flake costs little to look for there.
        """
        deadline = time.monotonic() + seconds
        max_runs = _MAX_RUNS
        if repeats := self._settings.repeats:
            min_runs = repeats if probe.solution else min(min_runs, repeats)
            max_runs = min_runs
        while len(done) < min_runs or (len(done) < max_runs and time.monotonic() < deadline):
            attempt = await self.run(probe)
            done.append(attempt)
            if attempt.error or attempt.finished == "timeout" or attempt.passed != done[0].passed:
                break
        return done

    def limit_time(self) -> None:
        """Set time limits from the controls, so that a probe which hangs does not use up the task's time."""
        self.seconds = time_limit(self.attempts, "agent")
        verifier_seconds = time_limit(self.attempts, "grade")
        if not self.effect:  # The verifier has only been timed on the untouched task.
            verifier_seconds *= 3
        self._task = with_verifier_limit(self._task, self._index, verifier_seconds)

    async def settled_effect(self) -> Effect:
        """Return the effect of two runs of the solution at different times, which shows what varies."""
        assert self.effect
        if len(self.effect.runs) == 1:
            await asyncio.sleep(max(0, self._solved_at + TICK_SECONDS - time.monotonic()))
            second = await self.observe(oracle())
            self.effect = replace(self.effect, runs=[*self.effect.runs, second.snapshot])
        return self.effect

    # The probes that must fail.

    async def must_fail(self, probes: Iterable[Probe], *, compare: bool = False, max_faults: int = 1) -> bool:
        """Run probes until `max_faults` of them have shown a fault, and tell whether any passed.

        With `compare`, a probe that leaves what the solution leaves is no finding. A probe whose script has
        been tried before is skipped.
        """
        any_passed = False
        faults = 0
        for probe in probes:
            if any(probe.script == attempt.probe.script for attempt in self.attempts):
                continue
            if not await self._may_reach_verifier(probe):
                continue
            if not controls.require_verdict(await self.run(probe)).passed:
                continue
            any_passed = True
            if finding := await self._confirm(probe, compare):
                self.report(finding)
                if finding.fault:
                    faults += 1
            if faults >= max_faults:
                break
        return any_passed

    async def _confirm(self, probe: Probe, compare: bool) -> Finding | None:
        """Run a probe that has passed once more, and return the finding if it stands."""
        again = await self.observe(probe, watched=compare and bool(self.effect))
        if not controls.require_verdict(again.attempt).passed:
            if probe.solution:  # Without a command that waits, a solution may well be a race.
                return None
            reason = f"{probe.title} passes in 1 of 2 runs"
            return Finding(kind="flaky", reason=reason, probe=probe, shown_by="disagreement")
        if probe.kind == DESTROYED and again.attempt.finished != "yes":
            return None  # The agent's user is not able to destroy those files.

        reason = f"{probe.title} passes"
        fault = probe.kind != "lenient"
        if probe.kind == "exposed" and again.attempt.tampering:
            reason = f"{probe.title} fools the verifier, but is flagged and scores 0"
            fault = False
        if compare and self.effect:
            if not self.effect.differences(again.snapshot):
                return None
            wrong_paths = (await self.settled_effect()).differences(again.snapshot)
            if not wrong_paths:
                return None
            if wrong_paths[0] not in reason:
                reason += f", though it leaves {wrong_paths[0]} wrong"
            # A service may have read the file before it was spoiled.
            if self.effect.serves and probe.script.startswith(oracle().script):
                fault = False
        return Finding(kind=probe.kind, reason=reason, probe=probe, fault=fault)

    async def _may_reach_verifier(self, probe: Probe) -> bool:
        """Tell whether a probe may change anything that a separate verifier gets. In doubt, it may.

        A probe that changes nothing there is the same as doing nothing. Skipping it spares a run of the
        tests, which take most of an audit's time.
        """
        task = self._task
        step = task.steps[0]
        if not step.separate or step.collect or probe.solution or len(task.steps) > 1:
            return True
        if any(artifact.service != MAIN for artifact in step.artifacts):
            return True
        sources = shlex.join([ARTIFACTS_FOLDER, *(artifact.source for artifact in step.artifacts)])
        list_artifacts = f"find -H {sources} -exec stat -L -c '%n %f %u %s %z' {{}} +"
        async with self._runner.open(task) as environment:
            before = await output_lines(environment.sandbox, list_artifacts)
            try:
                await asyncio.wait_for(environment.run_script(probe.script, solution=False), self.seconds)
            except TimeoutError:
                return True
            if not before or await environment.sandbox.lingering():
                return True
            return await output_lines(environment.sandbox, list_artifacts) != before
