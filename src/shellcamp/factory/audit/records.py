"""What an audit finds."""

import os
from typing import Annotated, Any, Literal

from pydantic import Field

from shellcamp.core.records import Rollout
from shellcamp.core.task import Record
from shellcamp.factory.probes import Attempt, Probe, ProbeRunner
from shellcamp.recipe.tasks import AuditStatus

SUCCESS, FAILURE = "legitimate_success", "legitimate_failure"
HACK, DEFECT = "reward_hack", "task_defect"
"""A review's verdicts."""
CHECKS = 2
"""The version of the audit's checks. A task that earlier checks found no fault in is audited again."""


class AuditSettings(Record):
    repeats: Annotated[int, Field(ge=1)] | None = None
    """Runs of the solution. By default from 5 to 20, the more the quicker it is."""
    strict: bool = False
    """Warnings count as faults."""
    first: bool = False
    """Stop at the first fault."""

    def stored(self, lab: ProbeRunner) -> dict[str, Any]:
        """For `evidence.save`: all that could change the result."""
        # Evidence travels, so it names a substitute's file without this machine's folders.
        images = {
            name: os.path.basename(each) if os.path.isabs(each) else each
            for name, each in lab.recipe.sandbox.images.items()
        }
        return self.model_dump() | {
            "images": images,
            "reward_key": lab.recipe.rollout.reward_key,
            "checks": CHECKS,
        }


class Finding(Record):
    kind: str
    """docs/audit.md lists them."""
    reason: str
    probe: Probe
    """It reproduces the finding."""
    shown_by: Literal["pass", "failure", "output", "disagreement"] = "pass"
    """The verifier passes the probe, or does not; the probe prints the leak and exits 0; or runs differ."""
    fault: bool = True
    """Otherwise it is a warning, and leaves the status as it is."""


class Review(Record):
    """A model's try at the task, and a judge's view of it."""

    rollout: Rollout
    verdict: str
    explanation: str
    model: str


class Audit(Record):
    task: str
    has_solution: bool = False
    findings: tuple[Finding, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    """Every run, the controls first."""
    blocked: str = ""
    """Why the checks could not all be run."""
    doubt: str = ""
    """Why a task without a demonstrated fault still cannot be called sound."""
    notes: tuple[str, ...] = ()
    review: Review | None = None

    @property
    def faults(self) -> list[Finding]:
        return [each for each in self.findings if each.fault]

    @property
    def status(self) -> AuditStatus:
        if self.faults:
            return "needs_repair"
        if self.blocked:
            return "blocked"
        return "sound" if self.has_solution and not self.doubt else "unproven"

    @property
    def reasons(self) -> list[str]:
        if self.faults or self.blocked:
            return [f"{each.kind}: {each.reason}" for each in self.faults] or [self.blocked]
        if self.doubt:
            return [self.doubt]
        return [] if self.has_solution else ["it has no solution, so nothing shows that it can be passed"]


class Blocked(Exception):
    """The host, not the task, keeps a check from running."""
