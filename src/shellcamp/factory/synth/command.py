"""`tasks synth`."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.batch import each
from shellcamp.factory.lab import Lab
from shellcamp.factory.repair.drafts import DRAFTS, Drafts
from shellcamp.factory.repair.repair import fails_to_build
from shellcamp.factory.repair.revising import Workshop, asked_once, check_agent
from shellcamp.factory.synth.axes import Brief, draw
from shellcamp.factory.synth.writing import IMAGE, check_image, write_draft
from shellcamp.models.budget import Budget, BudgetSpent
from shellcamp.models.writer import Writer
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import flatten
from shellcamp.store.documents import read_document, write_document
from shellcamp.store.folder import ResumableFolder, locked

MAX_COUNT = 100_000
Result = Literal["kept", "rejected", "unanswered", "blocked", "unfinished"]


class Order(Record):
    count: int = 10
    """Drafts to ask for. Fewer are kept."""
    repairs: int = 3
    budget: int | None = None
    axes: dict[str, list[str]] = {}
    base_image: str = IMAGE
    review: bool = True


class Made(Record):
    task: str
    result: Result
    brief: Brief
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    repairs: int = 0
    path: Path | None = None


class Synthesis(Record):
    path: Path
    tasks: list[Made]
    counts: dict[str, int]
    tokens: int
    stopped: str | None
    """Why some tasks are not finished."""


def synthesize(
    out: Path,
    recipe: Recipe,
    order: Order,
    settings: AuditSettings,
    *,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> Synthesis:
    if not 1 <= order.count <= MAX_COUNT:
        raise InputError(f"--count {order.count}: give from 1 to {MAX_COUNT} tasks")
    if order.review:
        check_agent(recipe)
    stops: list[str] = []

    async def one(shop: Workshop, index: int) -> Made:
        drafts, brief = Drafts(out, f"synth-{recipe.seed}-{index:05d}"), draw(recipe.seed, index, order.axes)
        try:
            return await _make(shop, drafts, brief, order.base_image, begin=not stops)
        except BudgetSpent as error:
            stops.append(str(error))
            return Made(task=drafts.target.name, result="unfinished", brief=brief)

    async def run(lab: Lab, budget: Budget) -> list[Made]:
        async with Writer(recipe.model, recipe.sampling, recipe.seed, budget) as writer:
            await check_image(lab, order.base_image)
            shop = Workshop(lab, settings, writer, order.repairs, order.review)
            return await each(range(order.count), partial(one, shop), concurrency, progress, "synth")

    with locked(out), closing(Lab(recipe)) as lab:
        fixed = recipe.model_dump(include={"seed": True, "model": {"name"}}) | settings.stored(lab)
        fixed |= order.model_dump(include={"axes", "base_image", "review"})
        begin(out, flatten(fixed), order.model_dump(include={"count", "repairs", "budget"}))
        budget = Budget(order.budget, out / DRAFTS / "tokens.json")
        made = asyncio.run(run(lab, budget))
    counts: Counter[str] = Counter(each.result for each in made)
    return Synthesis(
        path=out, tasks=made, counts=counts, tokens=budget.spent, stopped=next(iter(stops), None)
    )


async def _make(shop: Workshop, drafts: Drafts, brief: Brief, image: str, *, begin: bool) -> Made:
    assert shop.writer
    made = partial(Made, task=drafts.target.name, brief=brief)
    if not (drafts.revisions or drafts.target.exists()):
        if not (begin or drafts.unanswered(shop.writer.name)):
            return made(result="unfinished")
        ask = partial(write_draft, shop.writer, drafts, brief, image)
        if reason := await asked_once(shop.writer, drafts, ask):
            return made(result="unanswered", reasons=(reason,))
    copy, obstacle = await shop.revise(drafts)
    assert copy
    blocked = copy.audit.status == "blocked" and not fails_to_build(copy.audit)
    return made(
        result="kept" if copy.kept else "blocked" if blocked else "rejected",
        reasons=(*copy.audit.reasons, *filter(None, [obstacle])),
        notes=copy.audit.notes,
        repairs=sum(each.kind == "repaired" for each in copy.revisions),
        path=copy.task.path,
    )


def begin(
    out: Path, fixed: dict[str, Any], free: dict[str, Any], is_fixed: Callable[[str], bool] = lambda key: True
) -> None:
    """Start or resume. What is `free` may change, and is recorded at each start.

    `is_fixed` can exempt those of the `fixed` settings that nothing reads.
    """
    folder = ResumableFolder(out, f"{DRAFTS}/synth.json")
    file, starts = out / folder.record, []
    if folder.has_begun():
        stored = read_document(file)
        old, starts = stored.get("settings", {}), stored.get("starts", [])
        if any(file.parent.glob("synth-*/1")):  # Until there is a draft, everything may change.
            # Another kind of task changes most other settings too, so it is the one to name.
            folder.check_settings(old, fixed, lambda key: key == "kind")
            folder.check_settings(old, fixed, is_fixed)
    start = {"at": datetime.now(UTC).isoformat(timespec="seconds")}
    starts.append(start | free)
    write_document(file, {"settings": fixed, "starts": starts})
