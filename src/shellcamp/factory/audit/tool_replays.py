"""The replays of one tool task's audit, and what they have shown."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from shellcamp.environments.kind import ToolUse
from shellcamp.environments.tools.environment import ToolEnvironment, ToolReplay
from shellcamp.factory.audit.examination import Stop
from shellcamp.factory.audit.records import AuditSettings, Finding
from shellcamp.factory.probes import Attempt, Calls, Probe, replayed

SEED = 1


@dataclass(frozen=True)
class Run:
    attempt: Attempt
    replay: ToolReplay

    @property
    def passed(self) -> bool:
        return self.attempt.passed


@dataclass
class Replays:
    environment: ToolEnvironment
    gold: list[ToolUse]
    settings: AuditSettings
    attempts: list[Attempt] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    async def run(
        self, kind: str, title: str, calls: list[ToolUse], clock: datetime | None = None, seed: int = SEED
    ) -> Run:
        title += f" on {clock:%Y-%m-%d}" if clock else ""
        title += f" with seed {seed}" if seed != SEED else ""
        probe = Probe(kind=kind, title=title, script=Calls(calls=calls, clock=clock, seed=seed).script)
        run = Run(*await replayed(self.environment, probe, self.gold))
        self.attempts.append(run.attempt)
        return run

    async def solve(self, clock: datetime | None = None, seed: int = SEED) -> Run:
        return await self.run("oracle", "the solution", self.gold, clock, seed)

    def report(self, kind: str, reason: str, run: Run, *, fault: bool = True, unsteady: bool = False) -> None:
        shown: Literal["pass", "failure"] = "pass" if run.passed else "failure"
        finding = Finding(
            kind=kind,
            reason=reason,
            probe=run.attempt.probe,
            shown_by="disagreement" if unsteady else shown,
            fault=fault or self.settings.strict,
        )
        self.findings.append(finding)

    def stop_if_first(self) -> None:
        if self.settings.first and any(each.fault for each in self.findings):
            raise Stop
