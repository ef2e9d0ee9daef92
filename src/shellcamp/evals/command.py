"""The command `eval`: choose the tasks, the model and the folder that a recipe and the options name.

`rollouts.py` then does the work. A run sets its evaluations up by itself, and calls that module directly.
"""

import asyncio
from contextlib import closing
from pathlib import Path

from shellcamp.agents.defaults import with_agent_defaults_if_missing
from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Task
from shellcamp.evals.contamination import contamination
from shellcamp.evals.identity import (
    default_folder,
    model_identity,
)
from shellcamp.evals.model import open_budgeted_model, open_model, with_precision
from shellcamp.evals.report import Report
from shellcamp.evals.rollouts import roll_out_and_report
from shellcamp.recipe import AgentSettings, ModelSettings, Recipe
from shellcamp.recipe.loading import for_evaluation, set_named_by
from shellcamp.rollout.runner import Runner
from shellcamp.store.rollouts import RolloutStore
from shellcamp.tasks.discover import load_set
from shellcamp.tasks.selection import choose
from shellcamp.tasks.split import hold_out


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

    `tasks` is a task, a folder of tasks, a file of questions, or a benchmark as `name@version`. `out` is the
    folder for the results, by default below runs/.

    With `held_out`, only the families that `tasks.held_out_share` keeps from training are evaluated.
    `budget` limits the tokens of prompts and replies over all resumes. Rollouts that it cannot pay
    for are left unfinished.
    """
    recipe = for_evaluation(with_agent_defaults_if_missing(recipe), set_named_by(recipe, tasks))
    if spec_of(recipe.agent).uses_model is False:  # Such an agent takes every kind of task.
        agent = recipe.agent.model_copy(update={"kinds": {}})
        recipe = recipe.model_copy(update={"agent": agent, "model": ModelSettings(), "vllm": None})
    if not recipe.agent.kinds:  # One agent takes all tasks, so check it before any is fetched.
        _require_model(recipe.model, recipe.agent)
    if budget is not None and not recipe.model.name:
        raise InputError(f"--budget {budget}: limits a model's tokens, and no model is used; remove it")
    if recipe.vllm:
        if recipe.model.base_url:
            raise InputError("model.base_url names a chat server, and [vllm] samples by tokens; remove one")
        from shellcamp.vllm.checks import check_servers  # httpx is slow to import.

        check_servers(recipe.vllm)
    with closing(Runner(recipe)) as runner:
        chosen = chosen_tasks(tasks, recipe, held_out)
        for kind in dict.fromkeys(task.kind for task in chosen):
            _require_model(recipe.model, recipe.agent_for(kind))
        admitted = runner.admit(chosen, progress=progress)
        identity = model_identity(recipe.model.name, local=not recipe.model.base_url)
        folder = Path(out) if out else default_folder(Path(tasks), admitted, runner.recipe, identity)
        overlap = contamination(admitted, identity.get("model.name", recipe.model.name), recipe)
        has_results = any(row.reward is not None for row in RolloutStore(folder / "rollouts").rows())
        recipe = with_precision(recipe, folder, has_results=has_results)
        identity |= {"model.dtype": recipe.model.dtype}
        model = open_model(recipe, folder) if budget is None else open_budgeted_model(recipe, folder, budget)
        return asyncio.run(
            roll_out_and_report(
                admitted, runner, model, identity, folder, progress, contamination=overlap, task_source=tasks
            )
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
    """Read the tasks that `evaluate` would run, given the same arguments."""
    share = recipe.tasks.held_out_share
    if held_out and not share:
        raise InputError("--held-out needs a share; give --recipe, or --set tasks.held_out_share=0.1")
    tasks = load_set(source, recipe.tasks.openenv, "train" if held_out else "held_out")
    if held_out:
        _, tasks = hold_out(tasks, share, source)
    return choose(tasks, recipe.selection, source)
