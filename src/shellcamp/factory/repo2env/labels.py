"""Read a task's label, and make one from our evidence."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from shellcamp.core.errors import InputError
from shellcamp.core.files import hash_file
from shellcamp.core.task import Record, Task
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import FAILURE, SUCCESS, Audit
from shellcamp.factory.repo2env.bundle import read_bundle

PROFILE = "shellcamp-audit-v1"
_STATUSES = ("unverified", "verified", "needs_repair", "blocked")
_RUNS = {
    "nop": ("baseline", False),
    "oracle": ("oracle", True),
    "wrong_solution": ("probe", False),
    "valid_alternative": ("probe", True),
}
"""For each kind of attempt that `verified` needs: its kind as evidence, and whether it must pass."""
_OUTCOMES = {
    "sound": ("unverified", "review", "validation_incomplete"),
    "unproven": ("unverified", "controls", "evidence_missing"),
    "needs_repair": ("needs_repair", "repair", "quality_defect"),
    "blocked": ("blocked", "controls", "audit_blocked"),
}


class Label(Record):
    status: str
    standing: Literal["backed", "claim", "void"]
    """`backed` if the evidence beside the task gives this very label. Nothing here checks a `claim`."""
    detail: str
    """The label's own, or why it is void."""


def stored_label(task: Task) -> dict[str, Any]:
    own = task.metadata.get("repo2env")
    label = own.get("evaluation") if isinstance(own, dict) else None
    return label if isinstance(label, dict) else {}


def read_label(task: Task, found: evidence.Evidence | None) -> Label | None:
    """`found` is the task's audit. A bundle that has only a hash is `unverified`, as in Repo2RLEnv."""
    own, label = task.metadata.get("repo2env"), stored_label(task)
    if not isinstance(own, dict) or not (label or "bundle_hash" in own):
        return None
    status = str(label.get("status", "unverified")).strip().lower()
    named = (own.get("bundle_hash"), label.get("subject_bundle_hash"))
    claimed = {str(each).strip().lower() for each in named if each is not None}
    try:
        actual = read_bundle(task.path).hash
    except (InputError, OSError) as error:
        return Label(status=status, standing="void", detail=str(error))
    for fault, why in (
        (claimed - {actual}, "the task no longer has the bundle hash that it was labelled with"),
        (status not in _STATUSES, f"its status is none of {', '.join(_STATUSES)}"),
        (status == "verified" and not claimed, "it names no bundle hash"),
    ):
        if fault:
            return Label(status=status, standing="void", detail=why)
    backed = found and all(named) and make_label(task.path, found, actual).items() <= label.items()
    return Label(status=status, standing="backed" if backed else "claim", detail=str(label.get("detail", "")))


def make_label(task: Path, found: evidence.Evidence, bundle_hash: str) -> dict[str, Any]:
    """The table `evaluation`, without its date and the task's provenance."""
    audit, folder = found.audit, evidence.evidence_folder(task)
    lacks = list(_lacks(audit))
    status, stage, code = _OUTCOMES[audit.status]
    detail = "; ".join(audit.reasons) or f"the audit found no fault, but {' and '.join(lacks)}"
    if audit.status == "sound" and not lacks:
        status, stage, code = "verified", "complete", "quality_verified"
        detail = "the audit found no fault, with probes of both kinds and a reviewed rollout"
    hashes = found.files | {evidence.INDEX: hash_file(folder / evidence.INDEX)}
    return {
        "schema_version": "1",
        "status": status,
        "stage": stage,
        "reason_codes": [code],
        "detail": detail.encode(errors="replace").decode(),
        "subject_bundle_hash": bundle_hash,
        "profile": PROFILE,
        "evidence": [
            {
                "kind": kind,
                "path": os.path.relpath(folder / name, task),
                "sha256": hashes[name],
                "subject_bundle_hash": bundle_hash,
            }
            for kind, name in _cited(audit)
        ],
    }


def _lacks(audit: Audit) -> Iterator[str]:
    for kind, (_, passes) in _RUNS.items():
        # A script that broke off, or that got no verdict, shows nothing.
        runs = [a for a in audit.attempts if a.probe.kind == kind and a.reward is not None]
        runs = [a for a in runs if a.finished == "yes" or (passes and a.passed)]
        if not runs:
            yield f"no {kind} attempt ran to its end"
        elif any(attempt.passed != passes for attempt in runs):
            yield f"a {kind} attempt {'failed' if passes else 'passed'}"
    if not audit.review or audit.review.rollout.reward is None:
        yield "no scored rollout was reviewed"
    elif audit.review.verdict not in (SUCCESS, FAILURE):
        yield f"the review's verdict is {audit.review.verdict}"


def _cited(audit: Audit) -> Iterator[tuple[str, str]]:
    """Repeated controls are cited once. The index has the hashes of all."""
    yield "quality_result", evidence.INDEX
    seen = set()
    for index, attempt in enumerate(audit.attempts):
        if attempt.probe.kind in _RUNS and attempt.reward is not None and attempt.probe not in seen:
            seen.add(attempt.probe)
            yield _RUNS[attempt.probe.kind][0], evidence.attempt_file(index)
    if audit.review:
        yield "rollout", evidence.REVIEW
