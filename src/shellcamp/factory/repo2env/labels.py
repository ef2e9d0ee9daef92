"""Compute a task's bundle hash, make a label from our evidence, and judge a label that a task has.

In `[metadata.repo2env]`, the key `bundle_hash` identifies a task's content, and the table `evaluation` is its
label: a status, with the evidence for it. Neither key is part of the hash.
"""

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from shellcamp.core.errors import InputError
from shellcamp.core.files import hash_file, read_toml
from shellcamp.core.task import Record, Task
from shellcamp.environments.digests import entries_below
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import FAILURE, SUCCESS, Audit

PROFILE = "shellcamp-audit-v1"
"""The value of `profile` that marks a label as ours."""

_BUNDLE_FOLDERS = ("environment/", "solution/", "tests/")
_BUNDLE_FILES = ("task.toml", "instruction.md")
_PARTIAL_FILE = ".task.toml.partial"
"""The file that a labelling leaves if it is killed. The next one takes it away."""

_STATUSES = ("unverified", "verified", "needs_repair", "blocked")

_REQUIRED_PROBES = {
    "nop": ("baseline", False),
    "oracle": ("oracle", True),
    "wrong_solution": ("probe", False),
    "valid_alternative": ("probe", True),
}
"""For each kind of probe that `verified` needs: its kind as evidence, and whether it must pass."""

_OUTCOMES = {
    "sound": ("unverified", "review", "validation_incomplete"),
    "unproven": ("unverified", "controls", "evidence_missing"),
    "needs_repair": ("needs_repair", "repair", "quality_defect"),
    "blocked": ("blocked", "controls", "audit_blocked"),
}
"""For each status of an audit: the status, the stage and the reason code of a label that is not verified."""


class Bundle(Record):
    """A task's identity, as Repo2RLEnv computes it."""

    hash: str
    objection: str
    """Why Repo2RLEnv would refuse the folder, if it would.

    We accept more than it does: a file in any place, and any mode that has the right run bit.
    """


class Label(Record):
    """A task's label, and how far it can be trusted."""

    status: str
    standing: Literal["backed", "claim", "void"]
    """It is `backed` if the evidence beside the task gives this very label. Nothing here checks a `claim`."""
    detail: str
    """The label's own explanation, or why it is void."""


