"""What the RL benchmarks share: our loop, TRL's settings, and a process for each timing."""

import asyncio
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import shellcamp
from shellcamp.core.task import Task
from shellcamp.rollout.runner import Runner
from shellcamp.store.checkpoints import StageStore
from shellcamp.train.groups import GroupSource
from shellcamp.train.local_policy import follow_locally
from shellcamp.train.order import TaskOrder, WeightedSet
from shellcamp.train.rl import RlLoop
from shellcamp.train.trainer import open_trainer


def train_ours(
    recipe: shellcamp.Recipe,
    tasks: Sequence[Task],
    folder: Path,
    on_step: Callable[[int], object],
    adapter: Path | None = None,
) -> list[dict[str, float]]:
    """Returns each step's metrics. `on_step` is called with 0 once all is loaded, and after each step."""
    stage = Path(tempfile.mkdtemp(dir=folder))

    async def train(runner: Runner) -> None:
        async with open_trainer(recipe, stage) as trainer, follow_locally(recipe, trainer, stage) as policy:
            if adapter:
                await trainer.load(adapter)
            store, sets = StageStore(stage), [WeightedSet(runner.admit(tasks))]
            source = GroupSource(sets, recipe.rl, runner, policy.responder, store.rollouts)
            parts = (source, recipe.rl, recipe.sampling.temperature, trainer, policy, store)
            await RlLoop(*parts, lambda _, step, *__: on_step(step)).run()

    with closing(Runner(recipe)) as runner:
        asyncio.run(train(runner))
    return [json.loads(line) for line in (stage / "metrics.jsonl").read_text().splitlines()]


def tasks_in_order(recipe: shellcamp.Recipe, tasks: Sequence[Task]) -> list[Task]:
    """As our loop meets them, when no group is replaced."""
    order = TaskOrder([WeightedSet(tasks)], recipe.seed)
    return [order.evenly(place) for place in range(recipe.rl.groups * recipe.rl.steps)]


def cpu_peer(
    recipe: shellcamp.Recipe,
    adapter: Path,
    folder: Path,
    rows: list[dict[str, Any]],
    on_step: Callable[[int], object],
    settings: dict[str, Any],
    **options: Any,
) -> list[dict[str, float]]:
    """The same with TRL's GRPOTrainer, which gets `options`. `settings` go to its config."""
    import datasets
    import peft
    import transformers
    import trl

    from shellcamp.engine.devices import choose_dtype

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            on_step(state.global_step)

        on_train_begin = on_step_end

    rollouts = recipe.rl.groups * recipe.rl.group_size
    config = trl.GRPOConfig(
        output_dir=tempfile.mkdtemp(dir=folder),
        max_steps=recipe.rl.steps,
        num_generations=recipe.rl.group_size,
        gradient_accumulation_steps=rollouts // settings["per_device_train_batch_size"],
        temperature=recipe.sampling.temperature,
        learning_rate=recipe.rl.learning_rate,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        beta=0.0,
        activation_checkpointing=False,
        pad_to_multiple_of=None,  # The default pads prompts and replies to 128, on a CPU too.
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        disable_tqdm=True,
        **{"max_completion_length": recipe.sampling.max_tokens} | settings,
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        recipe.model.name, dtype=choose_dtype(recipe.model)
    )
    trainer = trl.GRPOTrainer(
        peft.PeftModel.from_pretrained(base, adapter, is_trainable=True),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[Clock()],
        **options,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [log for log in trainer.state.log_history if "reward" in log]


def alone(name: str, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
    """None if it takes longer than `seconds`."""
    with multiprocessing.get_context("spawn").Pool(1, os.dup2, (2, 1)) as pool:  # Keeps stdout clean.
        try:
            result = pool.apply_async(function, arguments).get(seconds)
        except multiprocessing.TimeoutError:
            print(f"{name}: not done after {seconds:.0f} s", file=sys.stderr)
            return None
    print(f"{name}: {result}", file=sys.stderr)
    return result
