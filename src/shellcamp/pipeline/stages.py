"""The stages of a run, on one model in one process. Each skips what its folder already holds."""

from contextlib import nullcontext
from pathlib import Path

from shellcamp.core.errors import ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.engine.chat import load_chat
from shellcamp.evals.evaluate import evaluate_tasks
from shellcamp.pipeline.evaluation import model_identity
from shellcamp.pipeline.task_sets import TaskSets
from shellcamp.rollout.runner import Runner
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.runs import MANIFEST, read_manifest
from shellcamp.train.groups import GroupSource
from shellcamp.train.local import follow_locally
from shellcamp.train.protocols import Policy, Trainer
from shellcamp.train.rl import train_rl
from shellcamp.train.sft import demonstrate, train_sft
from shellcamp.train.trainer import open_trainer


async def run_stages(runner: Runner, tasks: TaskSets, out: Path, progress: Progress) -> None:
    recipe = runner.recipe
    async with open_trainer(recipe, out / "logs") as trainer, follow_locally(recipe, trainer) as policy:
        await _run_stages(runner, tasks, out, progress, trainer, policy)


async def _run_stages(
    runner: Runner, tasks: TaskSets, out: Path, progress: Progress, trainer: Trainer, policy: Policy
) -> None:
    recipe = runner.recipe

    async def evaluate(stage: str, checkpoint: Path | None = None) -> None:
        identity = model_identity(str(checkpoint) if checkpoint else recipe.model.name)
        for kind, held_out in (("eval", tasks.held_out), ("unseen", tasks.unseen)):
            if held_out:
                folder = out / kind / stage
                _set_aside_if_outdated(folder, checkpoint)
                model = nullcontext(policy.responder)
                report = await evaluate_tasks(
                    held_out, runner, model, identity, folder, progress, f"{kind} {stage}"
                )
                if report.fault:
                    raise ShellcampError(f"no rollout could be scored: {report.fault}")

    await evaluate("base")
    if recipe.sft:
        store = StageStore(out / "sft")
        shown = await demonstrate(
            tasks.train, recipe.sft.demonstrations, runner, load_chat(recipe.model), store
        )
        await train_sft(shown, recipe.sft, recipe.seed, trainer, store, progress)
        await policy.update(0)
        await evaluate("sft", store.keep_latest())
    if recipe.rl:
        store = StageStore(out / "rl")
        source = GroupSource(tasks.train, recipe.rl, runner, policy.responder, store.rollouts)
        await train_rl(source, recipe.rl, recipe.sampling.temperature, trainer, policy, store, progress)
        await evaluate("rl", store.keep_latest())


def _set_aside_if_outdated(folder: Path, checkpoint: Path | None) -> None:
    """When a finished run is given more steps, its old result stays, under its checkpoint's name."""
    if checkpoint and (folder / MANIFEST).exists():
        evaluated = Path(read_manifest(folder).settings["model.name"]).name
        if evaluated != checkpoint.name:
            folder.rename(folder.with_name(f"{folder.name}-{evaluated}"))
