"""`eval`: tasks, an agent and a model, named by a recipe."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path

from shellcamp.agents.defaults import with_agent_defaults_if_missing
from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.extras import require_extra
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Task
from shellcamp.evals.chat_server import chat_responder
from shellcamp.evals.contamination import contamination
from shellcamp.evals.evaluate import EVAL_SECTIONS, evaluate_tasks, evaluation_settings, own_code
from shellcamp.evals.report import Report
from shellcamp.models.budget import Budget, BudgetedResponder
from shellcamp.models.recorder import Responder
from shellcamp.recipe import AgentSettings, ModelSettings, Recipe
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.loading import for_evaluation, set_named_by
from shellcamp.rollout.runner import Runner
from shellcamp.store.folder import WEIGHTS
from shellcamp.store.lineage import weights_digest
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, read_manifest
from shellcamp.tasks.discover import load_set
from shellcamp.tasks.selection import choose
from shellcamp.tasks.split import hold_out
from shellcamp.vllm.checks import check_servers


def evaluate(
    tasks: str | Path,
    recipe: Recipe,
    out: str | Path | None = None,
    *,
    held_out: bool = False,
    budget: int | None = None,
    progress: Progress = no_progress,
) -> Report:
    """Evaluate the recipe's agent and model on `tasks`. Called again in the same way, it resumes.

    With `held_out`, only on the families that `tasks.held_out_share` keeps from training.
    `budget` limits the tokens of prompts and replies over all resumes. Rollouts that it cannot pay
    for are left unfinished.
    """
    recipe = for_evaluation(with_agent_defaults_if_missing(recipe), set_named_by(recipe, tasks))
    if spec_of(recipe.agent).uses_model is False:  # Such an agent takes every kind of task.
        agent = recipe.agent.model_copy(update={"kinds": {}})
        recipe = recipe.model_copy(update={"agent": agent, "model": ModelSettings(), "vllm": None})
    if not recipe.agent.kinds:  # Then this can be told before a benchmark is fetched.
        _require_model(recipe.model, recipe.agent)
    if budget is not None and not recipe.model.name:
        raise InputError(f"--budget {budget}: limits a model's tokens, and no model is used; remove it")
    if recipe.vllm:
        if recipe.model.base_url:
            raise InputError("model.base_url names a chat server, and [vllm] samples by tokens; remove one")
        check_servers(recipe.vllm)
    with closing(Runner(recipe)) as runner:
        chosen = chosen_tasks(tasks, recipe, held_out)
        for kind in dict.fromkeys(task.kind for task in chosen):
            _require_model(recipe.model, recipe.agent_for(kind))
        admitted = runner.admit(chosen, progress=progress)
        identity = model_identity(recipe.model.name, local=not recipe.model.base_url)
        folder = Path(out) if out else default_folder(Path(tasks), admitted, runner.recipe, identity)
        trained = contamination(admitted, identity.get("model.name", recipe.model.name), recipe)
        model = _open_model(recipe, folder) if budget is None else _open_budgeted(recipe, folder, budget)
        return asyncio.run(
            evaluate_tasks(admitted, runner, model, identity, folder, progress, contamination=trained)
        )


def _require_model(model: ModelSettings, agent: AgentSettings) -> None:
    if not model.name and (spec_of(agent).uses_model or model.base_url):
        raise InputError(f"agent {agent.name!r} needs a model; pass --model")


def require_finished(report: Report, budget: int | None = None) -> None:
    """Raise ShellcampError if the budget left rollouts unfinished, or if no rollout could be scored."""
    if budget and report.unfinished:
        raise ShellcampError(
            f"{budget} tokens do not pay for the {report.unfinished} rollouts that are left; "
            "raise --budget to go on"
        )
    if report.fault:
        raise ShellcampError(f"no rollout could be scored: {report.fault}")


def chosen_tasks(source: str | Path, recipe: Recipe, held_out: bool) -> list[Task]:
    share = recipe.tasks.held_out_share
    if held_out and not share:
        raise InputError("--held-out needs a share; give --recipe, or --set tasks.held_out_share=0.1")
    tasks = load_set(source, recipe.tasks.openenv, "train" if held_out else "held_out")
    tasks = hold_out(tasks, share, source)[1] if held_out else tasks
    return choose(tasks, recipe.selection, source)


def default_folder(source: Path, tasks: Sequence[Task], recipe: Recipe, identity: dict[str, str]) -> Path:
    """Name a folder by all that would mix results, so the same evaluation resumes and another never clashes.

    Settings at their defaults are left out, so that a new key of the recipe renames no folder.
    """
    defaults = evaluation_settings(Recipe())
    fixed = {
        key: value
        for key, value in (evaluation_settings(recipe) | identity).items()
        # The address counts too, since two servers may give one name to different models.
        if (find_setting(key).is_fixed() or key == "model.base_url") and (key, value) not in defaults.items()
    }
    digest = hashlib.sha256(repr((sorted(fixed.items()), [(t.name, t.digest) for t in tasks])).encode())
    name = re.sub(r"[^\w.-]+", "-", f"{source.resolve().name}-{recipe.agent.name}")
    folder = Path("runs", f"eval-{name[:80]}-{digest.hexdigest()[:8]}")
    sources = own_code(recipe, EVAL_SECTIONS)
    if (folder / MANIFEST).exists() and read_manifest(folder).sources not in ({}, sources):
        # The user's code was edited, and each version of it gets a folder of its own.
        digest.update(repr(sorted(sources.items())).encode())
        return folder.with_name(f"{folder.name}-{digest.hexdigest()[:8]}")
    return folder


def model_identity(name: str, *, local: bool = True) -> dict[str, str]:
    """A folder is known by its weights, so new ones in the same place cannot mix with old results."""
    folder = Path(name).expanduser()
    if not (local and name and folder.is_dir()):
        return {}
    return {"model.name": str(folder.resolve()), WEIGHTS: weights_digest(folder)}


def require_torch() -> None:
    require_extra("train", "a local model", "torch", "transformers", "peft")


@asynccontextmanager
async def _open_budgeted(recipe: Recipe, folder: Path, limit: int) -> AsyncIterator[Responder]:
    budget = Budget(limit, folder / "budget.json")
    # An earlier start without a budget kept no count, but its turns have theirs.
    turns = (turn for rollout in RolloutStore(folder / "rollouts") for turn in rollout.turns)
    budget.spent = max(budget.spent, sum(turn.prompt_tokens + turn.tokens for turn in turns))
    async with _open_model(recipe, folder) as responder:
        assert responder
        yield BudgetedResponder(responder, budget)


@asynccontextmanager
async def _open_model(recipe: Recipe, folder: Path) -> AsyncIterator[Responder | None]:
    settings = recipe.model
    if settings.base_url:
        client = chat_responder(settings, recipe.agent, trained=recipe.trains)
        try:
            yield client
        finally:
            await client.close()
    elif settings.name and recipe.vllm:
        require_torch()
        from shellcamp.vllm.policy import serve_on_vllm

        async with serve_on_vllm(recipe, folder / "logs") as responder:
            yield responder
    elif settings.name:
        require_torch()
        from shellcamp.engine.policy import LocalPolicy

        yield (await LocalPolicy.load(settings)).responder
    else:
        yield None
