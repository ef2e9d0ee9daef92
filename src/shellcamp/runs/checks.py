"""What makes a recipe unfit for `run`, though each of its keys is valid."""

from pathlib import Path

from shellcamp.agents.choice import WITHOUT_MODEL, make_agents
from shellcamp.agents.command import OUTSIDE
from shellcamp.core.errors import InputError
from shellcamp.recipe import Recipe
from shellcamp.evals.evaluate import stored_settings
from shellcamp.vllm import checks as vllm
from shellcamp.store.tracking import require_trackers
from shellcamp.train.rewards import TrainingReward


def check_recipe(recipe: Recipe) -> None:
    if not recipe.model.name:
        raise InputError("the recipe names no model; set model.name")
    if recipe.model.name.startswith(("/", ".", "~")) and not Path(recipe.model.name).expanduser().is_dir():
        raise InputError(f"model.name = {recipe.model.name!r}: no such folder; give a hub name or a folder")
    if recipe.model.base_url:
        raise InputError("model.base_url: a chat server can be evaluated but not trained; use `eval`")
    for key, name in stored_settings(recipe, {"agent", "eval"}).items():
        if key.endswith(".name") and name in WITHOUT_MODEL:
            raise InputError(f"{key} = {name!r} uses no model; use `eval`, or an agent such as 'bash'")
    if recipe.tasks.audit and not (recipe.tasks.train or recipe.tasks.mix):
        raise InputError("tasks.audit selects among tasks.train and tasks.mix; set one of them, or drop it")
    for agent in recipe.eval.agents(recipe.agent):
        make_agents(agent)
    if (
        recipe.sft
        and recipe.sft.demonstrations
        and (name := recipe.agent.for_kind("terminal").name) in (*OUTSIDE, "terminus-2")
    ):
        raise InputError(f"the agent {name!r} cannot replay solutions; set sft.data, or drop [sft]")
    require_trackers(recipe.tracking)
    if recipe.vllm:
        vllm.check(recipe)
    TrainingReward(recipe, Path())  # Loads the user's functions, and writes nothing.
    if not recipe.rl:
        return
    if recipe.sampling.top_p != 1:
        raise InputError(f"sampling.top_p = {recipe.sampling.top_p} would bias RL's ratios; set it to 1")
    if recipe.sampling.temperature == 0:
        raise InputError("sampling.temperature = 0 makes a group's rollouts equal; set it above 0 for RL")
    if recipe.rl.max_groups < recipe.rl.groups:
        raise InputError(f"rl.max_groups = {recipe.rl.max_groups} is below rl.groups; raise it")
