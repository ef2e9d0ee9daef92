"""An audit on disk, in `.audit/NAME` beside its task. Inside, it would change the hashes of other tools."""

import hashlib
import json
import os
import shutil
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
from shellcamp.factory.audit.records import Audit
from shellcamp.factory.probes import Probe, read_calls
from shellcamp.store.documents import Corrupt, read_document, write_document

INDEX, REVIEW = "audit.json", "review.json"
LABELS = ("bundle_hash", "evaluation")


class Evidence(Record):
    audit: Audit
    settings: dict[str, Any]
    """What the audit was run with."""
    files: dict[str, str]
    """The SHA-256 of each file but the index, by its path in the evidence folder."""


def evidence_folder(task: Task | Path) -> Path:
    """A path stands for the task in that folder. Questions share a file, and go by their digests."""
    if isinstance(task, Path):
        return task.parent / ".audit" / task.name
    folder = evidence_folder(task.path)
    return (
        folder / (task.digest[:32] or "unread")
        if task.path.is_file() or not kind_of(task).has_folder
        else folder
    )


def attempt_file(index: int) -> str:
    return f"attempts/{index:03d}.json"


def finding_file(index: int, kind: str, of: Kind = "terminal") -> str:
    return f"findings/{index + 1}-{kind}.{'sh' if kind_named(of).harbor_format else 'json'}"


def fingerprint(task: Task | Path) -> str:
    """The task's digest with its run bits, and without the labels that an audit may write."""
    if isinstance(task, Task):
        return fingerprint(task.path) if kind_of(task).harbor_format else task.digest
    if is_tool_task(task):
        return read_tool_task(task).digest
    config = read_toml(task / "task.toml")
    metadata = config.setdefault("metadata", {})
    if isinstance(own := isinstance(metadata, dict) and metadata.setdefault("repo2env", {}), dict):
        metadata["repo2env"] = {key: value for key, value in own.items() if key not in LABELS}
    parts = [part for part in PARTS if part != "task.toml"]
    runnable = sorted(
        os.path.relpath(path, task)
        for part in parts
        for parent, _, names in os.walk(task / part)
        for name in names
        if os.lstat(path := os.path.join(parent, name)).st_mode & 0o100
    )
    whole = json.dumps([config, digest_parts(task, parts), runnable], sort_keys=True, default=str)
    return hashlib.sha256(whole.encode()).hexdigest()


def _script(probe: Probe, reason: str) -> bytes:
    comment = "".join(f"# {line}\n" for line in reason.splitlines())
    flags = " --solution" * probe.solution + f" --step {probe.step + 1}" * bool(probe.step)
    header = f"#!/bin/bash\n{comment}# To see it: shellcamp tasks probe TASK THIS_FILE{flags}\n"
    return f"{header}{probe.script}\n".encode(errors="replace")


def _calls(probe: Probe, reason: str) -> bytes:
    header = {"finding": reason, "to_see_it": "shellcamp tasks probe TASK THIS_FILE"}
    return f"{json.dumps(header | json.loads(read_calls(probe.script).script))}\n".encode()


def portable(reason: str, task: Task) -> str:
    return reason.removeprefix(f"{task.path}: ").replace(f"{task.path}/", "")


def save(task: Task, audit: Audit, settings: Mapping[str, Any]) -> Path:
    folder = evidence_folder(task)
    audit = audit.model_copy(update={"blocked": portable(audit.blocked, task)})
    with atomic_folder(folder) as draft:
        for index, attempt in enumerate(audit.attempts):
            write_document(draft / attempt_file(index), attempt.model_dump(mode="json"), durable=False)
        for index, finding in enumerate(audit.findings):
            (file := draft / finding_file(index, finding.kind, task.kind)).parent.mkdir(exist_ok=True)
            show = _script if kind_of(task).harbor_format else _calls
            file.write_bytes(show(finding.probe, finding.reason))
        if audit.review:
            write_document(draft / REVIEW, audit.review.model_dump(mode="json"), durable=False)
        files = {str(f.relative_to(draft)): hash_file(f) for f in sorted(draft.rglob("*")) if f.is_file()}
        index_of = {
            "status": audit.status,
            "kind": task.kind,
            "digest": task.digest,
            "fingerprint": fingerprint(task),
            "settings": dict(settings),
            "audit": audit.model_dump(mode="json", exclude={"attempts", "review"}),
            "files": files,
        }
        write_document(draft / INDEX, index_of)
        shutil.rmtree(folder, ignore_errors=True)  # Only now, so that a failed write loses nothing.
    return folder


def check(task: Task | Path) -> Evidence:
    """Raises Corrupt with the reason if there is none, or the task or the evidence has changed."""
    folder, path = evidence_folder(task), task if isinstance(task, Path) else task.path
    if not (folder / INDEX).is_file():
        raise Corrupt(f"{path}: has not been audited")
    index = read_document(folder / INDEX)
    try:
        if index["fingerprint"] != fingerprint(task):
            raise Corrupt(f"{path}: was edited after its audit")
        for name, digest in index["files"].items():
            if Path(name).is_absolute() or ".." in Path(name).parts or hash_file(folder / name) != digest:
                raise Corrupt(f"{folder / name}: is not what the audit wrote")
        parts = {
            "attempts": [read_document(folder / n) for n in index["files"] if n.startswith("attempts/")],
            "review": read_document(folder / REVIEW) if REVIEW in index["files"] else None,
        }
        found = Evidence.model_validate(index | {"audit": index["audit"] | parts})
        # No hash covers the index, so it has to agree with itself and with the scripts.
        kind = index.get("kind", "terminal")
        scripts = {finding_file(place, each.kind, kind) for place, each in enumerate(found.audit.findings)}
        listed = {name for name in found.files if name.startswith("findings/")}
        if index["status"] != found.audit.status or scripts != listed:
            raise Corrupt(f"{folder / INDEX}: is not what the audit wrote")
        return found
    except (OSError, KeyError, TypeError, AttributeError, ValidationError) as error:
        raise Corrupt(f"{folder}: is incomplete or damaged") from error


def load(task: Task | Path) -> Evidence | None:
    """None unless it still holds."""
    try:
        return check(task)
    except InputError:
        return None


def copy_task(task: Path, target: Path) -> None:
    """With its evidence, which holds for the copy too."""
    if not target.exists() and evidence_folder(task).is_dir():
        shutil.rmtree(evidence_folder(target), ignore_errors=True)  # That of a copy that was deleted.
    for source, place in ((evidence_folder(task), evidence_folder(target)), (task, target)):
        if source.is_dir() and not place.exists():
            with atomic_folder(place) as draft:
                shutil.copytree(source, draft, symlinks=True, dirs_exist_ok=True)
                # The original may be read-only. Modes inside a task stay, since its sandbox gets them.
                for each in [str(draft)] if source == task else [parent for parent, _, _ in os.walk(draft)]:
                    os.chmod(each, os.stat(each).st_mode | 0o700)
                # A linked part is followed when a task runs, and may be shared.
                for part in {*PARTS, *TOOL_PARTS}:
                    if (source / part).is_symlink() and (source / part).exists():
                        (draft / part).unlink()
                        if (source / part).is_dir():
                            shutil.copytree(source / part, draft / part, symlinks=True)
                        else:
                            shutil.copy2(source / part, draft / part)
