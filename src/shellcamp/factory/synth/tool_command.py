"""`tasks synth --kind tools`: many families at once, under one budget."""

import asyncio
from collections import Counter
from contextlib import closing
from pathlib import Path

from shellcamp.agents.keys import need_among_agents
from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record
from shellcamp.factory.batch import each
from shellcamp.factory.lab import Lab
from shellcamp.factory.repair.drafts import DRAFTS
from shellcamp.factory.synth.command import MAX_COUNT, begin
from shellcamp.factory.synth.solving import Solver
from shellcamp.factory.synth.tool_family import Family, MadeTier, ToolOrder
from shellcamp.models.budget import Budget
from shellcamp.models.writer import Writer
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import flatten
from shellcamp.rollout.runner import Runner
from shellcamp.store.folder import locked


class ToolSynthesis(Record):
    path: Path
    tasks: list[MadeTier]
    counts: dict[str, int]
    tokens: int
    stopped: str | None


def synthesize_tools(
    out: Path,
    recipe: Recipe,
    order: ToolOrder,
    *,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> ToolSynthesis:
    _check(order)
    solving, stops = _solver_recipe(recipe, order), list[str]()

    async def run(lab: Lab, runner: Runner, budget: Budget) -> list[list[MadeTier]]:
        async with (
            Writer(recipe.model, recipe.sampling, recipe.seed, budget) as writer,
            Writer(solving.model, solving.sampling, solving.seed, budget) as model,
        ):
            solver = Solver(runner, model, order.attempts)

            async def one(index: int) -> list[MadeTier]:
                return await Family(out, index, order, lab, writer, solver, stops).grow()

            return await each(range(order.count), one, concurrency, progress, "synth")

    with locked(out), closing(Lab(recipe)) as lab, closing(Runner(solving)) as runner:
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


def _check(order: ToolOrder) -> None:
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


def _solver_recipe(recipe: Recipe, order: ToolOrder) -> Recipe:
    named = {"name": order.solver or recipe.model.name, "base_url": order.solver_url or recipe.model.base_url}
    agent = recipe.agent_for("tools").model_copy(update={"name": "tools"})
    return recipe.model_copy(
        update={"model": recipe.model.model_copy(update=named), "agent": agent, "ray": None}
    )
