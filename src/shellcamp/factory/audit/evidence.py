"""Store an audit on disk, and read it back for as long as it holds.

The evidence lies in `.audit/NAME` beside its task, because inside the task it would change the hashes that
other tools compute. The folder has a file for each attempt, a script for each finding, the review if there
is one, and an index. The index holds the task's fingerprint and the hash of every other file, so an edit of
the task or of the evidence makes the evidence void.
"""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.files import atomic_folder, digest_parts, hash_file, read_toml
from shellcamp.core.task import Kind, Record, Task
from shellcamp.environments.kind import kind_named, kind_of
from shellcamp.environments.terminal.reader import PARTS
from shellcamp.environments.tools.reader import PARTS as TOOL_PARTS
from shellcamp.environments.tools.reader import is_tool_task, read_tool_task
from shellcamp.factory.audit.records import Audit, Finding
from shellcamp.factory.probes import read_calls
from shellcamp.store.documents import Corrupt, read_document, write_document

INDEX = "audit.json"
REVIEW = "review.json"

LABELS = ("bundle_hash", "evaluation")
"""The keys of `[metadata.repo2env]` that `tasks label` writes. They are no part of a task's identity."""


class Evidence(Record):
    """A stored audit, as it is read back."""

    audit: Audit
    settings: dict[str, Any]
    """The settings that the audit was run with."""
    files: dict[str, str]
    """The SHA-256 of each file but the index, by its path in the evidence folder."""


def evidence_folder(task: Task | Path) -> Path:
    """Return where a task's evidence belongs. A path stands for the task in that folder.

    Tasks that share a file, as questions do, each get a subfolder that is named after their digest.
    """
    if isinstance(task, Path):
        return task.parent / ".audit" / task.name
    folder = evidence_folder(task.path)
    if task.path.is_file() or not kind_of(task).has_folder:
        return folder / (task.digest[:32] or "unread")
    return folder


def attempt_file(index: int) -> str:
    """Return the path of an attempt's file in the evidence folder."""
    return f"attempts/{index:03d}.json"


def finding_file(index: int, finding_kind: str, task_kind: Kind = "terminal") -> str:
    """Return the path of a finding's script in the evidence folder."""
    suffix = "sh" if kind_named(task_kind).harbor_format else "json"
    return f"findings/{index + 1}-{finding_kind}.{suffix}"


def fingerprint(task: Task | Path) -> str:
    """Return the hash that evidence is tied to.

    Unlike a Harbor task's digest, it covers the run bits of the files, and leaves out the labels.
    """
    if isinstance(task, Task):
        return fingerprint(task.path) if kind_of(task).harbor_format else task.digest
    if is_tool_task(task):
        return read_tool_task(task).digest
    config = read_toml(task / "task.toml")
    # The tables are added where they are missing, so that a first label leaves the hash as it is.
    metadata = config.setdefault("metadata", {})
    if isinstance(metadata, dict):
        table = metadata.setdefault("repo2env", {})
        if isinstance(table, dict):
            metadata["repo2env"] = {key: value for key, value in table.items() if key not in LABELS}
    parts = [part for part in PARTS if part != "task.toml"]
    executables = _executable_files(task, parts)
    whole = json.dumps([config, digest_parts(task, parts), executables], sort_keys=True, default=str)
    return hashlib.sha256(whole.encode()).hexdigest()


def _executable_files(task: Path, parts: list[str]) -> list[str]:
    """List the files below these parts of a task that their owner may run, by relative path."""
    executables = []
    for part in parts:
        for parent, _, names in os.walk(task / part):
            for name in names:
                path = os.path.join(parent, name)
                if os.lstat(path).st_mode & stat.S_IXUSR:
                    executables.append(os.path.relpath(path, task))
    return sorted(executables)


def without_task_path(message: str, task: Task) -> str:
    """Take the task's place on this machine out of a message, since evidence travels with its task."""
    return message.removeprefix(f"{task.path}: ").replace(f"{task.path}/", "")


def save(task: Task, audit: Audit, settings: Mapping[str, Any]) -> Path:
    """Store an audit in place of the task's earlier evidence, and return its folder."""
    folder = evidence_folder(task)
    audit = audit.model_copy(update={"blocked": without_task_path(audit.blocked, task)})
    render = _as_shell_script if kind_of(task).harbor_format else _as_json_calls
    with atomic_folder(folder) as draft:
        for number, attempt in enumerate(audit.attempts):
            write_document(draft / attempt_file(number), attempt.model_dump(mode="json"), durable=False)
        for number, finding in enumerate(audit.findings):
            file = draft / finding_file(number, finding.kind, task.kind)
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(render(finding))
        if audit.review:
            write_document(draft / REVIEW, audit.review.model_dump(mode="json"), durable=False)
        written = [file for file in sorted(draft.rglob("*")) if file.is_file()]
        index = {
            "status": audit.status,
            "kind": task.kind,
            "digest": task.digest,
            "fingerprint": fingerprint(task),
            "settings": dict(settings),
            "audit": audit.model_dump(mode="json", exclude={"attempts", "review"}),
            "files": {str(file.relative_to(draft)): hash_file(file) for file in written},
        }
        write_document(draft / INDEX, index)
        # The old evidence goes only now, so that a failed write loses nothing.
        shutil.rmtree(folder, ignore_errors=True)
    return folder


