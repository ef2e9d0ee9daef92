"""Rollouts per second of a whole RL step, beside TRL's GRPOTrainer. The method is in docs/results.md.

Both sides start from the quickstart's SFT adapter, meet the same one-turn tasks in the same order,
and are graded in the same sandboxes. Each timing runs alone, in a process of its own.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import shellcamp
from shellcamp.core.protocols import no_progress
from shellcamp.core.records import Key, Message, Task, Turn
from shellcamp.engine.policy import LocalPolicy
from shellcamp.engine.threads import compute
from shellcamp.pipeline.task_sets import prepare_tasks
from shellcamp.rollout.runner import Runner, gather
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.groups import GroupSource
from shellcamp.train.learner import Learner
from shellcamp.train.order import TaskOrder
from shellcamp.train.rl import train_rl
from shellcamp.train.sft import demonstrate, train_sft

GROUPS, GROUP_SIZE = 6, 8
# TRL's settings that change its speed on a CPU and not its result. The fastest is the peer.
PEER_SETTINGS: dict[str, dict[str, Any]] = {
    "micro-batch 4": {"per_device_train_batch_size": 4},
    "micro-batch 2": {"per_device_train_batch_size": 2},
    "micro-batch 16": {"per_device_train_batch_size": 16},
    "continuous batching": {
        "per_device_train_batch_size": 8,
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1},
    },
}


def workload(steps: int) -> shellcamp.Recipe:
    # With max_groups = groups nothing is replaced, so both sides roll out exactly the same tasks.
    rl = {"groups": GROUPS, "max_groups": GROUPS, "group_size": GROUP_SIZE, "loss": "grpo"}
    rl |= {"steps": steps + 1, "checkpoint_every": steps + 2}
    return shellcamp.load_recipe("quickstart", {"agent.max_turns": 1} | {f"rl.{k}": v for k, v in rl.items()})


def one_turn_tasks(runner: Runner, folder: Path) -> list[Task]:
    return [
        task for task in prepare_tasks(runner.recipe, runner, folder).train if task.metadata["turns"] == 1
    ]


def warm_start(folder: Path) -> Path:
    """Without it no rollout would pass, and there would be nothing to learn from."""

    async def train() -> None:
        recipe = shellcamp.load_recipe("quickstart")
        runner, policy = Runner(recipe), await LocalPolicy.load(recipe.model)
        learner = await compute(Learner, policy.model, recipe.learner, recipe.seed)
        tasks = prepare_tasks(recipe, runner, folder / "tasks").train
        shown = await demonstrate(tasks, recipe.sft.demonstrations, runner, policy.model, store)
        await train_sft(shown, recipe.sft, recipe.seed, learner, store, no_progress)

    store = StageStore(folder / "sft")
    asyncio.run(train())
    return store.latest()


def time_ours(folder: Path, adapter: Path, steps: int) -> dict[str, float]:
    recipe, ends = workload(steps), []
    stage = Path(tempfile.mkdtemp(dir=folder))

    async def train() -> None:
        runner, policy, store = Runner(recipe), await LocalPolicy.load(recipe.model), StageStore(stage)
        learner = await compute(Learner, policy.model, recipe.learner, recipe.seed)
        learner.load(adapter)
        tasks = one_turn_tasks(runner, folder / "tasks")
        source = GroupSource(tasks, recipe.rl, runner, policy.responder, store.rollouts)
        arguments = (recipe.rl, recipe.sampling.temperature, learner, policy.sampler, store)
        await train_rl(source, *arguments, lambda _, step, *__: step and ends.append(time.perf_counter()))

    asyncio.run(train())
    logs = [json.loads(line) for line in (stage / "metrics.jsonl").read_text().splitlines()][1:]
    return summary(ends, steps) | {
        "reward": fmean(log["reward"] for log in logs),
        "reply_tokens": fmean(log["sampled_tokens"] / log["rollouts"] for log in logs),
        "flat_share": fmean(log["flat_groups"] / log["groups"] for log in logs),
    }


class Said:
    """Hands one of TRL's completions to the bash agent."""

    native_tools = False

    def __init__(self, text: str) -> None:
        self._text = text

    async def respond(self, request: object) -> Turn:
        return Turn(reply=Message(role="assistant", content=self._text))


