"""Grow one family of tool tasks, tier by tier."""

import asyncio
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from shellcamp.agents.keys import need_among_agents
from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.factory.audit.command import load_or_audit
from shellcamp.factory.audit.records import AuditSettings, Blocked
from shellcamp.factory.batch import map_concurrently
from shellcamp.factory.probes import ProbeRunner
from shellcamp.factory.prompts import prompt
from shellcamp.factory.repair.drafts import DRAFTS
from shellcamp.factory.synth import tool_drafts
from shellcamp.factory.synth.methods import BANDS, methods, sector
from shellcamp.factory.synth.solver import Solver, out_of_band
from shellcamp.factory.synth.terminal import MAX_COUNT, Result, begin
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
_STRICT = AuditSettings(strict=True)  # A draft can be written again, so it gets no allowance.


class ToolSynthSettings(Record):
    count: int = 10
    """Families to begin."""
    repairs: int = 3
    """Further drafts of each tier."""
    budget: int | None = None
    tiers: int = len(BANDS)
    bands: tuple[tuple[float, float], ...] = BANDS
    attempts: int = 20
    solver: str = ""
    solver_url: str = ""
    """These two default to the writer's."""


class DraftVerdict(Record):
    reason: str = ""
    """Why the draft is not kept."""
    rate: float | None = None
    scored: int = 0


class TierOutcome(Record):
    task: str
    tier: int
    methods: list[str]
    result: Result
    rate: float | None = None
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    repairs: int = 0
    path: Path | None = None


def _stored(file: Path, shape: type[T]) -> T | None:
    try:
        return shape.model_validate(read_document(file)) if file.exists() else None
    except ValidationError as error:
        raise Corrupt(f"{file}: damaged; delete {file.parent} to write this draft again") from error


@dataclass
class ToolFamily:
    """Draft N of tier T is in OUT/.drafts/ID/N/tT, with its folder, its rollouts and the verdict."""

    out: Path
    index: int
    order: ToolSynthSettings
    lab: ProbeRunner
    writer: StructuredChat
    solver: Solver
    stops: list[str]
    slug: str = "synth"
    parent: tuple[ToolDraft, float] | None = None

    def _name(self, tier: int) -> str:
        return f"{self.slug}_{self.lab.recipe.seed}_{self.index}_t{tier}"

    def _place(self, tier: int, repairs: int) -> Path:
        own = f"synth-{self.lab.recipe.seed}-{self.index:05d}"
        return self.out / DRAFTS / own / str(repairs + 1) / f"t{tier}"

    def _methods(self, tier: int) -> list[str]:
        return methods(self.lab.recipe.seed, self.index, tier)

    def _made(self, tier: int, result: Result, *reasons: str, **more: Any) -> TierOutcome:
        ways = self._methods(tier)
        return TierOutcome(
            task=self._name(tier), tier=tier, methods=ways, result=result, reasons=reasons, **more
        )

    async def grow(self) -> list[TierOutcome]:
        """It ends at the first tier that is not kept, since the next would have no parent."""
        made: list[TierOutcome] = []
        for tier in range(self.order.tiers):
            try:
                made.append(await self._tier(tier))
            except NoAnswer as error:
                made.append(self._made(tier, "unanswered", str(error)))
            except Blocked as error:
                made.append(self._made(tier, "blocked", str(error)))
            except BudgetSpent as error:
                self.stops.append(str(error))
                made.append(self._made(tier, "unfinished"))
            if made[-1].result != "kept":
                break
        return made

    async def _tier(self, tier: int) -> TierOutcome:
        band = self.order.bands[tier]
        if self.parent:
            first = tool_drafts.next_question(*self.parent, tier, self._methods(tier), band)
        else:
            first = tool_drafts.first_question(sector(self.lab.recipe.seed, self.index), band)
        question = first
        for repairs in count():
            place = self._place(tier, repairs)
            draft = _stored(place / "draft.json", ToolDraft) or await self._ask(question, place)
            self.slug = self.slug if tier else draft.slug
            judged = _stored(verdict := place / "verdict.json", DraftVerdict) or await self._judge(
                draft, tier, place
            )
            if not verdict.exists():
                write_document(verdict, judged.model_dump())
            if not judged.reason:
                path = await self._keep(draft, tier, place, judged)
                return self._made(tier, "kept", rate=judged.rate, repairs=repairs, path=path)
            if repairs >= self.order.repairs and not self._place(tier, repairs + 1).exists():
                break
            question = tool_drafts.retry_question(first, draft, judged.reason)
        return self._made(tier, "rejected", judged.reason, rate=judged.rate, repairs=repairs, path=place)

    async def _ask(self, question: str, place: Path) -> ToolDraft:
        """A resumed run does not pay to hear again that there is no answer."""
        silence, asked = place.parent.with_name("unanswered.json"), [self.writer.name, *place.parts[-2:]]
        if silence.exists() and (stored := read_document(silence)).get("asked") == asked:
            raise NoAnswer(str(stored.get("reason")))
        if self.stops and not place.parent.parent.exists():  # What is left goes to families that have begun.
            raise BudgetSpent(self.stops[0])
        parent = self.parent[0] if self.parent else None
        try:
            draft = await self.writer.ask(
                ToolDraft,
                prompt("tool_task"),
                question,
                check=lambda draft: draft.check_differs(parent),
                seed=place.parts[-3:],
            )
        except NoAnswer as error:
            write_document(silence, {"asked": asked, "reason": str(error)})
            raise
        write_document(place / "draft.json", draft.model_dump())
        return draft

    def _metadata(self, draft: ToolDraft, tier: int) -> dict[str, Any]:
        lineage = {"parent": self._name(tier - 1), "difficulty_methods": self._methods(tier)} if tier else {}
        origin = {"source": "shellcamp-synth", "model": self.writer.name}
        return {"description": draft.description, "tier": tier, **lineage, **origin}

    async def _judge(self, draft: ToolDraft, tier: int, place: Path) -> DraftVerdict:
        folder, files = place / self._name(tier), draft.files()
        if not folder.exists():
            if "db.json" not in files:
                try:
                    files["db.json"] = await tool_drafts.generated_db(self.lab, folder, draft.db_script)
                except ValueError as error:
                    return DraftVerdict(reason=str(error))
            tool_drafts.write_folder(folder, files, self._metadata(draft, tier))
        task = _read(folder)
        if task.refusal:
            return DraftVerdict(reason=task.refusal.replace(f"{folder}/", ""))
        audit = await load_or_audit(self.lab, task, _STRICT)
        if audit.status == "blocked":
            raise Blocked(audit.blocked)
        if audit.faults:
            return DraftVerdict(reason="\n".join(audit.reasons))
        scored = await self.solver.scored(task, place / "rollouts")
        rate = sum(rollout.passed for rollout in scored) / len(scored)
        return DraftVerdict(reason=out_of_band(scored, self.order.bands[tier]), rate=rate, scored=len(scored))

    async def _keep(self, draft: ToolDraft, tier: int, place: Path, judged: DraftVerdict) -> Path:
        target = self.out / self._name(tier)
        if not target.exists():
            files = draft.files() | {"db.json": read_text(place / target.name / "db.json")}
            rate = {
                "solver": "tools",
                "model": self.solver.model.name,
                "k": judged.scored,
                "value": judged.rate,
            }
            tool_drafts.write_folder(target, files, self._metadata(draft, tier) | {"pass_rates": [rate]})
        await load_or_audit(self.lab, _read(target), _STRICT)  # Evidence holds for one task.toml alone.
        self.parent = draft, judged.rate or 0
        return target