def _as_shell_script(finding: Finding) -> bytes:
    """Write a finding's probe as a script for `tasks probe`, with the reason in a comment."""
    probe = finding.probe
    comment = "".join(f"# {line}\n" for line in finding.reason.splitlines())
    flags = ""
    if probe.solution:
        flags += " --solution"
    if probe.step:
        flags += f" --step {probe.step + 1}"
    header = f"#!/bin/bash\n{comment}# To see it: shellcamp tasks probe TASK THIS_FILE{flags}\n"
    return f"{header}{probe.script}\n".encode(errors="replace")


def _as_json_calls(finding: Finding) -> bytes:
    """Write a finding's probe as JSON for `tasks probe`, with the reason under a key of its own."""
    header = {"finding": finding.reason, "to_see_it": "shellcamp tasks probe TASK THIS_FILE"}
    calls = json.loads(read_calls(finding.probe.script).script)
    return f"{json.dumps(header | calls)}\n".encode()


def check(task: Task | Path) -> Evidence:
    """Read a task's evidence. Raise Corrupt with the reason if it is missing or void."""
    folder = evidence_folder(task)
    path = task if isinstance(task, Path) else task.path
    if not (folder / INDEX).is_file():
        raise Corrupt(f"{path}: has not been audited")
    index = read_document(folder / INDEX)
    try:
        if index["fingerprint"] != fingerprint(task):
            raise Corrupt(f"{path}: was edited after its audit")
        return _read_verified(folder, index)
    except (OSError, KeyError, TypeError, AttributeError, ValidationError) as error:
        raise Corrupt(f"{folder}: is incomplete or damaged") from error


def _read_verified(folder: Path, index: dict[str, Any]) -> Evidence:
    """Read the files that the index lists. Raise Corrupt if one of them, or the index, was edited."""
    files = index["files"]
    for name, digest in files.items():
        leaves_folder = Path(name).is_absolute() or ".." in Path(name).parts
        if leaves_folder or hash_file(folder / name) != digest:
            raise Corrupt(f"{folder / name}: is not what the audit wrote")
    stored_apart = {
        "attempts": [read_document(folder / name) for name in files if name.startswith("attempts/")],
        "review": read_document(folder / REVIEW) if REVIEW in files else None,
    }
    evidence = Evidence.model_validate(index | {"audit": index["audit"] | stored_apart})

    # No hash covers the index, so it has to agree with itself and with the scripts.
    findings = evidence.audit.findings
    task_kind = index.get("kind", "terminal")
    expected = {finding_file(number, finding.kind, task_kind) for number, finding in enumerate(findings)}
    listed = {name for name in evidence.files if name.startswith("findings/")}
    if index["status"] != evidence.audit.status or expected != listed:
        raise Corrupt(f"{folder / INDEX}: is not what the audit wrote")
    return evidence


def load(task: Task | Path) -> Evidence | None:
    """Read a task's evidence, or return None if it has none that still holds."""
    try:
        return check(task)
    except InputError:
        return None


def copy_task(task: Path, target: Path) -> None:
    """Copy a task's folder with its evidence, which holds for the copy too. An existing copy is kept."""
    old_evidence, new_evidence = evidence_folder(task), evidence_folder(target)
    if not target.exists() and old_evidence.is_dir():
        shutil.rmtree(new_evidence, ignore_errors=True)  # It belongs to a copy that has been deleted.
    _copy_folder(old_evidence, new_evidence, keep_inner_modes=False)
    # The modes inside a task stay as they are, since its sandbox gets them.
    _copy_folder(task, target, keep_inner_modes=True)


def _copy_folder(source: Path, target: Path, *, keep_inner_modes: bool) -> None:
    """Copy a folder in one step, unless `target` exists. The copy is writable even if the source is not."""
    if not source.is_dir() or target.exists():
        return
    with atomic_folder(target) as draft:
        shutil.copytree(source, draft, symlinks=True, dirs_exist_ok=True)
        folders = [str(draft)] if keep_inner_modes else [parent for parent, _, _ in os.walk(draft)]
        for folder in folders:
            os.chmod(folder, os.stat(folder).st_mode | stat.S_IRWXU)
        # A part that is a link is followed when a task runs, so the copy gets the files behind the link.
        for part in {*PARTS, *TOOL_PARTS}:
            if (source / part).is_symlink() and (source / part).exists():
                (draft / part).unlink()
                if (source / part).is_dir():
                    shutil.copytree(source / part, draft / part, symlinks=True)
                else:
                    shutil.copy2(source / part, draft / part)