def time_peer(folder: Path, adapter: Path, steps: int, settings: dict[str, Any]) -> dict[str, float]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    recipe, ends = workload(steps), []
    order = TaskOrder(one_turn_tasks(Runner(recipe), folder / "tasks"), recipe.seed)
    tasks = [order[place] for place in range(GROUPS * (steps + 1))]
    system = {"role": "system", "content": recipe.agent.system}
    rows = [
        {"prompt": [system, {"role": "user", "content": t.instruction}], "place": n}
        for n, t in enumerate(tasks)
    ]

    def reward(completions: list[Any], place: list[int], **_: Any) -> list[float | None]:
        async def grade() -> list[float | None]:
            runner, store = Runner(recipe), RolloutStore(Path(tempfile.mkdtemp(dir=folder)))
            work = [
                runner.run(tasks[n], Key(task=tasks[n].name, attempt=index), Said(said[0]["content"]), store)
                for index, (said, n) in enumerate(zip(completions, place, strict=True))
            ]
            return [rollout.reward for rollout in await gather(work)]

        return asyncio.run(grade())

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    config = trl.GRPOConfig(
        output_dir=tempfile.mkdtemp(dir=folder),
        max_steps=steps + 1,
        num_generations=GROUP_SIZE,
        gradient_accumulation_steps=GROUPS * GROUP_SIZE // settings["per_device_train_batch_size"],
        max_completion_length=recipe.sampling.max_tokens,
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
        **settings,
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=torch.float32)
    trainer = trl.GRPOTrainer(
        peft.PeftModel.from_pretrained(base, adapter, is_trainable=True),
        reward,
        config,
        datasets.Dataset.from_list(rows),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    logs = [log for log in trainer.state.log_history if "reward" in log][1:]
    return summary(ends, steps) | {
        "reward": fmean(log["reward"] for log in logs),
        "reply_tokens": fmean(log["completions/mean_length"] for log in logs),
        "flat_share": fmean(log["frac_reward_zero_std"] for log in logs),
    }


def summary(ends: list[float], steps: int) -> dict[str, float]:
    """The first step is a warm-up."""
    import torch

    seconds = (ends[steps] - ends[0]) / steps
    return {
        "rollouts_per_second": GROUPS * GROUP_SIZE / seconds,
        "step_seconds": seconds,
        "threads": torch.get_num_threads(),
    }


def alone(name: str, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
    """None if it takes longer than `seconds`."""
    with multiprocessing.get_context("spawn").Pool(1, os.dup2, (2, 1)) as pool:  # Keeps stdout clean.
        try:
            result = pool.apply_async(function, arguments).get(seconds)
        except multiprocessing.TimeoutError:
            result = None
    print(f"{name}: {result or f'not done after {seconds:.0f} s'}", file=sys.stderr)
    return result


def try_peer_settings(folder: Path, adapter: Path) -> dict[str, float | None]:
    """Rollouts per second over one step. A trial that falls far behind the first is given up."""
    rates, patience = {}, None
    for name, settings in PEER_SETTINGS.items():
        started = time.monotonic()
        result = alone(f"trying TRL, {name}", time_peer, folder, adapter, 1, settings, seconds=patience)
        rates[name] = result and result["rollouts_per_second"]
        patience = patience or 1.5 * (time.monotonic() - started)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps on each side")
    parser.add_argument("--adapter", type=Path, help="a quickstart's SFT checkpoint, instead of training one")
    parser.add_argument("--peer-settings", choices=PEER_SETTINGS, help="skip the search for TRL's fastest")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        adapter = options.adapter or alone("SFT", warm_start, folder)
        trials = {} if options.peer_settings else try_peer_settings(folder, adapter)
        fastest = options.peer_settings or max(trials, key=lambda name: trials[name] or 0)
        peer = alone(f"TRL, {fastest}", time_peer, folder, adapter, options.steps, PEER_SETTINGS[fastest])
        ours = alone("shellcamp", time_ours, folder, adapter, options.steps)
    rates = {"ours": ours["rollouts_per_second"], "peer": peer["rollouts_per_second"]}
    ratio = rates["ours"] / rates["peer"]
    if options.json:
        details = {
            "peer_settings": fastest,
            "peer_trials": trials,
            "ours_details": ours,
            "peer_details": peer,
        }
        print(json.dumps(rates | {"ratio": ratio} | details))
    else:
        print(f"rollouts per second: shellcamp {rates['ours']:.2f}, TRL {rates['peer']:.2f}: {ratio:.1f}x")


if __name__ == "__main__":
    main()
