"""`tasks label`: write Repo2RLEnv's labels from stored audits."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.environments.kind import kind_of
from shellcamp.factory.audit import evidence
from shellcamp.factory.batch import in_threads
from shellcamp.factory.repo2env.bundle import read_bundle
from shellcamp.factory.repo2env.editing import write_labels
from shellcamp.factory.repo2env.labels import PROFILE, Label, make_label, read_label, stored_label
from shellcamp.recipe.tasks import EVERY_TASK, AuditStatus, Selection
from shellcamp.tasks.checkouts import checkout_of
from shellcamp.tasks.selection import load_chosen


class Labelled(Record):
    task: str
    audit: AuditStatus | None
    """From our own evidence alone, never from a label."""
    label: Label | None
    action: Literal["written", "unchanged", "skipped"]
    note: str = ""


class LabelReport(Record):
    """The result of `tasks label`. After a dry run, each task's action is what would have been done."""

    tasks: list[Labelled]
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
    """With `replace`, another tool's label gives way too."""
    tasks = load_chosen(source, choice, progress)
    if other := next((task for task in tasks if not kind_of(task).harbor_format), None):
        raise InputError(f"{other.path}: is of the kind {other.kind!r}; labels are for Harbor tasks alone")
    if not dry_run and (checkout := checkout_of(tasks)):
        raise InputError(f"{source}: a label would edit the tasks of {checkout.name}; label a copy of them")
    labelled = in_threads(tasks, lambda task: _label(task, replace, dry_run), concurrency, progress, "label")
    return LabelReport(tasks=labelled, dry_run=dry_run)


def _label(task: Task, replace: bool, dry_run: bool) -> Labelled:
    found = evidence.load(task.path)
    old, table = read_label(task, found), stored_label(task)
    status = found.audit.status if found else None

    def skipped(note: str) -> Labelled:
        return Labelled(task=task.name, audit=status, label=old, action="skipped", note=note)

    if not (found and task.digest):
        unaudited = "it has no audit that holds; run `shellcamp tasks audit`"
        return skipped(unaudited if task.digest else str(task.refusal))
    if old and old.standing == "backed":
        return Labelled(task=task.name, audit=status, label=old, action="unchanged")
    says_something = old and (old.status != "unverified" or table.get("evidence"))
    if says_something and table.get("profile") != PROFILE and not replace:
        return skipped("another tool's label is kept; --replace overwrites it")
    try:
        bundle = read_bundle(task.path)
        new = make_label(task.path, found, bundle.hash)
        provenance = table.get("provenance")
        new["provenance"] = provenance if provenance in ("assisted", "unattended") else "unknown"
        new["checked_at"] = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        write_labels(task.path / "task.toml", bundle.hash, new, dry_run=dry_run)
    except (InputError, OSError) as error:
        return skipped(str(error))
    written = Label(status=new["status"], standing="backed", detail=new["detail"])
    note = bundle.objection and f"Repo2RLEnv itself refuses this folder: {bundle.objection}"
    return Labelled(task=task.name, audit=status, label=written, action="written", note=note)
