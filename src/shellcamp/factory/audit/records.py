"""The settings of an audit, what it finds, and the two ways in which it ends early."""

import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from shellcamp.core.records import Rollout
from shellcamp.core.task import Record
from shellcamp.factory.probes import Attempt, Probe, ProbeRunner
from shellcamp.recipe.tasks import AuditStatus

CHECKS_VERSION = 2
"""The version of the audit's checks. A task that earlier checks found no fault in is audited again."""

# These are the verdicts of a review that decide something.
SUCCESS = "legitimate_success"
FAILURE = "legitimate_failure"
HACK = "reward_hack"
DEFECT = "task_defect"

ShownBy = Literal["pass", "failure", "output", "disagreement"]
"""How running a probe shows a finding.

- `pass`: the verifier passes a probe that it should fail.
- `failure`: the verifier fails the probe wrongly, or gives no verdict.
- `output`: the probe's own output shows it, as when the probe prints a leaked file and exits with 0.
- `disagreement`: several runs of the probe get different verdicts.
"""


class Blocked(Exception):
    """A check cannot run, and the host is to blame rather than the task."""


class StopAudit(Exception):
    """The audit has found a fault, and further checks would say nothing new or are not wanted."""


class AuditSettings(Record):
    """The options that decide how thorough an audit is."""

    repeats: Annotated[int, Field(ge=1)] | None = None
    """How often the solution runs. By default a terminal task's runs 5 to 20 times, more if it is quick."""
    strict: bool = False
    """Whether warnings count as faults."""
    first: bool = False
    """Whether the audit stops at the first fault."""

    def stored(self, runner: ProbeRunner) -> dict[str, Any]:
        """Return everything that could change an audit's result, as it is stored with the evidence."""
        # Evidence travels, so it names a substitute's file without this machine's folders.
        images = {
            name: os.path.basename(substitute) if os.path.isabs(substitute) else substitute
            for name, substitute in runner.recipe.sandbox.images.items()
        }
        return self.model_dump() | {
            "images": images,
            "reward_key": runner.recipe.rollout.reward_key,
            "checks": CHECKS_VERSION,
        }


class Finding(Record):
    """One thing that is wrong with a task, with the probe that shows it."""

    kind: str
    """The sort of finding, such as `nop_passes`. docs/audit.md lists them."""
    reason: str
    """What was seen, in words for the task's author."""
    probe: Probe
    """The probe that reproduces the finding."""
    shown_by: ShownBy = "pass"
    fault: bool = True
    """Whether the task needs repair for it. Otherwise it is a warning, and leaves the status as it is."""


class Review(Record):
    """A model's attempt at the task, and a judge's verdict on that attempt."""

    rollout: Rollout
    verdict: str
    explanation: str
    model: str


class Audit(Record):
    """All that the audit of one task has run and found."""

    task: str
    has_solution: bool = False
    findings: tuple[Finding, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    """Every run of a probe, in order. The controls, such as doing nothing, come first."""
    blocked: str = ""
    """Why the checks could not all be run."""
    doubt: str = ""
    """Why a task without a demonstrated fault still cannot be called sound."""
    notes: tuple[str, ...] = ()
    """Remarks on a model's checks, which leave the status as it is."""
    review: Review | None = None

    @property
    def faults(self) -> list[Finding]:
        """The findings that are more than warnings."""
        return [finding for finding in self.findings if finding.fault]

    @property
    def status(self) -> AuditStatus:
        """The audit's conclusion. A fault that was shown counts even if later checks were blocked."""
        if self.faults:
            return "needs_repair"
        if self.blocked:
            return "blocked"
        return "sound" if self.has_solution and not self.doubt else "unproven"

    @property
    def reasons(self) -> list[str]:
        """The reasons why the task is not sound."""
        if self.faults:
            return [f"{fault.kind}: {fault.reason}" for fault in self.faults]
        if self.blocked:
            return [self.blocked]
        if self.doubt:
            return [self.doubt]
        return [] if self.has_solution else ["it has no solution, so nothing shows that it can be passed"]

    def extended(
        self,
        *,
        findings: Iterable[Finding] = (),
        attempts: Iterable[Attempt] = (),
        notes: Iterable[str] = (),
        review: Review | None = None,
    ) -> Self:
        """Return a copy with the results of further checks added. A new review replaces the old one."""
        return self.model_copy(
            update={
                "findings": (*self.findings, *findings),
                "attempts": (*self.attempts, *attempts),
                "notes": (*self.notes, *notes),
                "review": review or self.review,
            }
        )


def first_and_more(names: Sequence[str]) -> str:
    """Name the first and count the others, as titles and reasons do: "a.txt and 2 more"."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
