"""`tasks synth --kind tools`: grow families of tool tasks, each tier harder than the one before.

The writer, a model, drafts each tier from the one before it. A draft is kept if it passes the audit, and if
the solver's pass rate lies in the tier's band. Otherwise the writer is told why, and drafts the tier again.
Every draft, rollout and verdict is stored, so a resumed run pays for none of them twice.

The solver is the model that attempts each draft, and a band is a range of pass rates. The audit tries a
task's grading with *probes*, which are rollouts such as running the solution or doing nothing.
"""

import asyncio
import itertools
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from shellcamp.agents.keys import need_among_agents
from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record
from shellcamp.factory.audit.command import load_or_audit
from shellcamp.factory.audit.records import AuditSettings, Blocked
from shellcamp.factory.batch import map_concurrently
from shellcamp.factory.probes import ProbeRunner
from shellcamp.factory.prompts import prompt
from shellcamp.factory.repair.drafts import DRAFTS
from shellcamp.factory.synth import tool_drafts
from shellcamp.factory.synth.methods import BANDS, Band, methods, sector
from shellcamp.factory.synth.shared import MAX_COUNT, SynthResult, begin_or_resume
from shellcamp.factory.synth.solver import Solver, out_of_band
from shellcamp.factory.synth.tool_drafts import ToolDraft
from shellcamp.models.budget import Budget, BudgetSpent
from shellcamp.models.structured_chat import NoAnswer, StructuredChat
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import flatten
from shellcamp.rollout.runner import Runner
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.store.folder import locked
from shellcamp.tasks.discover import load_tasks

T = TypeVar("T", bound=BaseModel)
_STRICT = AuditSettings(strict=True)  # A draft can be written again, so the audit makes no allowances.


class ToolSynthSettings(Record):
    """What the user asks of `tasks synth --kind tools`."""

    count: int = 10
    """How many families to begin."""
    repairs: int = 3
    """How often a tier may be drafted again."""
    budget: int | None = None
    """The most tokens that the writer and the solver may use together."""
    tiers: int = len(BANDS)
    bands: tuple[Band, ...] = BANDS
    attempts: int = 20
    """How often the solver tries each draft that passes the audit."""
    solver: str = ""
    """The name of the solver's model. By default it is the writer's."""
    solver_url: str = ""
    """The solver's server. By default it is the writer's."""


class DraftVerdict(Record):
    """The stored verdict on one draft."""

    reason: str = ""
    """Why the draft is not kept. It is empty for a draft that is."""
    rate: float | None = None
    """The solver's pass rate, if the draft got that far."""
    scored: int = 0
    """The number of attempts that the rate rests on."""


class TierOutcome(Record):
    """What became of one tier of a family."""

    task: str
    tier: int
    methods: list[str]
    """The ways in which the tier was to be harder than the one before."""
    result: SynthResult
    rate: float | None = None
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    repairs: int = 0
    path: Path | None = None
    """The folder of the kept task, or else of its last draft."""


class ToolSynthesis(Record):
    """The result of `tasks synth --kind tools`."""

    path: Path
    tasks: list[TierOutcome]
    counts: dict[str, int]
    """The number of tiers with each result."""
    tokens: int
    stopped: str | None
    """Why some families are not finished, if that is so."""


