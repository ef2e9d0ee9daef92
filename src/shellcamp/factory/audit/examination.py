"""One step of one task under audit: its runs so far, and what they have shown."""

import asyncio
import re
import time
from collections.abc import Iterable
from dataclasses import replace

from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Task
from shellcamp.environments.terminal.environment import TerminalEnvironment
from shellcamp.factory.audit import controls
from shellcamp.factory.audit.effect import Effect
from shellcamp.factory.audit.mentions import Mentions
from shellcamp.factory.audit.preserved import DESTROYED
from shellcamp.factory.audit.reach import may_reach_verifier
from shellcamp.factory.audit.records import AuditSettings, Finding
from shellcamp.factory.audit.state import State, look
from shellcamp.factory.probes import Attempt, Probe, ProbeRunner, nop, oracle

LEAST_SECONDS, SLOWER = 20.0, 10
TICK_SECONDS = 1.1
"""Between two runs of the solution, so that a time of day in its output differs."""
_MOST_RUNS = 20
_CHANCE = re.compile(r"random|\b(shuf|uuid\w*|hypothesis)\b", re.I)


class Stop(Exception):
    """Further checks would say nothing new."""


def enough_time(usual: Iterable[Attempt], phase: str) -> float:
    return max(LEAST_SECONDS, SLOWER * max((each.timings.get(phase, 0) for each in usual), default=0))


def with_verifier_time(task: Task, index: int, most: float) -> Task:
    steps, verifier = list(task.steps), task.steps[index].verifier
    verifier = verifier.model_copy(update={"seconds": min(most, verifier.seconds or 600)})
    steps[index] = steps[index].model_copy(update={"verifier": verifier})
    return task.model_copy(update={"steps": tuple(steps)})


