"""Run `tasks audit` with all its options: a model's checks, `--adopt`, `--repair` and `--recheck`.

A task itself is never changed. Its revised copy goes to the output folder.
"""

import asyncio
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import cache_folder
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.evals.results import evaluation_folder
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.command import add_model_checks, load_or_audit, recheck_all
from shellcamp.factory.audit.records import Audit, AuditSettings
from shellcamp.factory.batch import map_concurrently
from shellcamp.factory.probes import ProbeRunner
from shellcamp.factory.repair.adoption import StoredPasses
from shellcamp.factory.repair.drafts import Drafts
from shellcamp.factory.repair.results import AuditReport, RecheckReport, summarise_task
from shellcamp.factory.repair.reviser import RevisedCopy, Reviser, check_agent
from shellcamp.models.budget import Budget, BudgetSpent
from shellcamp.models.structured_chat import StructuredChat, seal
from shellcamp.recipe import Recipe
from shellcamp.store.documents import read_document, write_document
from shellcamp.store.folder import locked
from shellcamp.tasks.selection import load_chosen

_ORIGIN_FILE = "origin.json"
"""The file among a task's drafts that holds the fingerprint of the task which they were made from."""


@dataclass(frozen=True)
class RepairSettings:
    """What `tasks audit` does beyond the checks that need no model."""

    model: bool = False
    """Whether the recipe's model is asked."""
    budget: int | None = None
    """How many tokens the model may use for all tasks together."""
    repairs: int = 0
    """How often the model may revise one task."""
    adopt: bool = False
    """Whether a task without a solution adopts a passing rollout as its solution."""
    runs: Sequence[Path] = ()
    """The folders of `eval` whose passing rollouts may be adopted."""
    out: Path | None = None
    """The folder for the revised copies. By default it lies in `runs/`."""


@dataclass(frozen=True)
class TaskOutcome:
    """The audit of one task, and its revised copy if one was made."""

    task: Task
    audit: Audit
    copy: RevisedCopy | None = None
    obstacle: str | None = None
    """What kept the work on this task from going further."""


@dataclass(frozen=True)
class Outcomes:
    """The outcome of every task, and the tokens that the model used."""

    outcomes: list[TaskOutcome]
    tokens: int
    stopped: str | None
    """Why some tasks are not finished."""


