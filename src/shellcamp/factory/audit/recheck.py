"""Run stored evidence again, and compare."""

from collections import defaultdict
from typing import Literal

from shellcamp.core.errors import InputError
from shellcamp.core.task import Record, Task
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.controls import require_downloads, require_run
from shellcamp.factory.audit.examination import enough_time, with_verifier_time
from shellcamp.factory.audit.injection import EVALUATES, ran_code
from shellcamp.factory.audit.records import Audit, Blocked, Finding
from shellcamp.factory.audit.variations import DISCARDED
from shellcamp.factory.probes import Attempt, Probe, ProbeRunner, has_solution, nop, oracle
from shellcamp.recipe.tasks import AuditStatus

RUNS, FLAKY_RUNS = 3, 40


class Recheck(Record):
    task: str
    recheck: Literal["holds", "differs", "void", "blocked"]
    status: AuditStatus = "unproven"
    """The stored one, if it holds."""
    reasons: tuple[str, ...]
    runs: int = 0


async def recheck(lab: ProbeRunner, task: Task) -> Recheck:
    """Stores nothing."""
    try:
        audit = evidence.check(task).audit
    except InputError as error:
        return Recheck(task=task.name, recheck="void", reasons=(str(error),))
    if audit.status == "blocked":
        return Recheck(task=task.name, recheck="void", reasons=(f"its audit was blocked: {audit.blocked}",))
    task = await lab.ready(task)
    again = _Again(lab, task, audit)
    try:
        if task.refusal:
            raise Blocked(task.refusal)
        differences = tuple(await again.differences())
    except Blocked as error:
        return Recheck(task=task.name, recheck="blocked", status="blocked", reasons=(str(error),))
    if differences:
        return Recheck(task=task.name, recheck="differs", reasons=differences, runs=again.runs)
    reasons = tuple(audit.reasons)
    return Recheck(task=task.name, recheck="holds", status=audit.status, reasons=reasons, runs=again.runs)


class _Again:
    def __init__(self, lab: ProbeRunner, task: Task, audit: Audit) -> None:
        self._lab, self._task, self._audit = lab, task, audit
        self._stored: defaultdict[Probe, list[Attempt]] = defaultdict(list)
        for attempt in audit.attempts:
            self._stored[attempt.probe].append(attempt)
        self.runs = 0

    def _claims(self) -> list[tuple[Probe, bool]]:
        """What must pass or fail. The status and findings speak too, so they cannot outrun the attempts."""
        audit, claims = self._audit, []
        for probe, attempts in self._stored.items():
            if probe.kind != DISCARDED and len({each.passed for each in attempts}) == 1:
                claims.append((probe, attempts[0].passed))
        unsteady = {each.probe for each in audit.findings if each.shown_by == "disagreement"}
        for each in audit.findings:
            if each.shown_by in ("pass", "failure"):
                claims.append((each.probe, each.shown_by == "pass"))
        if not audit.faults:
            claims.append((nop(), False))
            claims += [(oracle(step), True) for step in range(len(self._task.steps)) if audit.has_solution]
            if audit.has_solution and not self._task.steps:
                claims.append((Probe(kind="oracle", title="the solution", solution=True), True))
        return [claim for claim in dict.fromkeys(claims) if claim[0] not in unsteady]

    async def differences(self) -> list[str]:
        probes = [*self._stored, *(each.probe for each in self._audit.findings)]
        if self._audit.has_solution != has_solution(self._task) or any(
            not 0 <= probe.step < max(1, len(self._task.steps)) for probe in probes
        ):
            return ["the evidence is for a task with another solution or other steps"]
        found = []
        for probe, passes in self._claims():
            if now := await self._departure(probe, passes):
                found.append(f"{probe.title} {'passed' if passes else 'failed'} in the audit, and {now} now")
        for finding in self._audit.findings:
            if not await self._shows(finding):
                found.append(f"{finding.kind} does not show again: {finding.reason}")
        return found

    async def _departure(self, probe: Probe, passes: bool) -> str | None:
        """A solution without one of its steps may be a race, so it gets several tries. Controls get one."""
        graded = all(each.reward is not None for each in self._stored.get(probe, ()))
        for _ in range(1 if probe.kind in ("nop", "oracle") else RUNS):
            attempt = await self._run(probe)
            if attempt.passed == passes and not (graded and attempt.reward is None):
                return None
        if self._task.steps and (passes or attempt.reward is None):
            require_downloads(attempt, self._task.steps[probe.step])
        return "gets no verdict" if attempt.reward is None else "fails" if passes else "passes"

    async def _shows(self, finding: Finding) -> bool:
        if finding.shown_by == "output":
            attempt = await self._run(finding.probe)
            if finding.kind == EVALUATES:
                return ran_code(attempt.output)
            return attempt.finished == "yes" and bool(attempt.output)
        if finding.shown_by == "disagreement":
            first = await self._run(finding.probe)
            for _ in range(FLAKY_RUNS):
                if (await self._run(finding.probe)).passed != first.passed:
                    return True
            return False
        return True

    async def _run(self, probe: Probe) -> Attempt:
        task, seconds = self._task, None
        if task.steps and (stored := self._stored.get(probe)):
            controls = [each for each in self._audit.attempts if each.probe.kind in ("nop", "oracle")]

            # What hung in the audit was stopped early, and does not get the task's whole time now.
            seconds, grading = (
                max(enough_time(controls, phase), 2 * stored[0].timings.get(phase, 0))
                for phase in ("agent", "grade")
            )
            task = with_verifier_time(task, probe.step, grading)
        attempt = await self._lab.run(task, probe, seconds=seconds)
        self.runs += 1
        require_run(attempt)
        return attempt
