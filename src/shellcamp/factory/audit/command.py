"""Audit tasks and store the evidence, so that no check runs twice.

`audit`, `recheck_all` and `probe` are the functions behind `tasks audit`, its `--recheck` and `tasks probe`.
`repair/command.py` adds the options that need a model.
"""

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
from shellcamp.factory.audit.recheck import Recheck, recheck
from shellcamp.factory.audit.records import Audit, AuditSettings, Blocked, Review
from shellcamp.factory.audit.terminal.model_probes import add_probes
from shellcamp.factory.audit.terminal.review import add_review
from shellcamp.factory.batch import map_concurrently
from shellcamp.factory.probes import Attempt, Probe, ProbeRunner, read_calls
from shellcamp.models.structured_chat import StructuredChat
from shellcamp.recipe import Recipe
from shellcamp.tasks.discover import load_local
from shellcamp.tasks.selection import load_chosen

logger = logging.getLogger(__name__)

_FAILED_CONTROLS = ("nop_passes", "broken_tests", "solution_fails", "flaky")
"""The kinds of fault after which a verdict on a model's script would mean nothing."""


def audit(
    source: str | Path,
    recipe: Recipe,
    settings: AuditSettings,
    *,
    again: bool = False,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> list[tuple[Task, Audit]]:
    """Audit the tasks of `source` without a model. Stored evidence is reused, unless `again` is set."""
    tasks = load_chosen(source, recipe.selection)
    with closing(ProbeRunner(recipe)) as runner:

        async def audit_one(task: Task) -> tuple[Task, Audit]:
            return task, await load_or_audit(runner, task, settings, again=again)

        return asyncio.run(map_concurrently(tasks, audit_one, concurrency, progress, "audit"))


async def load_or_audit(
    runner: ProbeRunner, task: Task, settings: AuditSettings, *, again: bool = False
) -> Audit:
    """Return the task's stored audit if it still holds. Otherwise audit the task, and store the result."""
    stored = None if again else evidence.load(task)
    wanted_settings = settings.stored(runner)
    if stored and _can_reuse(stored, wanted_settings):
        return stored.audit.model_copy(update={"task": task.name})
    if stored and stored.audit.review:
        logger.warning("%s: a new audit with these settings replaces the checks that a model made", task.path)
    audit = await audit_task(runner, task, settings)
    # That this host cannot run the checks says nothing against evidence from another host.
    if task.digest and not (audit.status == "blocked" and evidence.load(task)):
        _store(task, audit, wanted_settings)
    return audit


def _can_reuse(stored: evidence.Evidence, wanted_settings: Mapping[str, Any]) -> bool:
    """Tell whether the stored audit was made with the wanted settings, and was not blocked."""
    if stored.audit.faults:  # A fault stays a fault, whichever version of the checks has shown it.
        wanted_settings = {key: value for key, value in wanted_settings.items() if key != "checks"}
    return not stored.audit.blocked and wanted_settings.items() <= stored.settings.items()


def _store(task: Task, audit: Audit, settings: Mapping[str, Any]) -> None:
    """Store the audit as evidence. If the task has changed or the write fails, only log a warning."""
    try:
        if _current_digest(task) == task.digest:
            evidence.save(task, audit, settings)
        else:
            logger.warning("%s: was edited during its audit, so no evidence was stored", task.path)
    except (OSError, InputError) as error:
        logger.warning("%s: its evidence was not stored (%s)", task.path, getattr(error, "strerror", error))


def _current_digest(task: Task) -> str:
    """Digest the task as it lies on disk now."""
    kind = kind_of(task)
    if not kind.has_folder:  # Such a task was audited as it was read, and its evidence goes by that digest.
        return task.digest
    return digest_parts(task.path, PARTS) if kind.harbor_format else kind.read(task.path)[0].digest


async def add_check(
    runner: ProbeRunner,
    task: Task,
    audit: Audit,
    name: str,
    value: object,
    check: Callable[[Audit], Awaitable[Audit]],
) -> Audit:
    """Extend an audit by one more check, and store the result.

    The evidence records the check as the setting `name` with `value`, so that it is not run a second time.
    """
    stored = evidence.load(task)
    if audit.blocked or (stored and stored.settings.get(name) == value):
        return audit
    try:
        if refusal := (await runner.ready(task)).refusal:
            raise Blocked(refusal)
        audit = await check(audit)
    except (Blocked, InputError, SandboxError, SetupError, VerifierError) as error:
        return audit.model_copy(update={"blocked": str(error)})
    if stored:
        _store(task, audit, stored.settings | {name: value})
    return audit


async def add_model_checks(
    runner: ProbeRunner,
    chat: StructuredChat,
    task: Task,
    audit: Audit,
    settings: AuditSettings,
    known_review: Review | None = None,
) -> Audit:
    """Extend an audit from `load_or_audit` by probes that a model writes, and by a reviewed rollout."""

    def may_go_on(audit: Audit) -> bool:
        if settings.first and audit.faults:
            return False
        return not any(fault.kind in _FAILED_CONTROLS for fault in audit.faults)

    async def check_probes(audit: Audit) -> Audit:
        audit = await add_probes(runner, chat, task, audit)
        if not settings.strict:
            return audit
        faults = tuple(finding.model_copy(update={"fault": True}) for finding in audit.findings)
        return audit.model_copy(update={"findings": faults})

    if audit.has_solution and may_go_on(audit):
        audit = await add_check(runner, task, audit, "probes_by", chat.name, check_probes)
    if may_go_on(audit):
        check_review = partial(add_review, runner, chat, task, known_review=known_review)
        audit = await add_check(runner, task, audit, "review_by", chat.name, check_review)
    return audit


def recheck_all(
    source: str | Path, recipe: Recipe, *, concurrency: int | None = None, progress: Progress = no_progress
) -> list[Recheck]:
    """Run the stored evidence of the tasks of `source` again, and say for each whether it holds."""
    tasks = load_chosen(source, recipe.selection)
    with closing(ProbeRunner(recipe)) as runner:
        recheck_one = partial(recheck, runner)
        return asyncio.run(map_concurrently(tasks, recheck_one, concurrency, progress, "recheck"))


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
        read_calls(given.script, script)  # This refuses bad JSON before a sandbox starts.

    async def run(runner: ProbeRunner) -> Attempt:
        task = await runner.ready(tasks[0])
        if task.refusal:
            raise InputError(task.refusal)
        step_count = max(1, len(task.steps))
        if step >= step_count:
            raise InputError(f"--step {step + 1}: {task.path} has only {step_count}")
        solved_steps = task.steps[: step + 1] if solution else task.steps[:step]
        for solved in solved_steps:
            file = solved.solution / "solve.sh"
            if not file.is_file():
                raise InputError(f"{file}: missing; add it, or go without --solution and --step")
        return await runner.run(task, given)

    with closing(ProbeRunner(recipe)) as runner:
        return ProbeResult(**dict(asyncio.run(run(runner))))


def _read_script(file: Path) -> str:
    """Read a probe's script. A finding's own script is read byte for byte, since it may quote CRLF lines."""
    text = read_text(file)
    data = file.read_bytes()
    return data.decode() if data.startswith(b"#!/bin/bash\n") else text
