"""Grow one family of tool tasks, tier by tier."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from shellcamp.core.files import read_text
from shellcamp.core.task import Record, Task
from shellcamp.factory.audit.command import audited
from shellcamp.factory.audit.controls import Blocked
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.lab import Lab
from shellcamp.factory.prompts import prompt
from shellcamp.factory.repair.drafts import DRAFTS
from shellcamp.factory.synth import tool_drafts
from shellcamp.factory.synth.command import Result
from shellcamp.factory.synth.methods import BANDS, methods, sector
from shellcamp.factory.synth.solving import Solver, out_of_band
from shellcamp.factory.synth.tool_drafts import ToolDraft
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.writer import NoAnswer, Writer
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.tasks.discover import load_tasks

T = TypeVar("T", bound=BaseModel)
_STRICT = AuditSettings(strict=True)  # A draft can be written again, so it gets no allowance.


class ToolOrder(Record):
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


class Judged(Record):
    reason: str = ""
    """Why the draft is not kept."""
    rate: float | None = None
    scored: int = 0


class MadeTier(Record):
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
class Family:
    """Draft N of tier T is in OUT/.drafts/ID/N/tT, with its folder, its rollouts and the verdict."""

    out: Path
    index: int
    order: ToolOrder
    lab: Lab
    writer: Writer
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

    def _made(self, tier: int, result: Result, *reasons: str, **more: Any) -> MadeTier:
        ways = self._methods(tier)
        return MadeTier(
            task=self._name(tier), tier=tier, methods=ways, result=result, reasons=reasons, **more
        )

    async def grow(self) -> list[MadeTier]:
        """It ends at the first tier that is not kept, since the next would have no parent."""
        made: list[MadeTier] = []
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

    async def _tier(self, tier: int) -> MadeTier:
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
            judged = _stored(verdict := place / "verdict.json", Judged) or await self._judge(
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

    async def _judge(self, draft: ToolDraft, tier: int, place: Path) -> Judged:
        folder, files = place / self._name(tier), draft.files()
        if not folder.exists():
            if "db.json" not in files:
                try:
                    files["db.json"] = await tool_drafts.generated_db(self.lab, folder, draft.db_script)
                except ValueError as error:
                    return Judged(reason=str(error))
            tool_drafts.write_folder(folder, files, self._metadata(draft, tier))
        task = _read(folder)
        if task.refusal:
            return Judged(reason=task.refusal.replace(f"{folder}/", ""))
        audit = await audited(self.lab, task, _STRICT)
        if audit.status == "blocked":
            raise Blocked(audit.blocked)
        if audit.faults:
            return Judged(reason="\n".join(audit.reasons))
        scored = await self.solver.scored(task, place / "rollouts")
        rate = sum(rollout.passed for rollout in scored) / len(scored)
        return Judged(reason=out_of_band(scored, self.order.bands[tier]), rate=rate, scored=len(scored))

    async def _keep(self, draft: ToolDraft, tier: int, place: Path, judged: Judged) -> Path:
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
        await audited(self.lab, _read(target), _STRICT)  # Evidence holds for one task.toml alone.
        self.parent = draft, judged.rate or 0
        return target


def _read(folder: Path) -> Task:
    return load_tasks(folder)[0]
