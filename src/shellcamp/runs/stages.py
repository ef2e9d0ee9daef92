"""Take a run through its stages: base, SFT, distillation and RL, with an evaluation after each.

All stages share one trainer, which holds the weights, and one policy, which samples from them. Each stage
skips the work that its folder already holds.

The base stage is the model before any training. RL chooses among its checkpoints on the development tasks
(`dev`). Every stage is then scored on the held-out sets, and on `unseen`, which has the task families that
are kept out of training altogether.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from shellcamp.core.errors import ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.core.task import Task
from shellcamp.engine.chat import Chat, load_chat
from shellcamp.evals.contamination import contamination
from shellcamp.evals.identity import EVAL_SECTIONS, model_identity, own_code_digests, stored_settings
from shellcamp.evals.report import Report
from shellcamp.evals.rollouts import roll_out_and_report
from shellcamp.recipe import Recipe, RlSettings
from shellcamp.recipe.loading import for_evaluation, for_teacher
from shellcamp.rollout.runner import Runner
from shellcamp.runs.checks import check_teacher_exists, work_left_for_teacher
from shellcamp.runs.supervised import distill_stage, sft_stage
from shellcamp.runs.task_sets import TaskSets
from shellcamp.store.checkpoints import StageStore, step_of
from shellcamp.store.runs import MANIFEST, held_out_folders, read_manifest
from shellcamp.store.tracking import Track, tracking
from shellcamp.train.groups import GroupSource
from shellcamp.train.local_policy import follow_locally
from shellcamp.train.protocols import Policy, Trainer
from shellcamp.train.rl import RlLoop
from shellcamp.train.teacher import ScoringTeacher, scoring_context, warn_of_another_template
from shellcamp.train.trainer import open_trainer
from shellcamp.vllm.policy import follow_on_vllm

logger = logging.getLogger(__name__)
_MOST_DEV_ERRORS = 0.2
"""A checkpoint gets no score on the development tasks if more than this share of its rollouts are errors."""


async def run_stages(runner: Runner, tasks: TaskSets, out: Path, progress: Progress) -> None:
    """Start the trackers, the trainer and the policy, and run the recipe's stages into `out`.

    The recipe is `runner.recipe`. Trackers are the services, such as TensorBoard, that get the metrics.
    """
    recipe = runner.recipe
    follow, folder = (follow_on_vllm, out / "logs") if recipe.vllm else (follow_locally, out / ".weights")
    # The user may edit their code while the run goes on with what it has loaded.
    names = ("dev", "unseen", *tasks.gated)
    sources = {name: own_code_digests(for_evaluation(recipe, name), EVAL_SECTIONS) for name in names}
    with tracking(recipe.tracking, out, stored_settings(recipe)) as track:
        async with (
            open_trainer(recipe, out / "logs") as trainer,
            follow(recipe, trainer, folder) as policy,
        ):
            await _Stages(runner, tasks, out, progress, track, trainer, policy, sources).run()


def check_models(recipe: Recipe, out: Path) -> None:
    """Refuse a model whose tokenizer does not load, and a teacher that would fail hours into the run.

    A teacher that has done its work may be gone.
    """
    student = load_chat(recipe.model)
    will_attempt, will_score = work_left_for_teacher(recipe, out)
    if will_score or will_attempt:
        check_teacher_exists(recipe)
    if will_score:
        scoring_context(recipe, student)
        warn_of_another_template(recipe, student)
    elif will_attempt and not (model := for_teacher(recipe).model).base_url:
        load_chat(model)


@dataclass(frozen=True)
class _Stages:
    """The stages of one run, with all that they share."""

    runner: Runner
    tasks: TaskSets
    out: Path
    progress: Progress
    track: Track
    trainer: Trainer
    policy: Policy
    sources: Mapping[str, Mapping[str, str]]
    """For each evaluated set by name, what `own_code_digests` gave when the run started."""

    async def run(self) -> None:
        recipe = self.runner.recipe
        await self._evaluate("base", None)
        for name, stage in (("sft", sft_stage), ("distill", distill_stage)):
            if getattr(recipe, name):
                store = self._store(name)
                chat = self._chat
                await stage(
                    recipe, self.tasks, self.runner, chat, self.trainer, self.policy, store, self.progress
                )
                await self.policy.update(0)
                await self._evaluate(name, store.keep_result())
        if recipe.rl:
            await self._evaluate("rl", await self._rl(recipe.rl))

    @cached_property
    def _chat(self) -> Chat:
        return load_chat(self.runner.recipe.model)

    def _store(self, stage: str) -> StageStore:
        return StageStore(self.out / stage, partial(self.track, stage))

    async def _rl(self, settings: RlSettings) -> Path | None:
        """Run RL, and return its best checkpoint. The policy is left with that checkpoint's weights."""
        store = self._store("rl")
        temperature = self.runner.recipe.sampling.temperature
        source = GroupSource(self.tasks.mix, settings, self.runner, self.policy.responder, store.rollouts)

        async def on_dev(checkpoint: Path) -> float | None:
            tasks = [task for task in self.tasks.dev if not task.refusal]
            report = await self._report(tasks, self.out / "dev" / checkpoint.name, checkpoint, "dev")
            # After an outage few rollouts have a score, and their mean could displace the best checkpoint.
            if report.errors > _MOST_DEV_ERRORS * report.attempts:
                logger.warning("%s is not ranked: %d of its rollouts were errors", checkpoint, report.errors)
                return None
            # Errors count as zero, so that a checkpoint gains nothing when its failures turn into errors.
            return report.mean_errors_as_zero

        teacher = None
        if settings.distill:
            teacher = ScoringTeacher(self.runner.recipe, self._chat, self.trainer, store.folder)
        await RlLoop(
            source, settings, temperature, self.trainer, self.policy, store, self.progress, on_dev, teacher
        ).run()
        best = store.keep_result()
        if best and best != store.latest():
            async with self.policy.learning():
                await self.trainer.load(best)
            await self.policy.update(step_of(best))
        return best

    async def _evaluate(self, stage: str, checkpoint: Path | None) -> None:
        """Evaluate the policy on every held-out set. It has the weights of `checkpoint`, or the base's."""
        sets = self.tasks.gated | {"unseen": self.tasks.unseen}
        parents = held_out_folders(self.out, list(self.tasks.gated)) | {"unseen": self.out / "unseen"}
        for name, tasks in sets.items():
            if tasks:
                folder = parents[name] / stage
                _set_aside_if_outdated(folder, checkpoint)
                report = await self._report(tasks, folder, checkpoint, name)
                if report.fault:
                    raise ShellcampError(f"no rollout could be scored: {report.fault}")
                step = step_of(checkpoint) if checkpoint else 0
                self.track(parents[name].name, {"step": step, stage: report.mean})

    async def _report(
        self, tasks: Sequence[Task], folder: Path, checkpoint: Path | None, name: str
    ) -> Report:
        """Evaluate the policy on the set called `name`, with that set's settings.

        The results go into `folder`. `checkpoint` says which weights the policy has, and is None for the
        base.
        """
        recipe = self.runner.recipe
        title = f"{name if name in recipe.eval.sets else folder.parent.name} {folder.name}"
        weights = str(checkpoint) if checkpoint else recipe.model.name
        identity = await asyncio.to_thread(model_identity, weights)
        overlap = await asyncio.to_thread(contamination, tasks, weights)
        runner = self.runner.with_agent(for_evaluation(recipe, name))
        model = nullcontext(self.policy.responder)
        return await roll_out_and_report(
            tasks,
            runner,
            model,
            identity,
            folder,
            self.progress,
            title,
            contamination=overlap,
            sources=self.sources[name],
        )


def _set_aside_if_outdated(folder: Path, checkpoint: Path | None) -> None:
    """Rename the evaluation of an earlier checkpoint, as when a finished run has been given more steps."""
    if checkpoint and (folder / MANIFEST).exists():
        evaluated = Path(read_manifest(folder).settings["model.name"]).name
        if evaluated != checkpoint.name:
            folder.rename(folder.with_name(f"{folder.name}-{evaluated}"))