def synthesize_tools(
    out: Path,
    recipe: Recipe,
    settings: ToolSynthSettings,
    *,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> ToolSynthesis:
    """Grow several families at once into `out`, under one budget. The same call again resumes."""
    _check_settings(settings)
    solver_recipe = _solver_recipe(recipe, settings)
    budget_errors: list[str] = []

    async def grow_all(probes: ProbeRunner, runner: Runner, budget: Budget) -> list[list[TierOutcome]]:
        async with (
            StructuredChat(recipe.model, recipe.sampling, recipe.seed, budget) as writer,
            StructuredChat(solver_recipe.model, solver_recipe.sampling, solver_recipe.seed, budget) as model,
        ):
            solver = Solver(runner, model, settings.attempts)

            async def grow(index: int) -> list[TierOutcome]:
                family = ToolFamily(out, recipe.seed, index, settings, probes, writer, solver, budget_errors)
                return await family.grow()

            return await map_concurrently(range(settings.count), grow, concurrency, progress, "synth")

    with locked(out), closing(ProbeRunner(recipe)) as probes, closing(Runner(solver_recipe)) as runner:
        fixed = {
            "kind": "tools",
            "seed": recipe.seed,
            "model.name": recipe.model.name,
            **solver_recipe.model_dump(mode="json", include={"agent", "sampling"}),
            **settings.model_dump(mode="json", include={"bands", "attempts"}),
            "solver": solver_recipe.model.name,
        }
        free = settings.model_dump(include={"count", "repairs", "budget", "tiers"})
        begin_or_resume(out, flatten(fixed), free, lambda key: not need_among_agents(solver_recipe, key))
        budget = Budget(settings.budget, out / DRAFTS / "tokens.json")
        families = asyncio.run(grow_all(probes, runner, budget))
    outcomes = [outcome for family in families for outcome in family]
    return ToolSynthesis(
        path=out,
        tasks=outcomes,
        counts=Counter[str](outcome.result for outcome in outcomes),
        tokens=budget.spent,
        stopped=budget_errors[0] if budget_errors else None,
    )


def _check_settings(settings: ToolSynthSettings) -> None:
    """Refuse counts that are out of range, and a band that no pass rate could lie in."""
    if not 1 <= settings.count <= MAX_COUNT:
        raise InputError(f"--count {settings.count}: give from 1 to {MAX_COUNT} families")
    if not 1 <= settings.tiers <= len(settings.bands):
        raise InputError(f"--tiers {settings.tiers}: give from 1 to {len(settings.bands)}")
    attempts = settings.attempts
    for tier, (low, high) in enumerate(settings.bands[: settings.tiers]):
        if not any(low <= passed / attempts <= high for passed in range(attempts + 1)):
            raise InputError(
                f"tier {tier}'s band of {low:g} to {high:g} holds no rate that -k {attempts} can give; "
                "raise -k, or widen the --band"
            )


def _solver_recipe(recipe: Recipe, settings: ToolSynthSettings) -> Recipe:
    """Return the recipe for the solver's rollouts, which run here and with the `tools` agent."""
    name = settings.solver or recipe.model.name
    base_url = settings.solver_url or recipe.model.base_url
    model = recipe.model.model_copy(update={"name": name, "base_url": base_url})
    agent = recipe.agent_for("tools").model_copy(update={"name": "tools"})
    return recipe.model_copy(update={"model": model, "agent": agent, "ray": None})


@dataclass
class ToolFamily:
    """One family as it grows. Draft N of tier T lies in OUT/.drafts/FAMILY/N/tT, with its verdict."""

    out: Path
    seed: int
    index: int
    settings: ToolSynthSettings
    probes: ProbeRunner
    writer: StructuredChat
    solver: Solver
    budget_errors: list[str]
    """The budget's refusals so far. All families share this list."""
    slug: str = "synth"
    """The start of the tasks' names. The draft of tier 0 sets it."""
    parent: ToolDraft | None = None
    """The tier that was kept last."""
    parent_rate: float = 0

    async def grow(self) -> list[TierOutcome]:
        """Make tier after tier. Stop at the first that is not kept, since the next would have no parent."""
        outcomes = []
        for tier in range(self.settings.tiers):
            try:
                outcome = await self._make_tier(tier)
            except NoAnswer as error:
                outcome = self._outcome(tier, "unanswered", str(error))
            except Blocked as error:
                outcome = self._outcome(tier, "blocked", str(error))
            except BudgetSpent as error:
                self.budget_errors.append(str(error))
                outcome = self._outcome(tier, "unfinished")
            outcomes.append(outcome)
            if outcome.result != "kept":
                break
        return outcomes

    async def _make_tier(self, tier: int) -> TierOutcome:
        """Draft and judge a tier until a draft is kept or the repairs are used up."""
        band = self.settings.bands[tier]
        if self.parent:
            ways = self._methods(tier)
            first_question = tool_drafts.next_question(self.parent, self.parent_rate, tier, ways, band)
        else:
            first_question = tool_drafts.first_question(sector(self.seed, self.index), band)
        question = first_question
        for repairs in itertools.count():
            folder = self._draft_folder(tier, repairs)
            draft = _read_stored(folder / "draft.json", ToolDraft) or await self._ask(question, folder)
            if tier == 0:
                self.slug = draft.slug
            if stored := _read_stored(folder / "verdict.json", DraftVerdict):
                verdict = stored
            else:
                verdict = await self._judge(draft, tier, folder)
                write_document(folder / "verdict.json", verdict.model_dump())
            if not verdict.reason:
                path = await self._keep(draft, tier, folder, verdict)
                return self._outcome(tier, "kept", rate=verdict.rate, repairs=repairs, path=path)
            # An earlier run may have allowed more repairs, and its drafts are still used.
            if repairs >= self.settings.repairs and not self._draft_folder(tier, repairs + 1).exists():
                break
            question = tool_drafts.retry_question(first_question, draft, verdict.reason)
        return self._outcome(
            tier, "rejected", verdict.reason, rate=verdict.rate, repairs=repairs, path=folder
        )

    async def _ask(self, question: str, folder: Path) -> ToolDraft:
        """Ask the writer for a draft, and store it in `folder`.

        A failure to answer is stored too, so that a resumed run does not pay to hear it again.
        """
        unanswered = self._folder / "unanswered.json"
        asked = [self.writer.name, *folder.relative_to(self._folder).parts]
        if unanswered.exists():
            stored = read_document(unanswered)
            if stored.get("asked") == asked:
                raise NoAnswer(str(stored.get("reason")))
        # Once the budget has refused a request, what is left goes to the families that have begun.
        if self.budget_errors and not self._folder.exists():
            raise BudgetSpent(self.budget_errors[0])
        try:
            draft = await self.writer.ask(
                ToolDraft,
                prompt("tool_task"),
                question,
                check=lambda draft: draft.check_differs(self.parent),
                seed=folder.relative_to(self.out / DRAFTS).parts,
            )
        except NoAnswer as error:
            write_document(unanswered, {"asked": asked, "reason": str(error)})
            raise
        write_document(folder / "draft.json", draft.model_dump())
        return draft

    async def _judge(self, draft: ToolDraft, tier: int, folder: Path) -> DraftVerdict:
        """Write a draft as a task within `folder` and audit it. If it has no fault, measure its pass rate."""
        path = folder / self._name(tier)
        if not path.exists():
            files = draft.files()
            if "db.json" not in files:
                try:
                    files["db.json"] = await tool_drafts.run_db_script(self.probes, path, draft.db_script)
                except ValueError as error:
                    return DraftVerdict(reason=str(error))
            tool_drafts.write_folder(path, files, self._metadata(draft, tier))
        task = load_tasks(path)[0]
        if task.refusal:
            return DraftVerdict(reason=task.refusal.replace(f"{path}/", ""))
        audit = await load_or_audit(self.probes, task, _STRICT)
        if audit.status == "blocked":
            raise Blocked(audit.blocked)
        if audit.faults:
            return DraftVerdict(reason="\n".join(audit.reasons))
        scored = await self.solver.scored_rollouts(task, folder / "rollouts")
        rate = sum(rollout.passed for rollout in scored) / len(scored)
        reason = out_of_band(scored, self.settings.bands[tier])
        return DraftVerdict(reason=reason, rate=rate, scored=len(scored))

    async def _keep(self, draft: ToolDraft, tier: int, folder: Path, verdict: DraftVerdict) -> Path:
        """Write a draft into the output folder with its pass rate, and make it the next tier's parent."""
        target = self.out / self._name(tier)
        if not target.exists():
            files = draft.files() | {"db.json": read_text(folder / target.name / "db.json")}
            rate = {
                "solver": "tools",
                "model": self.solver.model.name,
                "k": verdict.scored,
                "value": verdict.rate,
            }
            tool_drafts.write_folder(target, files, self._metadata(draft, tier) | {"pass_rates": [rate]})
        # Adding the pass rate changed task.toml, so the draft's audit does not count for the kept task.
        await load_or_audit(self.probes, load_tasks(target)[0], _STRICT)
        self.parent = draft
        self.parent_rate = verdict.rate or 0
        return target

    @property
    def _folder(self) -> Path:
        """The folder of all this family's drafts."""
        return self.out / DRAFTS / f"synth-{self.seed}-{self.index:05d}"

    def _draft_folder(self, tier: int, repairs: int) -> Path:
        return self._folder / str(repairs + 1) / f"t{tier}"

    def _name(self, tier: int) -> str:
        return f"{self.slug}_{self.seed}_{self.index}_t{tier}"

    def _methods(self, tier: int) -> list[str]:
        return methods(self.seed, self.index, tier)

    def _metadata(self, draft: ToolDraft, tier: int) -> dict[str, Any]:
        metadata = {"description": draft.description, "tier": tier}
        if tier > 0:
            metadata |= {"parent": self._name(tier - 1), "difficulty_methods": self._methods(tier)}
        return metadata | {"source": "shellcamp-synth", "model": self.writer.name}

    def _outcome(self, tier: int, result: SynthResult, *reasons: str, **fields: Any) -> TierOutcome:
        ways = self._methods(tier)
        return TierOutcome(
            task=self._name(tier), tier=tier, methods=ways, result=result, reasons=reasons, **fields
        )


def _read_stored(file: Path, shape: type[T]) -> T | None:
    """Read a draft or a verdict that an earlier run stored. Return None if there is none."""
    if not file.exists():
        return None
    try:
        return shape.model_validate(read_document(file))
    except ValidationError as error:
        raise Corrupt(f"{file}: damaged; delete {file.parent} to write this draft again") from error
