"""`tasks audit` as a whole: the audit, a model's checks, `--adopt`, `--repair` and `--recheck`."""

import asyncio
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import cache_folder
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.evals.results import evaluation_folder
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.command import audited_by_model, load_or_audit, recheck_all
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

_ORIGIN = "origin.json"


@dataclass(frozen=True)
class RepairSettings:
    model: bool = False
    """The recipe's model is asked."""
    budget: int | None = None
    repairs: int = 0
    adopt: bool = False
    runs: Sequence[Path] = ()
    """Folders of `eval`, whose passing rollouts may be adopted."""
    out: Path | None = None


@dataclass(frozen=True)
class TaskOutcome:
    task: Task
    audit: Audit
    copy: RevisedCopy | None = None
    obstacle: str | None = None


@dataclass(frozen=True)
class Outcomes:
    outcomes: list[TaskOutcome]
    tokens: int
    stopped: str | None
    """Why some tasks are not finished."""


def audit_or_recheck(
    source: str | Path,
    recipe: Recipe,
    settings: AuditSettings,
    mending: RepairSettings,
    *,
    again: bool = False,
    recheck: bool = False,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> AuditReport | RecheckReport:
    """Audit the tasks, and mend them as `mending` asks. With `recheck`, only run stored evidence again."""
    if mending.out and not (mending.repairs or mending.adopt):
        raise InputError(
            f"--out {mending.out}: is for the copies of --adopt and --repair; evidence lies beside its task"
        )
    if recheck:
        if again or mending != RepairSettings() or settings != AuditSettings():
            raise InputError("--recheck only runs what is stored; drop the options that make a new audit")
        rechecks = recheck_all(source, recipe, concurrency=concurrency, progress=progress)
        return RecheckReport(rechecks, Counter(result.recheck for result in rechecks))
    mended = audit_and_repair(
        source, recipe, settings, mending, again=again, concurrency=concurrency, progress=progress
    )
    tasks = [
        summarise_task(outcome.task, outcome.audit, outcome.copy, outcome.obstacle)
        for outcome in mended.outcomes
    ]
    return AuditReport(tasks, Counter(task.status for task in tasks), mended.tokens, mended.stopped)


def audit_and_repair(
    source: str | Path,
    recipe: Recipe,
    settings: AuditSettings,
    mending: RepairSettings,
    *,
    again: bool = False,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> Outcomes:
    if mending.repairs and not mending.model:
        raise InputError("--repair needs a model; add --model and --base-url")
    if mending.adopt and not (mending.model or mending.runs):
        raise InputError("--adopt needs rollouts; add --model and --base-url, or --adopt-from RUN")
    if mending.model:
        check_agent(recipe)
    tasks = load_chosen(source, recipe.selection, progress)
    other = next((task for task in tasks if not kind_of(task).harbor_format), None)
    if other and (mending.model or mending.adopt):
        raise InputError(
            f"{other.path}: is of the kind {other.kind!r}, and a model's checks, --adopt and --repair "
            "are for terminal tasks; drop those options, or give only such tasks"
        )
    runs = [evaluation_folder(folder.expanduser()) for folder in mending.runs]
    passes = StoredPasses(runs) if mending.adopt else None
    # The tasks may be read-only. The count lasts until the job is finished.
    job = seal({"model": recipe.model.name} | {str(task.path): "" for task in tasks})
    ledger = cache_folder() / "budgets" / f"{job}.json"
    budget, stops = Budget(mending.budget, ledger if mending.model else None), []

    async def one(reviser: Reviser, task: Task) -> TaskOutcome:
        audit = await load_or_audit(reviser.lab, task, settings, again=again)
        try:
            if reviser.writer:
                audit = await audited_by_model(reviser.lab, reviser.writer, task, audit, settings)
            if task.path not in drafts or audit.status in ("sound", "blocked"):
                return TaskOutcome(task, audit)
            _claim(drafts[task.path], task, again)
            return TaskOutcome(task, audit, *await reviser.revise(drafts[task.path], (task, audit)))
        except BudgetSpent as error:  # The checks that cost no tokens go on for the other tasks.
            stops.append(str(error))
            # The probes may have found a fault before the review ran out of tokens.
            if (stored := evidence.load(task)) and stored.audit.faults and not audit.blocked:
                audit = stored.audit.model_copy(update={"task": task.name})
            return TaskOutcome(task, audit, obstacle="not finished: the budget is spent")

    async def run(lab: ProbeRunner) -> list[TaskOutcome]:
        async with AsyncExitStack() as stack:
            writer = (
                await stack.enter_async_context(
                    StructuredChat(recipe.model, recipe.sampling, recipe.seed, budget)
                )
                if mending.model
                else None
            )
            reviser = Reviser(lab, settings, writer, mending.repairs, passes=passes)
            return await map_concurrently(
                tasks, lambda task: one(reviser, task), concurrency, progress, "audit"
            )

    with ExitStack() as stack:
        drafts: dict[Path, Drafts] = {}
        if mending.repairs or mending.adopt:
            out = (mending.out or Path("runs", f"mended-{Path(source).resolve().name}")).expanduser()
            drafts = _places(tasks, Path(source), out)
            stack.enter_context(locked(out))
        outcomes = asyncio.run(run(stack.enter_context(closing(ProbeRunner(recipe)))))
    if mending.model and not stops:
        ledger.unlink(missing_ok=True)
    return Outcomes(outcomes, budget.spent, stops[-1] if stops else None)


def _places(tasks: Sequence[Task], source: Path, out: Path) -> dict[Path, Drafts]:
    """A copy has the path in `out` that its task has in the set."""
    readable, place = [task for task in tasks if task.digest], out.resolve()
    for folder in (source.expanduser().resolve(), *(task.path for task in readable)):
        if place.is_relative_to(folder) or folder.is_relative_to(place):
            raise InputError(f"--out {out}: overlaps {folder}; give a folder apart from the tasks")
    root = source.expanduser().resolve()
    if not all(root in task.path.parents for task in readable):  # One task, a benchmark, or links.
        root = Path(os.path.commonpath([task.path.parent for task in readable]))
    places = {task.path: Drafts(out, task.path.relative_to(root)) for task in readable}
    for path, drafts in places.items():
        if drafts.target.exists() and _origin(drafts) != evidence.fingerprint(path):
            raise InputError(
                f"{drafts.target}: was not made from {path} as it is now; move it away, or pick another --out"
            )
    return places


def _origin(drafts: Drafts) -> object:
    return read_document(file).get("fingerprint") if (file := drafts.folder / _ORIGIN).exists() else None


def _claim(drafts: Drafts, task: Task, again: bool) -> None:
    """Drafts of the task as it once was are of no use."""
    fingerprint = evidence.fingerprint(task.path)
    if not drafts.target.exists() and (again or _origin(drafts) != fingerprint):
        shutil.rmtree(drafts.folder, ignore_errors=True)
        write_document(drafts.folder / _ORIGIN, {"fingerprint": fingerprint})