def _read(folder: Path) -> Task:
    return load_tasks(folder)[0]


class ToolSynthesis(Record):
    path: Path
    tasks: list[TierOutcome]
    counts: dict[str, int]
    tokens: int
    stopped: str | None


def synthesize_tools(
    out: Path,
    recipe: Recipe,
    order: ToolSynthSettings,
    *,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> ToolSynthesis:
    _check(order)
    solving, stops = _solver_recipe(recipe, order), list[str]()

    async def run(lab: ProbeRunner, runner: Runner, budget: Budget) -> list[list[TierOutcome]]:
        async with (
            StructuredChat(recipe.model, recipe.sampling, recipe.seed, budget) as writer,
            StructuredChat(solving.model, solving.sampling, solving.seed, budget) as model,
        ):
            solver = Solver(runner, model, order.attempts)

            async def one(index: int) -> list[TierOutcome]:
                return await ToolFamily(out, index, order, lab, writer, solver, stops).grow()

            return await map_concurrently(range(order.count), one, concurrency, progress, "synth")

    with locked(out), closing(ProbeRunner(recipe)) as lab, closing(Runner(solving)) as runner:
        fixed = {"kind": "tools", "seed": recipe.seed, "model.name": recipe.model.name}
        fixed |= solving.model_dump(mode="json", include={"agent", "sampling"})
        fixed |= order.model_dump(mode="json", include={"bands", "attempts"}) | {"solver": solving.model.name}
        free = order.model_dump(include={"count", "repairs", "budget", "tiers"})
        begin(out, flatten(fixed), free, is_fixed=lambda key: not need_among_agents(solving, key))
        budget = Budget(order.budget, out / DRAFTS / "tokens.json")
        made = [tier for family in asyncio.run(run(lab, runner, budget)) for tier in family]
    counts: Counter[str] = Counter(tier.result for tier in made)
    return ToolSynthesis(
        path=out, tasks=made, counts=counts, tokens=budget.spent, stopped=next(iter(stops), None)
    )


def _check(order: ToolSynthSettings) -> None:
    if not 1 <= order.count <= MAX_COUNT:
        raise InputError(f"--count {order.count}: give from 1 to {MAX_COUNT} families")
    if not 1 <= order.tiers <= len(order.bands):
        raise InputError(f"--tiers {order.tiers}: give from 1 to {len(order.bands)}")
    for tier, (low, high) in enumerate(order.bands[: order.tiers]):
        if not any(low <= passed / order.attempts <= high for passed in range(order.attempts + 1)):
            raise InputError(
                f"tier {tier}'s band of {low:g} to {high:g} holds no rate that -k {order.attempts} can give; "
                "raise -k, or widen the --band"
            )


def _solver_recipe(recipe: Recipe, order: ToolSynthSettings) -> Recipe:
    named = {"name": order.solver or recipe.model.name, "base_url": order.solver_url or recipe.model.base_url}
    agent = recipe.agent_for("tools").model_copy(update={"name": "tools"})
    return recipe.model_copy(
        update={"model": recipe.model.model_copy(update=named), "agent": agent, "ray": None}
    )
