"""`run`: check a recipe, then take it through its stages."""

import asyncio
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.plugins import load_object
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.settings import Recipe
from shellcamp.evals.evaluate import stored_settings, task_entries
from shellcamp.pipeline.evaluation import model_identity, require_torch
from shellcamp.pipeline.outcome import Outcome, read_outcome
from shellcamp.pipeline.task_sets import prepare_tasks
from shellcamp.rollout.runner import Runner
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, Manifest, begin, locked, read_manifest

_GENERATED = "generated"


def run(recipe: Recipe, out: str | Path, *, progress: Progress = no_progress) -> Outcome:
    """Evaluate the base, train, evaluate and gate. Called again with the same `out`, it resumes."""
    _check(recipe)
    require_torch()
    out, runner = Path(out), Runner(recipe)
    with closing(runner), locked(out):
        manifest = Manifest(
            kind="run", settings=stored_settings(runner.recipe) | model_identity(recipe.model.name)
        )
        known = read_manifest(out).tasks if (out / MANIFEST).exists() else {}
        unused = _unused_settings(out)
        # Settings first, so that a refused change generates nothing into the folder.
        begin(out, manifest.model_copy(update={"tasks": known}), unused=unused)
        if "" in unused:  # They may stem from other settings.
            shutil.rmtree(out / _GENERATED, ignore_errors=True)
        sets = prepare_tasks(recipe, runner, out / _GENERATED, progress=progress)
        entries = task_entries(sets.train)
        settled = () if "tasks.train" in unused or "" in unused else entries.keys() | known.keys()
        begin(out, manifest.model_copy(update={"tasks": entries}), unused=unused, settled=settled)
        from shellcamp.pipeline.stages import run_stages

        asyncio.run(run_stages(runner, sets, out, progress))
        return read_outcome(out)


def _unused_settings(out: Path) -> tuple[str, ...]:
    """A stage's settings are free until it has a result."""

    def has_scores(stage: str) -> bool:
        return any(each.reward is not None for each in RolloutStore(out / stage / "rollouts"))

    if has_scores("rl"):
        return ()
    unused: tuple[str, ...] = ("rl.", "tasks.dev")
    if StageStore(out / "distill").latest():
        return (*unused, "distill.epochs")
    if has_scores("distill"):
        return unused
    unused += ("distill",)
    if StageStore(out / "sft").latest():
        return (*unused, "sft.epochs")
    unused += ("sft.", "learner.")
    if has_scores("sft"):
        return unused
    return (*unused, "tasks.train", "tasks.mix") if has_scores("eval/base") else ("",)


def plan(recipe: Recipe) -> dict[str, Any]:
    """What a run would do, with its recipe and tasks checked. No model is loaded."""
    _check(recipe)
    with tempfile.TemporaryDirectory() as folder:
        sets = prepare_tasks(recipe, Runner(recipe), Path(folder), build=False)
    return {
        "stages": ["base", *(stage for stage in ("sft", "rl") if getattr(recipe, stage))],
        "tasks": {name: len(getattr(sets, name)) for name in ("train", "held_out", "unseen")},
        "skipped_tasks": sets.skipped,
        "settings": stored_settings(recipe),
    }


def smoke(recipe: Recipe) -> Recipe:
    """The recipe cut down to a short SFT and two RL steps."""
    data = recipe.model_dump()
    data["eval"]["attempts"] = 1
    if recipe.tasks.generate:
        data["tasks"]["generate"] |= {"train": min(recipe.tasks.generate.train, 4), "held_out": 1}
    if recipe.sft:
        # Enough to teach the format, without which RL would have no signal to take a step on.
        data["sft"] |= {
            "epochs": min(recipe.sft.epochs, 3),
            "demonstrations": min(recipe.sft.demonstrations, 40),
        }
    if recipe.rl:
        data["rl"] |= {"steps": 2, "groups": min(recipe.rl.groups, 2)}
    return Recipe.model_validate(data)


def _check(recipe: Recipe) -> None:
    if not recipe.model.name:
        raise InputError("the recipe names no model; set model.name")
    if recipe.model.name.startswith(("/", ".", "~")) and not Path(recipe.model.name).expanduser().is_dir():
        raise InputError(f"model.name = {recipe.model.name!r}: no such folder; give a hub name or a folder")
    if recipe.model.base_url:
        raise InputError("model.base_url: a chat server can be evaluated but not trained; use `eval`")
    if recipe.agent.name in ("oracle", "nop"):
        raise InputError(f"agent.name = {recipe.agent.name!r} uses no model; use `eval`, or the agent 'bash'")
    if not recipe.rl:
        return
    if recipe.sampling.top_p != 1:
        raise InputError(f"sampling.top_p = {recipe.sampling.top_p} would bias RL's ratios; set it to 1")
    if recipe.sampling.temperature == 0:
        raise InputError("sampling.temperature = 0 makes a group's rollouts equal; set it above 0 for RL")
    if recipe.rl.max_groups < recipe.rl.groups:
        raise InputError(f"rl.max_groups = {recipe.rl.max_groups} is below rl.groups; raise it")
    if recipe.rl.reward:
        load_object("rl.reward", recipe.rl.reward)