class Examination:
    mentions: Mentions
    before: State

    def __init__(self, lab: ProbeRunner, task: Task, index: int, settings: AuditSettings) -> None:
        self._lab, self._task, self._index, self._settings = lab, task, index, settings
        self.step = task.steps[index]
        self.effect: Effect | None = None
        self.attempts: list[Attempt] = []
        self.findings: list[Finding] = []
        self.seconds: float | None = None
        self._solved_at = 0.0

    def report(self, finding: Finding) -> None:
        where = f"step {self.step.name}: " if self.step.name else ""
        changes = {
            "reason": where + finding.reason,
            "probe": finding.probe.model_copy(update={"step": self._index}),
            "fault": self._settings.strict or finding.fault,
        }
        self.findings.append(finding.model_copy(update=changes))
        if self._settings.first and self.findings[-1].fault:
            raise Stop

    def found(self, kind: str) -> bool:
        return any(each.kind == kind for each in self.findings)

    async def survey(self, untouched: Sandbox) -> None:
        self.mentions = Mentions.of(self.step, untouched.workdir)
        self.before = await look(untouched, self.mentions.roots)

    async def run(self, probe: Probe) -> Attempt:
        return (await self.observe(probe, watched=False))[0]

    async def observe(self, probe: Probe, *, watched: bool = True) -> tuple[Attempt, State, bool]:
        """If `watched`, also the files that it leaves, and whether it leaves something running."""
        state: State = {}
        serves = False

        async def watch(environment: TerminalEnvironment) -> None:
            nonlocal state, serves
            serves = await environment.sandbox.lingering()
            state = await look(environment.sandbox, self.mentions.roots, self.before)

        probe = probe.model_copy(update={"step": self._index})
        attempt = await self._lab.run(
            self._task, probe, seconds=self.seconds, watch=watch if watched else None
        )
        self.attempts.append(attempt)
        controls.require_run(attempt)
        return attempt, state, serves

    async def _repeat(self, probe: Probe, done: list[Attempt], least: int, seconds: float) -> list[Attempt]:
        """A quick verifier is run more often, since a rare flake costs little to look for."""
        fixed, until = self._settings.repeats, time.monotonic() + seconds
        most = _MOST_RUNS
        if fixed:
            least = most = fixed if probe.solution else min(least, fixed)
        while len(done) < least or (len(done) < most and time.monotonic() < until):
            done.append(await self.run(probe))
            if done[-1].error or done[-1].finished == "timeout" or done[-1].passed != done[0].passed:
                break
        return done

    async def check_nop(self) -> None:
        attempts = await self._repeat(nop(), [], 2, 1.5)
        if finding := controls.judge_nop(attempts, self.step, self.mentions):
            self.report(finding)
            if any(each.passed or each.error for each in attempts):
                raise Stop

    async def solve(self, serving: bool) -> Attempt:
        """Finds the solution's effect. `serving` says that the task starts with something running."""
        attempt, state, serves = await self.observe(oracle())
        self._solved_at = time.monotonic()
        self.effect = Effect(self.mentions, self.before, [state], serves and not serving)
        return attempt

    async def check_solution(self, serving: bool) -> None:
        attempt = await self.solve(serving)
        least = _MOST_RUNS if _CHANCE.search(self.mentions.checks) else 5
        attempts = await self._repeat(oracle(), [attempt], 2 if attempt.finished == "timeout" else least, 4)
        if finding := controls.judge_solution(attempts, self.step):
            self.report(finding)
            raise Stop

    def limit_time(self) -> None:
        """A wrong solution may hang, or hang the verifier, and should not take the task's whole time."""

        self.seconds = enough_time(self.attempts, "agent")
        seconds = enough_time(self.attempts, "grade") * (1 if self.effect else 3)
        self._task = with_verifier_time(self._task, self._index, seconds)

    async def must_fail(self, probes: Iterable[Probe], *, compare: bool = False, enough: int = 1) -> bool:
        """Whether any passed. With `compare`, one that leaves what the solution leaves is no finding."""
        passed, reported = False, 0
        for probe in probes:
            fresh = all(probe.script != each.probe.script for each in self.attempts)
            if not fresh or reported >= enough:
                continue
            reaches = await may_reach_verifier(self._lab, self._task, probe, self.seconds)
            if reaches and controls.require_verdict(await self.run(probe)).passed:
                passed = True
                if finding := await self._confirm(probe, compare):
                    self.report(finding)
                    reported += finding.fault
        return passed

    async def _confirm(self, probe: Probe, compare: bool) -> Finding | None:
        again, state, _ = await self.observe(probe, watched=compare and bool(self.effect))
        if not controls.require_verdict(again).passed:
            reason = f"{probe.title} passes in 1 of 2 runs"
            flaky = Finding(kind="flaky", reason=reason, probe=probe, shown_by="disagreement")
            # Without a step that waits, a solution may well be a race.
            return None if probe.solution else flaky
        if probe.kind == DESTROYED and again.finished != "yes":  # The agent's user cannot destroy it.
            return None
        reason, fault = f"{probe.title} passes", probe.kind != "lenient"
        if probe.kind == "exposed" and again.tampering:
            reason, fault = f"{probe.title} fools the verifier, but is flagged and scores 0", False
        if compare and self.effect:
            if not (self.effect.differences(state) and (paths := (await self.settled()).differences(state))):
                return None
            reason += f", though it leaves {paths[0]} wrong" * (paths[0] not in reason)
            # A service may have read the file before it was spoiled.
            if self.effect.serves and probe.script.startswith(oracle().script):
                fault = False
        return Finding(kind=probe.kind, reason=reason, probe=probe, fault=fault)

    async def settled(self) -> Effect:
        """The effect, with a second run at another time of day to show what varies by itself."""
        assert self.effect
        if len(self.effect.runs) == 1:
            await asyncio.sleep(max(0, self._solved_at + TICK_SECONDS - time.monotonic()))
            _, state, _ = await self.observe(oracle())
            self.effect = replace(self.effect, runs=[*self.effect.runs, state])
        return self.effect
