"""What `tasks audit` reports about each task. The fields are the keys of its `--json`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.task import Task
from shellcamp.factory.audit.evidence import evidence_folder, finding_file
from shellcamp.factory.audit.recheck import Recheck
from shellcamp.factory.audit.records import Audit
from shellcamp.factory.repair.drafts import Revision
from shellcamp.factory.repair.reviser import RevisedCopy
from shellcamp.recipe.tasks import AuditStatus


@dataclass(frozen=True)
class FindingSummary:
    """A fault or a warning, with the stored script that reproduces it if there is one."""

    kind: str
    reason: str
    fault: bool
    script: Path | None


@dataclass(frozen=True)
class ReviewSummary:
    """A judge's view of a model's attempt at the task, without the attempt itself."""

    verdict: str
    explanation: str
    model: str


@dataclass(frozen=True)
class AuditSummary:
    """One audit, without the output of its runs."""

    task: str
    status: AuditStatus
    reasons: list[str]
    findings: list[FindingSummary]
    runs: int
    notes: list[str]
    evidence: Path | None
    """The folder of the stored evidence, if there is one."""
    review: ReviewSummary | None


@dataclass(frozen=True)
class CopySummary(AuditSummary):
    """The audit of the copy that `--adopt` or `--repair` made of a task."""

    path: Path
    kept: bool
    """Whether it lies in the output folder. Otherwise it is the last of the drafts."""
    revisions: list[Revision]


@dataclass(frozen=True)
class AuditedTask(AuditSummary):
    """The audit of a task, and that of its revised copy if one was made."""

    copy: CopySummary | None


@dataclass(frozen=True)
class AuditReport:
    """The result of `tasks audit`."""

    tasks: list[AuditedTask]
    counts: Counter[str]
    """How many tasks have each status."""
    tokens: int
    stopped: str | None
    """Why some tasks are not finished."""


@dataclass(frozen=True)
class RecheckReport:
    """The result of `tasks audit --recheck`."""

    tasks: Sequence[Recheck]
    counts: Counter[str]
    """For how many tasks the evidence holds, differs, is void or is blocked."""


def summarise_task(task: Task, audit: Audit, copy: RevisedCopy | None, obstacle: str | None) -> AuditedTask:
    """Summarise a task's audit and its copy's. `obstacle` says what kept its repair from going further."""
    copy_summary = None
    if copy:
        audit_of_copy = vars(_summarise(copy.task, copy.audit))
        copy_summary = CopySummary(
            **audit_of_copy, path=copy.task.path, kept=copy.kept, revisions=copy.revisions
        )
    return AuditedTask(**vars(_summarise(task, audit, obstacle)), copy=copy_summary)


def _summarise(task: Task, audit: Audit, obstacle: str | None = None) -> AuditSummary:
    folder = evidence_folder(task)
    findings = []
    for index, finding in enumerate(audit.findings):
        script = _if_stored(folder / finding_file(index, finding.kind, task.kind))
        findings.append(FindingSummary(finding.kind, finding.reason, finding.fault, script))
    notes = list(audit.notes)
    if audit.faults and audit.blocked:
        notes.append(f"not all checks could run: {audit.blocked}")
    if obstacle:
        notes.append(obstacle)
    review = audit.review
    return AuditSummary(
        task=task.name,
        status=audit.status,
        reasons=audit.reasons,
        findings=findings,
        runs=len(audit.attempts),
        notes=notes,
        evidence=_if_stored(folder),
        review=ReviewSummary(review.verdict, review.explanation, review.model) if review else None,
    )


def _if_stored(path: Path) -> Path | None:
    return path if path.exists() else None
