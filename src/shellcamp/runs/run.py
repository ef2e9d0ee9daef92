"""Run a recipe: check it, begin or resume its folder, gather its tasks, and take it through its stages.

The stages are SFT, distillation and RL. The folder's manifest records the settings and the training tasks, so
that a resume can refuse a change that would mix old results with new ones. Images can take hours to
build, so every check comes before the first of them.
"""

import asyncio
import logging
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from shellcamp.agents.defaults import with_agent_defaults_if_missing
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Task
from shellcamp.evals.contamination import Prompt, recording_prompts
from shellcamp.evals.identity import model_identity, own_code_digests, stored_settings
from shellcamp.evals.model import require_torch, with_precision
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import for_teacher
from shellcamp.recipe.section import Milestone
from shellcamp.rollout.runner import Runner
from shellcamp.runs.checks import check_recipe, learning_rate_warnings, work_left_for_teacher
from shellcamp.runs.memory import refuse_what_cannot_fit
from shellcamp.runs.outcome import Outcome, read_outcome
from shellcamp.runs.preflight import require_machines
from shellcamp.runs.task_sets import admit_evaluated, check_hint, check_sft_data, prepare_tasks
from shellcamp.runs.unused_keys import need_of
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.folder import TEACHER_WEIGHTS, WEIGHTS, locked
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import (
    GENERATED_TASKS,
    MANIFEST,
    Manifest,
    StoredResults,
    begin,
    read_manifest,
    task_entries,
)

logger = logging.getLogger(__name__)
_TEACHER_NAME = "teacher.model.name"


def run(
    recipe: Recipe, out: str | Path, *, kept_out: Sequence[Task] = (), progress: Progress = no_progress
) -> Outcome:
    """Evaluate the base model, then train and evaluate each stage, and compare it with the one before.

    `out` is the run's folder, and the same `out` resumes. `kept_out` has further tasks that will judge the
    result later. Training leaves out their copies, as it does the copies of the recipe's held-out tasks.
    """
    recipe = with_agent_defaults_if_missing(recipe)
    check_recipe(recipe)
    require_torch()
    out = Path(out)
    recipe = with_precision(recipe, out, has_results=bool(_milestones(out)))
    _check_machines(recipe, out)
    for warning in learning_rate_warnings(recipe):
        logger.warning("%s", warning)
    runner = Runner(recipe)
    with closing(runner), locked(out):
        manifest = Manifest(
            kind="run",
            settings=stored_settings(runner.recipe)
            | model_identity(recipe.model.name)
            | _teacher_identity(recipe, out),
            sources=own_code_digests(recipe),
        )
        stored = read_manifest(out) if (out / MANIFEST).exists() else manifest
        known = stored.tasks
        results = StoredResults(_milestones(out), is_unused=lambda key: bool(need_of(recipe, key, "run")))
        # The settings are checked first, so that a refused change generates nothing into the folder.
        unchanged = {"tasks": known, "sets": stored.sets, "left_out": stored.left_out}
        begin(out, manifest.model_copy(update=unchanged), results)
        if not results.milestones:  # Tasks left by an earlier start may stem from other settings.
            shutil.rmtree(out / GENERATED_TASKS, ignore_errors=True)
        has_trained = Milestone.TRAINING_ROLLOUT in results.milestones
        begun = {entry.digest for entry in known.values()} if has_trained else set()
        sets = prepare_tasks(
            recipe,
            runner,
            out / GENERATED_TASKS,
            build=False,
            kept_out=kept_out,
            begun=begun,
            progress=progress,
        )
        if recipe.sft and recipe.sft.data and not results.depend_on("sft.data"):
            check_sft_data(recipe.sft, sets)  # Bad data must show before hours of evaluation.
        check_hint(recipe, sets)
        # Now that the tasks are known, they are checked against the folder too.
        entries = task_entries(sets.train)
        settled = entries.keys() | known.keys() if has_trained else ()
        found = {"tasks": entries, "sets": tuple(sets.gated), "left_out": dict(sets.left_out)}
        begin(out, manifest.model_copy(update=found), replace(results, tasks=settled))
        with recording_prompts(out) as record:
            for task in sets.train:
                record(Prompt.of_task(task))
        from shellcamp.runs.stages import check_models, run_stages  # This imports torch.

        check_models(recipe, out)
        sets = admit_evaluated(sets, recipe, runner, build=True, progress=progress)
        asyncio.run(run_stages(runner, sets, out, progress))
        return read_outcome(out)


def _check_machines(recipe: Recipe, out: Path) -> None:
    """Refuse a run that its machines cannot hold. A teacher that has done its work needs no room."""
    if not any(work_left_for_teacher(recipe, out)):
        recipe = recipe.model_copy(update={"teacher": None})
    require_machines(recipe)
    refuse_what_cannot_fit(recipe)


def _teacher_identity(recipe: Recipe, out: Path) -> dict[str, str]:
    """Return a digest of the teacher's weights as a setting to store, if the teacher is a folder.

    If that folder is gone, the run in `out` keeps what it has stored, so it knows the teacher on its return.
    """
    if not recipe.teacher or recipe.teacher.is_student:
        return {}
    model = for_teacher(recipe).model
    if identity := model_identity(model.name, local=not model.base_url):
        return {TEACHER_WEIGHTS: identity[WEIGHTS]}
    stored = read_manifest(out).settings if (out / MANIFEST).exists() else {}
    if TEACHER_WEIGHTS not in stored:
        return {}
    # The recipe may name a run, while the stored name is that of a checkpoint in it.
    is_same = Path(stored[_TEACHER_NAME]).expanduser().is_relative_to(Path(model.name).expanduser())
    return {key: stored[key] for key in (_TEACHER_NAME, TEACHER_WEIGHTS)} if is_same else {}


def _milestones(out: Path) -> set[Milestone]:
    """Find how far the run in `out` has come, which decides the settings that may no longer change.

    A later stage's result implies the milestones of all earlier stages.
    """

    def has_scores(stage: str) -> bool:
        return any(rollout.reward is not None for rollout in RolloutStore(out / stage / "rollouts"))

    if has_scores("rl"):
        return set(Milestone)
    if StageStore(out / "distill").latest():
        return set(Milestone) - {Milestone.RL_ROLLOUT}
    if has_scores("distill"):
        return set(Milestone) - {Milestone.RL_ROLLOUT, Milestone.DISTILL_CHECKPOINT}
    reached = set()
    if has_scores("sft"):  # SFT on data alone uses no training task.
        reached.add(Milestone.TRAINING_ROLLOUT)
    if StageStore(out / "sft").latest():
        reached.add(Milestone.TRAINED_WEIGHTS)
    if reached or has_scores("eval/base"):
        reached.add(Milestone.FIRST_RESULT)
    return reached