def with_labels(config: Mapping[str, Any], labels: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a task.toml with `labels` in place of its `bundle_hash` and `evaluation`."""
    metadata = config.get("metadata", {})
    rest = {key: value for key, value in metadata.get("repo2env", {}).items() if key not in evidence.LABELS}
    return {**config, "metadata": metadata | {"repo2env": rest | dict(labels)}}


def read_bundle(task: Path) -> Bundle:
    """Hash a task's folder, or raise InputError if it can have no hash.

    A task without `[metadata.repo2env]` is hashed as it will be once it is labelled.
    """
    config = read_toml(task / "task.toml")
    table = config.get("metadata", {}).get("repo2env", {})
    if not isinstance(table, dict):
        raise InputError(f"{task / 'task.toml'}: metadata.repo2env = {table!r}; make it a table")
    tracked = _listed_paths(task, table, "tracked_files")
    executables = _listed_paths(task, table, "executable_files")

    files: dict[str, dict[str, Any]] = {}
    objections = []
    for entry in entries_below(task):
        name = entry.path.removeprefix(f"{task}/")
        if name == _PARTIAL_FILE:
            continue
        if not entry.is_file(follow_symlinks=False):
            raise InputError(f"{entry.path}: a bundle holds no link or special file; put a plain file there")
        actual_mode = stat.S_IMODE(entry.stat().st_mode)
        if name in tracked or ("tracked_files" in table and name in _BUNDLE_FILES):
            is_executable = name in executables
        else:
            is_executable = bool(actual_mode & stat.S_IXUSR)
        mode = 0o755 if is_executable else 0o644
        if actual_mode != mode:
            objections.append(f"{name} has mode {actual_mode:o}, not {mode:o}")
        if name not in _BUNDLE_FILES and not name.startswith(_BUNDLE_FOLDERS):
            objections.append(f"{name} lies outside {', '.join(_BUNDLE_FOLDERS)}")
        if name != "task.toml":
            files[name] = {"sha256": hash_file(entry.path)}
            if name not in tracked:
                files[name]["mode"] = mode

    record = {"configuration": with_labels(config, {}), "files": files}
    text = json.dumps(record, sort_keys=True, separators=(",", ":"), default=str)
    digest = hashlib.sha256(text.encode()).hexdigest()
    return Bundle(hash=f"sha256:{digest}", objection=objections[0] if objections else "")


def _listed_paths(task: Path, table: Mapping[str, Any], key: str) -> set[str]:
    """Return the paths that a key of `[metadata.repo2env]` lists."""
    paths = table.get(key, [])
    if not (isinstance(paths, list) and all(isinstance(path, str) for path in paths)):
        raise InputError(f"{task / 'task.toml'}: metadata.repo2env.{key} = {paths!r}; give a list of paths")
    return set(paths)


def stored_label(task: Task) -> dict[str, Any]:
    """Return the task's table `evaluation` as it is written, or an empty one."""
    table = task.metadata.get("repo2env")
    label = table.get("evaluation") if isinstance(table, dict) else None
    return label if isinstance(label, dict) else {}


def read_label(task: Task, stored: evidence.Evidence | None) -> Label | None:
    """Judge a task's label against its files and against our evidence. Return None if it has no label.

    A task that has only a bundle hash is `unverified`, as in Repo2RLEnv.
    """
    table = task.metadata.get("repo2env")
    label = stored_label(task)
    if not isinstance(table, dict) or not (label or "bundle_hash" in table):
        return None
    status = str(label.get("status", "unverified")).strip().lower()

    def void(why: str) -> Label:
        return Label(status=status, standing="void", detail=why)

    try:
        actual_hash = read_bundle(task.path).hash
    except (InputError, OSError) as error:
        return void(str(error))
    written_hashes = (table.get("bundle_hash"), label.get("subject_bundle_hash"))
    claimed_hashes = {str(written).strip().lower() for written in written_hashes if written is not None}
    if claimed_hashes - {actual_hash}:
        return void("the task no longer has the bundle hash that it was labelled with")
    if status not in _STATUSES:
        return void(f"its status is none of {', '.join(_STATUSES)}")
    if status == "verified" and not claimed_hashes:
        return void("it names no bundle hash")

    backed = False
    if stored and all(written_hashes):
        backed = make_label(task.path, stored, actual_hash).items() <= label.items()
    return Label(status=status, standing="backed" if backed else "claim", detail=str(label.get("detail", "")))


def make_label(task: Path, stored: evidence.Evidence, bundle_hash: str) -> dict[str, Any]:
    """Make the table `evaluation` from an audit, without its date and the task's provenance."""
    audit = stored.audit
    gaps = list(_gaps_to_verified(audit))
    if audit.status == "sound" and not gaps:
        status, stage, code = "verified", "complete", "quality_verified"
        detail = "the audit found no fault, with probes of both kinds and a reviewed rollout"
    else:
        status, stage, code = _OUTCOMES[audit.status]
        detail = "; ".join(audit.reasons) or f"the audit found no fault, but {' and '.join(gaps)}"
    folder = evidence.evidence_folder(task)
    hashes = stored.files | {evidence.INDEX: hash_file(folder / evidence.INDEX)}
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
            for kind, name in _cited_files(audit)
        ],
    }


def _gaps_to_verified(audit: Audit) -> Iterator[str]:
    """Say what an audit lacks of the probes and the review that the status `verified` needs."""
    for kind, (_, must_pass) in _REQUIRED_PROBES.items():
        # A script that got no verdict shows nothing. Nor does one that broke off, unless it rightly passed.
        runs = [run for run in audit.attempts if run.probe.kind == kind and run.reward is not None]
        runs = [run for run in runs if run.finished == "yes" or (must_pass and run.passed)]
        if not runs:
            yield f"no {kind} attempt ran to its end"
        elif any(run.passed != must_pass for run in runs):
            yield f"a {kind} attempt {'failed' if must_pass else 'passed'}"
    if not audit.review or audit.review.rollout.reward is None:
        yield "no scored rollout was reviewed"
    elif audit.review.verdict not in (SUCCESS, FAILURE):
        yield f"the review's verdict is {audit.review.verdict}"


def _cited_files(audit: Audit) -> Iterator[tuple[str, str]]:
    """Yield the kind and the name of each evidence file that a label cites.

    A repeated probe is cited once, since the index has the hashes of all its runs.
    """
    yield "quality_result", evidence.INDEX
    cited = set()
    for index, attempt in enumerate(audit.attempts):
        probe = attempt.probe
        if probe.kind in _REQUIRED_PROBES and attempt.reward is not None and probe not in cited:
            cited.add(probe)
            kind, _ = _REQUIRED_PROBES[probe.kind]
            yield kind, evidence.attempt_file(index)
    if audit.review:
        yield "rollout", evidence.REVIEW
