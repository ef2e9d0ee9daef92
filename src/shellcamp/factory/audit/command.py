"""`tasks audit` and `tasks probe`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field, computed_field

from shellcamp.core.errors import InputError, SandboxError, SetupError, VerifierError
from shellcamp.core.files import digest_parts, read_text
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.environments.terminal.reader import PARTS
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.auditor import audit_task
from shellcamp.factory.audit.probes import add_probes
from shellcamp.factory.audit.recheck import Recheck, recheck
from shellcamp.factory.audit.records import Audit, AuditSettings, Blocked, Review
from shellcamp.factory.audit.terminal.review import add_review
from shellcamp.factory.batch import map_concurrently
from shellcamp.factory.probes import Attempt, Probe, ProbeRunner, read_calls
from shellcamp.models.structured_chat import StructuredChat
from shellcamp.recipe import Recipe
from shellcamp.tasks.discover import load_local
from shellcamp.tasks.selection import load_chosen

logger = logging.getLogger(__name__)
_CONTROLS = ("nop_passes", "broken_tests", "solution_fails", "flaky")
"""After one of these, a verdict on a model's script would mean nothing."""


async def load_or_audit(
    lab: ProbeRunner, task: Task, settings: AuditSettings, *, again: bool = False
) -> Audit:
    """The stored audit if it still holds, else a new one, which is stored. A blocked one is tried again."""
    stored, wanted = None if again else evidence.load(task), settings.stored(lab)
    if stored and _still_holds(stored, wanted):
        return stored.audit.model_copy(update={"task": task.name})
    if stored and stored.audit.review:
        logger.warning("%s: a new audit with these settings replaces the checks that a model made", task.path)
    audit = await audit_task(lab, task, settings)
    # What this host cannot run says nothing against evidence from another.
    if task.digest and not (audit.status == "blocked" and evidence.load(task)):
        _store(task, audit, wanted)
    return audit


def _still_holds(stored: evidence.Evidence, wanted: Mapping[str, Any]) -> bool:
    if stored.audit.faults:  # A fault stays one, whichever version of the checks has shown it.
        wanted = {key: value for key, value in wanted.items() if key != "checks"}
    return not stored.audit.blocked and wanted.items() <= stored.settings.items()


def _store(task: Task, audit: Audit, settings: Mapping[str, Any]) -> None:
    try:
        if _digest_now(task) == task.digest:
            evidence.save(task, audit, settings)
        else:
            logger.warning("%s: was edited during its audit, so no evidence was stored", task.path)
    except (OSError, InputError) as error:
        logger.warning("%s: its evidence was not stored (%s)", task.path, getattr(error, "strerror", error))


def _digest_now(task: Task) -> str:
    kind = kind_of(task)
    if not kind.has_folder:  # It was audited as it was read, and its evidence goes by that digest.
        return task.digest
    return digest_parts(task.path, PARTS) if kind.harbor_format else kind.read(task.path)[0].digest


async def extended(
    lab: ProbeRunner,
    task: Task,
    audit: Audit,
    name: str,
    value: object,
    check: Callable[[Audit], Awaitable[Audit]],
) -> Audit:
    """`audit` with one more check, which is stored as the setting `name`, and so is run once."""
    stored = evidence.load(task)
    if audit.blocked or (stored and stored.settings.get(name) == value):
        return audit
    try:
        if refusal := (await lab.ready(task)).refusal:
            raise Blocked(refusal)
        audit = await check(audit)
    except (Blocked, InputError, SandboxError, SetupError, VerifierError) as error:
        return audit.model_copy(update={"blocked": str(error)})
    if stored:
        _store(task, audit, stored.settings | {name: value})
    return audit


async def audited_by_model(
    lab: ProbeRunner,
    writer: StructuredChat,
    task: Task,
    audit: Audit,
    settings: AuditSettings,
    known: Review | None = None,
) -> Audit:
    """`audit`, from `audited`, with a model's probes and a reviewed rollout."""

    def goes_on() -> bool:
        return not any(settings.first or each.kind in _CONTROLS for each in audit.faults)

    async def probes(audit: Audit) -> Audit:
        audit = await add_probes(lab, writer, task, audit)
        findings = [
            each.model_copy(update={"fault": each.fault or settings.strict}) for each in audit.findings
        ]
        return audit.model_copy(update={"findings": tuple(findings)})

    if audit.has_solution and goes_on():
        audit = await extended(lab, task, audit, "probes_by", writer.name, probes)
    if goes_on():
        review = partial(add_review, lab, writer, task, known=known)
        audit = await extended(lab, task, audit, "review_by", writer.name, review)
    return audit


def audit(
    source: str | Path,
    recipe: Recipe,
    settings: AuditSettings,
    *,
    again: bool = False,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> list[tuple[Task, Audit]]:
    tasks = load_chosen(source, recipe.selection)
    with closing(ProbeRunner(recipe)) as lab:

        async def one(task: Task) -> tuple[Task, Audit]:
            return task, await load_or_audit(lab, task, settings, again=again)

        return asyncio.run(map_concurrently(tasks, one, concurrency, progress, "audit"))


def recheck_all(
    source: str | Path, recipe: Recipe, *, concurrency: int | None = None, progress: Progress = no_progress
) -> list[Recheck]:
    tasks = load_chosen(source, recipe.selection)
    with closing(ProbeRunner(recipe)) as lab:
        return asyncio.run(map_concurrently(tasks, partial(recheck, lab), concurrency, progress, "recheck"))


def _read_script(file: Path) -> str:
    """A finding's script may quote the CRLF lines of a task's file, and those have to stay."""
    text, data = read_text(file), file.read_bytes()
    return data.decode() if data.startswith(b"#!/bin/bash\n") else text


class ProbeResult(Attempt):
    """The result of `tasks probe`. Its JSON has the score, and leaves out the script that was given."""

    probe: Probe = Field(exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def score(self) -> float | None:
        """What an agent that ran the script would earn under the scoring rule."""
        return super().score


def probe(source: str, script: Path, recipe: Recipe, *, solution: bool, step: int) -> ProbeResult:
    """Run a script in the agent's place at one step of a task, counted from 0, and then the verifier."""
    tasks = load_local(source)
    if len(tasks) > 1:
        raise InputError(f"{source}: holds {len(tasks)} tasks; name one")
    given = Probe(kind="given", title=str(script), script=_read_script(script), solution=solution, step=step)

    if not kind_of(tasks[0]).harbor_format:
        read_calls(given.script, script)

    async def run(lab: ProbeRunner) -> Attempt:
        task = await lab.ready(tasks[0])
        if task.refusal:
            raise InputError(task.refusal)
        if step >= (steps := max(1, len(task.steps))):
            raise InputError(f"--step {step + 1}: {task.path} has only {steps}")
        for needed in task.steps[: step + solution]:
            if not (file := needed.solution / "solve.sh").is_file():
                raise InputError(f"{file}: missing; add it, or go without --solution and --step")
        return await lab.run(task, given)

    with closing(ProbeRunner(recipe)) as lab:
        return ProbeResult(**dict(asyncio.run(run(lab))))