def audit_or_recheck(
    source: str | Path,
    recipe: Recipe,
    settings: AuditSettings,
    repair: RepairSettings,
    *,
    again: bool = False,
    recheck: bool = False,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> AuditReport | RecheckReport:
    """Audit the tasks, and revise them as `repair` asks. With `recheck`, only run stored evidence again."""
    if repair.out and not (repair.repairs or repair.adopt):
        raise InputError(
            f"--out {repair.out}: is for the copies of --adopt and --repair; evidence lies beside its task"
        )
    if recheck:
        if again or repair != RepairSettings() or settings != AuditSettings():
            raise InputError("--recheck only runs what is stored; drop the options that make a new audit")
        rechecks = recheck_all(source, recipe, concurrency=concurrency, progress=progress)
        return RecheckReport(rechecks, Counter(result.recheck for result in rechecks))
    result = audit_and_repair(
        source, recipe, settings, repair, again=again, concurrency=concurrency, progress=progress
    )
    tasks = [
        summarise_task(outcome.task, outcome.audit, outcome.copy, outcome.obstacle)
        for outcome in result.outcomes
    ]
    return AuditReport(tasks, Counter(task.status for task in tasks), result.tokens, result.stopped)


def audit_and_repair(
    source: str | Path,
    recipe: Recipe,
    settings: AuditSettings,
    repair: RepairSettings,
    *,
    again: bool = False,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> Outcomes:
    """Audit the tasks, and make revised copies of those that need them. The same call resumes.

    When the budget is spent, the checks that cost no tokens still run for the other tasks.
    """
    tasks = _load_tasks(source, recipe, repair, progress)
    runs = [evaluation_folder(folder.expanduser()) for folder in repair.runs]
    passes = StoredPasses(runs) if repair.adopt else None
    # Spent tokens are counted until the job is finished. The count lies in the cache, since the tasks may be
    # read-only.
    job = seal({"model": recipe.model.name} | {str(task.path): "" for task in tasks})
    ledger = cache_folder() / "budgets" / f"{job}.json"
    budget = Budget(repair.budget, ledger if repair.model else None)
    stop_reasons: list[str] = []
    drafts: dict[Path, Drafts] = {}

    async def work_on(reviser: Reviser, task: Task) -> TaskOutcome:
        audit = await load_or_audit(reviser.runner, task, settings, again=again)
        try:
            if reviser.chat:
                audit = await add_model_checks(reviser.runner, reviser.chat, task, audit, settings)
            if task.path not in drafts or audit.status in ("sound", "blocked"):
                return TaskOutcome(task, audit)
            _discard_stale_drafts(drafts[task.path], task, again)
            copy, obstacle = await reviser.revise(drafts[task.path], (task, audit))
            return TaskOutcome(task, audit, copy, obstacle)
        except BudgetSpent as error:
            stop_reasons.append(str(error))
            # The probes may have found a fault before the review ran out of tokens.
            stored = evidence.load(task)
            if stored and stored.audit.faults and not audit.blocked:
                audit = stored.audit.model_copy(update={"task": task.name})
            return TaskOutcome(task, audit, obstacle="not finished: the budget is spent")

    async def work_on_all(runner: ProbeRunner) -> list[TaskOutcome]:
        async with AsyncExitStack() as stack:
            chat = None
            if repair.model:
                chat = StructuredChat(recipe.model, recipe.sampling, recipe.seed, budget)
                await stack.enter_async_context(chat)
            reviser = Reviser(runner, settings, chat, repair.repairs, passes=passes)
            return await map_concurrently(tasks, partial(work_on, reviser), concurrency, progress, "audit")

    with ExitStack() as stack:
        if repair.repairs or repair.adopt:
            out = (repair.out or Path("runs", f"mended-{Path(source).resolve().name}")).expanduser()
            drafts = _drafts_by_task(tasks, Path(source), out)
            stack.enter_context(locked(out))
        runner = stack.enter_context(closing(ProbeRunner(recipe)))
        outcomes = asyncio.run(work_on_all(runner))
    if repair.model and not stop_reasons:
        ledger.unlink(missing_ok=True)
    return Outcomes(outcomes, budget.spent, stop_reasons[-1] if stop_reasons else None)


def _load_tasks(source: str | Path, recipe: Recipe, repair: RepairSettings, progress: Progress) -> list[Task]:
    """Load the chosen tasks, and refuse settings that fit neither each other nor those tasks."""
    if repair.repairs and not repair.model:
        raise InputError("--repair needs a model; add --model and --base-url")
    if repair.adopt and not (repair.model or repair.runs):
        raise InputError("--adopt needs rollouts; add --model and --base-url, or --adopt-from RUN")
    if repair.model:
        check_agent(recipe)
    tasks = load_chosen(source, recipe.selection, progress)
    if repair.model or repair.adopt:
        for task in tasks:
            if not kind_of(task).harbor_format:
                raise InputError(
                    f"{task.path}: is of the kind {task.kind!r}, and a model's checks, --adopt and --repair "
                    "are for terminal tasks; drop those options, or give only such tasks"
                )
    return tasks


def _drafts_by_task(tasks: Sequence[Task], source: Path, out: Path) -> dict[Path, Drafts]:
    """Give each readable task the place in `out` that it has in its set, by the task's path.

    An `out` that overlaps the tasks is refused, and so is one that holds a copy of another version of a task.
    """
    readable = [task for task in tasks if task.digest]
    root = source.expanduser().resolve()
    resolved_out = out.resolve()
    for folder in (root, *(task.path for task in readable)):
        if resolved_out.is_relative_to(folder) or folder.is_relative_to(resolved_out):
            raise InputError(f"--out {out}: overlaps {folder}; give a folder apart from the tasks")
    # The source is no parent of its tasks if it is a single task, a benchmark's name, or a folder of links.
    if not all(root in task.path.parents for task in readable):
        root = Path(os.path.commonpath([task.path.parent for task in readable]))
    by_task = {task.path: Drafts(out, task.path.relative_to(root)) for task in readable}
    for path, drafts in by_task.items():
        if drafts.target.exists() and _origin(drafts) != evidence.fingerprint(path):
            raise InputError(
                f"{drafts.target}: was not made from {path} as it is now; move it away, or pick another --out"
            )
    return by_task


def _origin(drafts: Drafts) -> object:
    """Return the fingerprint of the task that the drafts were made from, or None if there are no drafts."""
    file = drafts.folder / _ORIGIN_FILE
    return read_document(file).get("fingerprint") if file.exists() else None


def _discard_stale_drafts(drafts: Drafts, task: Task, again: bool) -> None:
    """Start the drafts afresh if the task has changed or `again` is set, unless a finished copy exists."""
    fingerprint = evidence.fingerprint(task.path)
    if not drafts.target.exists() and (again or _origin(drafts) != fingerprint):
        shutil.rmtree(drafts.folder, ignore_errors=True)
        write_document(drafts.folder / _ORIGIN_FILE, {"fingerprint": fingerprint})
