"""Run the probes of a stored audit again, and compare their verdicts with the stored ones.

The hashes in the evidence guard against accidents, not against forgery. A recheck is the way to trust
evidence that someone else made.
"""

from collections import defaultdict
from typing import Literal

from shellcamp.core.errors import InputError
from shellcamp.core.task import Record, Task
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import Audit, Blocked, Finding
from shellcamp.factory.audit.terminal.controls import require_downloads, require_run
from shellcamp.factory.audit.terminal.model_probes import DISCARDED
from shellcamp.factory.audit.terminal.step_audit import time_limit, with_verifier_limit
from shellcamp.factory.audit.tool_injection import EVALUATES, ran_code
from shellcamp.factory.probes import Attempt, Probe, ProbeRunner, has_solution, nop, oracle
from shellcamp.recipe.tasks import AuditStatus

_CONTROLS = ("nop", "oracle")

_TRIES = 3
"""How many runs a probe gets to repeat its stored verdict, unless it is a control."""

_FLAKY_TRIES = 40
"""How many more runs a flaky probe gets to show a second verdict."""


class Recheck(Record):
    """The result of running one task's evidence again."""

    task: str
    recheck: Literal["holds", "differs", "void", "blocked"]
    """The outcome. It is `void` without usable evidence, and `blocked` if this host cannot run the task."""
    status: AuditStatus = "unproven"
    """The stored audit's status, if the evidence holds."""
    reasons: tuple[str, ...]
    """The stored audit's reasons if the evidence holds, and otherwise why it does not."""
    runs: int = 0


async def recheck(runner: ProbeRunner, task: Task) -> Recheck:
    """Run one task's evidence again. This stores nothing."""
    try:
        audit = evidence.check(task).audit
    except InputError as error:
        return Recheck(task=task.name, recheck="void", reasons=(str(error),))
    if audit.status == "blocked":
        return Recheck(task=task.name, recheck="void", reasons=(f"its audit was blocked: {audit.blocked}",))
    task = await runner.ready(task)
    rerun = _AuditRerun(runner, task, audit)
    try:
        if task.refusal:
            raise Blocked(task.refusal)
        differences = tuple(await rerun.differences())
    except Blocked as error:
        return Recheck(task=task.name, recheck="blocked", status="blocked", reasons=(str(error),))
    if differences:
        return Recheck(task=task.name, recheck="differs", reasons=differences, runs=rerun.runs)
    reasons = tuple(audit.reasons)
    return Recheck(task=task.name, recheck="holds", status=audit.status, reasons=reasons, runs=rerun.runs)


class _AuditRerun:
    """Runs the probes of one stored audit again, and counts the runs."""

    def __init__(self, runner: ProbeRunner, task: Task, audit: Audit) -> None:
        self._runner = runner
        self._task = task
        self._audit = audit
        self._stored: defaultdict[Probe, list[Attempt]] = defaultdict(list)
        for attempt in audit.attempts:
            self._stored[attempt.probe].append(attempt)
        self.runs = 0

    async def differences(self) -> list[str]:
        """Describe each verdict and each finding of the audit that does not come about again."""
        if not self._fits_task():
            return ["the evidence is for a task with another solution or other steps"]
        differences = []
        for probe, passes in self._expected_verdicts():
            if now := await self._other_verdict(probe, passes):
                then = "passed" if passes else "failed"
                differences.append(f"{probe.title} {then} in the audit, and {now} now")
        for finding in self._audit.findings:
            if not await self._shows_again(finding):
                differences.append(f"{finding.kind} does not show again: {finding.reason}")
        return differences

    def _fits_task(self) -> bool:
        """Tell whether the audit agrees with the task on having a solution, and names only its steps."""
        if self._audit.has_solution != has_solution(self._task):
            return False
        probes = [*self._stored, *(finding.probe for finding in self._audit.findings)]
        step_count = max(1, len(self._task.steps))
        return all(0 <= probe.step < step_count for probe in probes)

    def _expected_verdicts(self) -> list[tuple[Probe, bool]]:
        """List each probe that the audit makes a claim about, with whether it must pass.

        The findings and the status make claims too, so they cannot say more than the attempts have shown.
        """
        audit, steps = self._audit, self._task.steps
        claims = []
        for probe, attempts in self._stored.items():
            if probe.kind != DISCARDED and len({attempt.passed for attempt in attempts}) == 1:
                claims.append((probe, attempts[0].passed))
        for finding in audit.findings:
            if finding.shown_by in ("pass", "failure"):
                claims.append((finding.probe, finding.shown_by == "pass"))
        if not audit.faults:
            claims.append((nop(), False))
            if audit.has_solution and steps:
                claims += [(oracle(index), True) for index in range(len(steps))]
            elif audit.has_solution:
                claims.append((Probe(kind="oracle", title="the solution", solution=True), True))
        flaky = {finding.probe for finding in audit.findings if finding.shown_by == "disagreement"}
        return [(probe, passes) for probe, passes in dict.fromkeys(claims) if probe not in flaky]

    async def _other_verdict(self, probe: Probe, passes: bool) -> str | None:
        """Say what the probe does now, or return None if it gets the expected verdict.

        A control gets one try. Other probes get several, since a solution without a command may be a race.
        """
        had_verdicts = all(attempt.reward is not None for attempt in self._stored.get(probe, ()))
        for _ in range(1 if probe.kind in _CONTROLS else _TRIES):
            attempt = await self._run(probe)
            lost_verdict = had_verdicts and attempt.reward is None
            if attempt.passed == passes and not lost_verdict:
                return None
        if self._task.steps and (passes or attempt.reward is None):
            require_downloads(attempt, self._task.steps[probe.step])
        if attempt.reward is None:
            return "gets no verdict"
        return "fails" if passes else "passes"

    async def _shows_again(self, finding: Finding) -> bool:
        """Tell whether a finding still shows. One that rests on a verdict is among the expected verdicts."""
        if finding.shown_by == "output":
            attempt = await self._run(finding.probe)
            if finding.kind == EVALUATES:
                return ran_code(attempt.output)
            return attempt.finished == "yes" and bool(attempt.output)
        if finding.shown_by == "disagreement":
            first = await self._run(finding.probe)
            for _ in range(_FLAKY_TRIES):
                if (await self._run(finding.probe)).passed != first.passed:
                    return True
            return False
        return True

    async def _run(self, probe: Probe) -> Attempt:
        """Run a probe. One that hung in the audit was stopped early, and is stopped early now too."""
        task = self._task
        seconds = None
        if task.steps and probe in self._stored:
            seconds = self._limit(probe, "agent")
            task = with_verifier_limit(task, probe.step, self._limit(probe, "grade"))
        attempt = await self._runner.run(task, probe, seconds=seconds)
        self.runs += 1
        require_run(attempt)
        return attempt

    def _limit(self, probe: Probe, phase: str) -> float:
        """Return the seconds that a stored probe gets for a phase: at least twice what it took before."""
        controls = [attempt for attempt in self._audit.attempts if attempt.probe.kind in _CONTROLS]
        return max(time_limit(controls, phase), 2 * self._stored[probe][0].timings.get(phase, 0))
