"""Write Repo2RLEnv's labels into each task.toml, from the stored audits. This is `tasks label`.

The other lines of a task.toml, and all its comments, stay as they are.
"""

import re
import stat
import tomllib
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

import tomli_w

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text, write_atomic
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.environments.kind import kind_of
from shellcamp.factory.audit import evidence
from shellcamp.factory.batch import in_threads
from shellcamp.factory.repo2env.labels import (
    PROFILE,
    Label,
    make_label,
    read_bundle,
    read_label,
    stored_label,
    with_labels,
)
from shellcamp.recipe.tasks import EVERY_TASK, AuditStatus, Selection
from shellcamp.tasks.checkouts import checkout_of
from shellcamp.tasks.selection import load_chosen

_STRING_OR_COMMENT = re.compile(
    r"""\"{3}(?:\\.|[^\\])*?\"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^\\"])*"|'[^']*'|(#[^\n]*)""", re.S
)
"""Captures a TOML comment. It matches strings too, so that a # inside one is not taken for a comment."""


class LabelledTask(Record):
    """What `tasks label` did with one task."""

    task: str
    audit: AuditStatus | None
    """The status of the task's audit. It comes from our own evidence alone, never from a label."""
    label: Label | None
    """The label that the task has afterwards."""
    action: Literal["written", "unchanged", "skipped"]
    note: str = ""
    """Why the task was skipped, or why Repo2RLEnv would refuse it."""


class LabelReport(Record):
    """The result of `tasks label`. After a dry run, each task's action is what would have been done."""

    tasks: list[LabelledTask]
    dry_run: bool


def label(
    source: str | Path,
    *,
    replace: bool = False,
    dry_run: bool = False,
    choice: Selection = EVERY_TASK,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> LabelReport:
    """Label the audited tasks of `source`. Another tool's label is only overwritten with `replace`."""
    tasks = load_chosen(source, choice, progress)
    for task in tasks:
        if not kind_of(task).harbor_format:
            raise InputError(f"{task.path}: is of the kind {task.kind!r}; labels are for Harbor tasks alone")
    checkout = None if dry_run else checkout_of(tasks)
    if checkout:
        raise InputError(f"{source}: a label would edit the tasks of {checkout.name}; label a copy of them")
    label_one = partial(_label_task, replace=replace, dry_run=dry_run)
    return LabelReport(tasks=in_threads(tasks, label_one, concurrency, progress, "label"), dry_run=dry_run)


def _label_task(task: Task, *, replace: bool, dry_run: bool) -> LabelledTask:
    """Label one task, or say why it is left as it is."""
    stored = evidence.load(task.path)
    status = stored.audit.status if stored else None
    old_label = read_label(task, stored)
    old_table = stored_label(task)

    def skipped(note: str) -> LabelledTask:
        return LabelledTask(task=task.name, audit=status, label=old_label, action="skipped", note=note)

    if not task.digest:
        return skipped(str(task.refusal))
    if not stored:
        return skipped("it has no audit that holds; run `shellcamp tasks audit`")
    if old_label and old_label.standing == "backed":
        return LabelledTask(task=task.name, audit=status, label=old_label, action="unchanged")
    says_something = old_label and (old_label.status != "unverified" or old_table.get("evidence"))
    if says_something and old_table.get("profile") != PROFILE and not replace:
        return skipped("another tool's label is kept; --replace overwrites it")
    try:
        bundle = read_bundle(task.path)
        table = make_label(task.path, stored, bundle.hash)
        provenance = old_table.get("provenance")
        table["provenance"] = provenance if provenance in ("assisted", "unattended") else "unknown"
        table["checked_at"] = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        write_labels(task.path / "task.toml", bundle.hash, table, dry_run=dry_run)
    except (InputError, OSError) as error:
        return skipped(str(error))
    new_label = Label(status=table["status"], standing="backed", detail=table["detail"])
    note = f"Repo2RLEnv itself refuses this folder: {bundle.objection}" if bundle.objection else ""
    return LabelledTask(task=task.name, audit=status, label=new_label, action="written", note=note)


def write_labels(
    file: Path, bundle_hash: str, evaluation: Mapping[str, Any], *, dry_run: bool = False
) -> None:
    """Set `bundle_hash` and `evaluation` in `[metadata.repo2env]`. The file keeps its mode and line ends."""
    from tomlkit.exceptions import TOMLKitError

    text = read_text(file)
    mode = stat.S_IMODE(file.stat().st_mode)
    labels = {"bundle_hash": bundle_hash, "evaluation": evaluation}
    try:
        edited = _text_with_labels(text, labels)
        # Floats are compared as text, since a NaN would not equal itself.
        expected = with_labels(tomllib.loads(text, parse_float=str), labels)
        if tomllib.loads(edited, parse_float=str) != expected:
            raise ValueError("other values would change")
    except (TOMLKitError, ValueError) as error:
        raise InputError(
            f"{file}: cannot be labelled as it is laid out ({error}); "
            "use the headers [metadata] and [metadata.repo2env], not inline or dotted keys"
        ) from error
    if dry_run:
        return
    if b"\r\n" in file.read_bytes():
        edited = edited.replace("\n", "\r\n")
    write_atomic(file, edited)
    file.chmod(mode)


def _text_with_labels(text: str, labels: Mapping[str, Any]) -> str:
    """Return the text with these labels. New tables go at the end, where they part no lines of the user's."""
    import tomlkit
    from tomlkit.items import InlineTable

    document: Any = tomlkit.parse(text)
    metadata = document.get("metadata", {})
    table = metadata.get("repo2env")
    appended: Mapping[str, Any] = {}
    if isinstance(metadata, InlineTable) or isinstance(table, InlineTable):  # No header may extend these.
        metadata.setdefault("repo2env", {})
        metadata["repo2env"].update(labels)
    elif table is None:
        appended = labels
    else:
        table["bundle_hash"] = labels["bundle_hash"]
        table.pop("evaluation", None)
        appended = {"evaluation": labels["evaluation"]}
    kept = document.as_string().rstrip()
    comments_of_old_label = _comments(text) - _comments(kept)
    new_tables = tomli_w.dumps({"metadata": {"repo2env": appended}}) if appended else ""
    return "\n".join([kept, "", *comments_of_old_label.elements(), new_tables]).strip("\n") + "\n"


def _comments(text: str) -> Counter[str]:
    """Count how often each comment occurs in a TOML text."""
    return Counter(comment.rstrip() for comment in _STRING_OR_COMMENT.findall(text) if comment)
