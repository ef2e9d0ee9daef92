"""Refuse a recipe that is unfit for `run` though each of its keys is valid, before any work is done."""

from collections.abc import Iterator
from pathlib import Path

from shellcamp.agents.spec import spec_named, spec_of
from shellcamp.core.errors import InputError
from shellcamp.environments.kind import all_kinds
from shellcamp.evals.identity import stored_settings
from shellcamp.recipe import AgentSettings, Recipe
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.loading import for_teacher, teacher_servers
from shellcamp.rollout.making import make_agents
from shellcamp.store.checkpoints import StageStore, step_of
from shellcamp.store.tracking import require_trackers
from shellcamp.train.losses import check_loss
from shellcamp.train.rewards import TrainingReward
from shellcamp.vllm import checks as vllm

_LEAST_ADAPTER_RATE = 1e-4
"""Learning rates from this one up are usual for an adapter, and too high for whole weights."""
_RATES_FOR_WHOLE_WEIGHTS = {"sft": "1e-5", "distill": "1e-5", "rl": "1e-6"}


def check_recipe(recipe: Recipe) -> None:
    """Refuse a recipe that `run` could not take to its end."""
    if not recipe.model.name:
        raise InputError("the recipe names no model; set model.name")
    if recipe.model.base_url:
        raise InputError("model.base_url: a chat server can be evaluated but not trained; use `eval`")
    _require_folder("model.name", recipe.model.name)
    for key, name in stored_settings(recipe, {"agent", "eval", "distill"}).items():
        names_an_agent = find_setting(key).fields[-1] is AgentSettings.model_fields["name"]
        if names_an_agent and spec_named(name).uses_model is False:
            raise InputError(f"{key} = {name!r} uses no model; use `eval`, or an agent such as 'bash'")
    if recipe.tasks.audit and not (recipe.tasks.train or recipe.tasks.mix):
        raise InputError("tasks.audit selects among tasks.train and tasks.mix; set one of them, or drop it")
    for phase in recipe.phases:
        make_agents(recipe, phase)  # An agent refuses bad settings when it is made.
    if recipe.sft and recipe.sft.demonstrations:
        _check_demonstrations(recipe)
    require_trackers(recipe.tracking)
    if recipe.vllm:
        vllm.check(recipe)
    _check_teacher(recipe)
    TrainingReward(recipe, Path())  # Making it checks the user's reward functions. It writes nothing.
    if not recipe.rl:
        return
    check_loss(recipe.rl, recipe.learner)
    if recipe.sampling.top_p != 1:
        raise InputError(f"sampling.top_p = {recipe.sampling.top_p} would bias RL's ratios; set it to 1")
    if recipe.sampling.temperature == 0:
        raise InputError("sampling.temperature = 0 makes a group's rollouts equal; set it above 0 for RL")
    if recipe.rl.max_groups < recipe.rl.groups:
        raise InputError(f"rl.max_groups = {recipe.rl.max_groups} is below rl.groups; raise it")


def learning_rate_warnings(recipe: Recipe) -> Iterator[str]:
    """Yield a warning for each stage that trains whole weights at an adapter's rate, as the defaults are."""
    if recipe.learner.lora_rank:
        return
    for stage, usual in _RATES_FOR_WHOLE_WEIGHTS.items():
        settings = getattr(recipe, stage)
        if settings and settings.learning_rate >= _LEAST_ADAPTER_RATE:
            yield (
                f"{stage}.learning_rate = {settings.learning_rate:g} suits a LoRA adapter, but "
                f"learner.lora_rank = 0 trains the whole weights; set it to about {usual}"
            )


def check_teacher_exists(recipe: Recipe) -> None:
    """Refuse a teacher whose folder is missing. `check_recipe` does not, since a run may outlive it."""
    model = for_teacher(recipe).model
    if not model.base_url:
        _require_folder("teacher.model.name", model.name)


def work_left_for_teacher(recipe: Recipe, out: Path) -> tuple[bool, bool]:
    """Tell whether the teacher of the run in `out` has yet to attempt tasks, and has yet to score RL's."""
    if not recipe.teacher:
        return False, False
    latest = StageStore(out / "rl").latest()
    next_step = 1 + (step_of(latest) if latest else 0)
    will_attempt = recipe.distill and not StageStore(out / "distill").latest()
    will_score = recipe.rl and next_step <= recipe.rl.steps and recipe.rl.distills_at(next_step)
    return bool(will_attempt), bool(will_score)


def _require_folder(key: str, name: str) -> None:
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1  # A hub name is OWNER/NAME.
    if is_path and not Path(name).expanduser().is_dir():
        raise InputError(f"{key} = {name!r}: no such folder; give a hub name or a folder")


def _check_teacher(recipe: Recipe) -> None:
    """Refuse a teacher that cannot do what the stages ask of it."""
    on_own_servers = teacher_servers(recipe)
    if on_own_servers:
        try:
            vllm.check_servers(on_own_servers)
        except InputError as error:
            raise InputError(f"in [teacher.vllm], {error}") from error
    if not (recipe.rl and recipe.rl.distill):
        return
    if not recipe.teacher:
        raise InputError("[rl.distill] needs a teacher; set teacher.model.name or teacher.hint")
    if for_teacher(recipe).model.base_url:
        raise InputError(
            "[rl.distill] needs the teacher's log-probs of token ids, which a chat server does not give; "
            "name a vLLM server in teacher.vllm.urls in place of teacher.model.base_url, or use [distill]"
        )
    if on_own_servers and recipe.sampling.temperature != 1:
        raise InputError(
            f"sampling.temperature = {recipe.sampling.temperature}, but a teacher on vLLM scores at 1; "
            "set it to 1"
        )


def _check_demonstrations(recipe: Recipe) -> None:
    """Refuse an agent that `sft.demonstrations` would ask to replay tasks' solutions, and that cannot.

    Each kind of task may have another agent, whose `AgentSpec` says what it needs and what it can do.
    """
    for name, kind in all_kinds().items():
        agent = recipe.agent_for(name)
        spec = spec_of(agent)
        fits = spec.needs is None or spec.needs in kind.abilities
        if fits and not kind.on_server and not spec.demonstrate:
            raise InputError(f"the agent {agent.name!r} cannot replay solutions; set sft.data, or drop [sft]")
