"""`run`: check a recipe, then take it through its stages."""

import asyncio
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from shellcamp.agents.defaults import with_agent_defaults
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Task
from shellcamp.evals.command import model_identity, require_torch
from shellcamp.evals.contamination import Prompt, recording_prompts
from shellcamp.evals.evaluate import own_code, stored_settings, task_entries
from shellcamp.recipe import Recipe
from shellcamp.rollout.runner import Runner
from shellcamp.runs.checks import check_recipe
from shellcamp.runs.outcome import Outcome, read_outcome
from shellcamp.runs.task_sets import check_sft_data, prepare_tasks
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, Manifest, begin, locked, read_manifest

_GENERATED = "generated"


def run(
    recipe: Recipe, out: str | Path, *, kept_out: Sequence[Task] = (), progress: Progress = no_progress
) -> Outcome:
    """Evaluate the base, train, evaluate and gate. Called again with the same `out`, it resumes.

    Copies of the tasks of `kept_out` are left out of training, as those of its own held-out tasks are.
    """
    recipe = with_agent_defaults(recipe)  # It may have been built in Python, and not loaded.
    check_recipe(recipe)
    require_torch()
    out, runner = Path(out), Runner(recipe)
    with closing(runner), locked(out):
        manifest = Manifest(
            kind="run",
            settings=stored_settings(runner.recipe) | model_identity(recipe.model.name),
            sources=own_code(recipe),
        )
        stored = read_manifest(out) if (out / MANIFEST).exists() else manifest
        known = stored.tasks
        unused = _unused_settings(out)
        # Settings first, so that a refused change generates nothing into the folder.
        begin(
            out,
            manifest.model_copy(update=stored.model_dump(include={"sets", "left_out"}) | {"tasks": known}),
            unused=unused,
        )
        if "" in unused:  # They may stem from other settings.
            shutil.rmtree(out / _GENERATED, ignore_errors=True)
        has_trained = "tasks.train" not in unused and "" not in unused
        begun = {entry.digest for entry in known.values()} if has_trained else set()
        sets = prepare_tasks(
            recipe, runner, out / _GENERATED, kept_out=kept_out, begun=begun, progress=progress
        )
        if recipe.sft and recipe.sft.data and "sft.data".startswith(unused):
            check_sft_data(recipe.sft, sets)  # Before the base is evaluated, which may take hours.
        entries = task_entries(sets.train)
        settled = entries.keys() | known.keys() if has_trained else ()
        found = {"tasks": entries, "sets": tuple(sets.gated), "left_out": dict(sets.left_out)}
        begin(out, manifest.model_copy(update=found), unused=unused, settled=settled)
        with recording_prompts(out) as record:
            for task in sets.train:
                record(Prompt.of_task(task))
        from shellcamp.runs.stages import run_stages

        asyncio.run(run_stages(runner, sets, out, progress))
        return read_outcome(out)


def _unused_settings(out: Path) -> tuple[str, ...]:
    """A stage's settings are free until it has a result."""

    def has_scores(stage: str) -> bool:
        return any(each.reward is not None for each in RolloutStore(out / stage / "rollouts"))

    if has_scores("rl"):
        return ()
    unused = ["rl.", "reward", "tasks.dev"]
    if StageStore(out / "distill").latest():
        return (*unused, "distill.epochs")
    unused += ["distill"]
    if has_scores("distill"):
        return tuple(unused)
    if not has_scores("sft"):  # No training task was used, whatever data was.
        unused += ["tasks.train", "tasks.mix"]
    if StageStore(out / "sft").latest():
        return (*unused, "sft.epochs")
    return (*unused, "sft.", "learner.") if has_scores("sft") or has_scores("eval/base") else ("",)
