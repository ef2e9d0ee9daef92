"""Rollouts per second of an RL step on a GPU, beside TRL's GRPOTrainer. The method is in docs/speed.md.

The weights are random, in the shape of a real model, so only a tokenizer is downloaded. Such a model
solves nothing, so the reward is a hash of the reply, and no sandbox runs on either side.
"""

import argparse
import contextlib
import gc
import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from rl_sides import tasks_in_order, train_ours

import shellcamp
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Message, Rollout
from shellcamp.core.scoring import Score
from shellcamp.core.task import Task
from shellcamp.factory.curriculum.generate import generate_tasks
from shellcamp.recipe import AgentSettings
from shellcamp.tasks.discover import load_tasks

WARM_UP = 2
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {
    "smollm2-135m": ("llama", (30, 576, 1536, 49152), (9, 3, 64)),
    "qwen3-1.7b": ("qwen3", (28, 2048, 6144, 151936), (16, 8, 128)),
}
# TRL's settings that change its speed and not its method. The fastest is the peer.
_PLAIN = {"per_device_train_batch_size": 48, "bf16": False, "pad_to_multiple_of": None, "cudnn": False}
PEER_SETTINGS: dict[str, dict[str, Any]] = {
    "plain": _PLAIN,
    "cudnn": _PLAIN | {"cudnn": True, "pad_to_multiple_of": "auto"},
    "continuous": _PLAIN | {"use_transformers_continuous_batching": True},
    "continuous-graphs": _PLAIN
    | {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1, "use_cuda_graph": True},
    },
}


def hashed(ids: Sequence[int]) -> float:
    return sum(ids) % 101 / 100


def reward(rollout: Rollout) -> float:
    return hashed(rollout.turns[0].sampled_ids)


class OneReply:
    def __init__(self, settings: AgentSettings) -> None:
        self._system = Message(role="system", content=settings.system)

    async def run(self, environment: Environment, model: Model) -> str:
        await model.reply([self._system, Message(role="user", content=environment.instruction)])
        return "replied"


class NoSandbox:
    tools, warnings = (), ()

    def __init__(self, task: Task) -> None:
        self.instruction = task.instruction

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def grade(self) -> list[Score]:
        return [Score(name="reward", value=0)]


def no_sandboxes(recipe: shellcamp.Recipe) -> type[NoSandbox]:
    return NoSandbox


def workload(options: argparse.Namespace, folder: Path) -> tuple[shellcamp.Recipe, list[Task]]:
    """The step of the recipe `families`, on a random model that is saved in `folder`."""
    families = shellcamp.load_recipe("families")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer or families.model.name)
    kind, sizes, heads = SHAPES[options.shape]
    config = transformers.AutoConfig.for_model(
        kind,
        **dict(zip(_SIZES + _HEADS, sizes + heads, strict=True)),
        max_position_embeddings=32768,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype))
    network.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    generate_tasks(folder / "tasks", count=2)
    overrides = {
        "model": {"name": str(folder / "model"), "device": "cuda", "dtype": options.dtype},
        "sampling.max_tokens": options.reply_tokens,
        "agent.name": f"{__name__}:OneReply",
        "rollout.environment": f"{__name__}:no_sandboxes",
        "learner.micro_batch_tokens": options.micro_batch_tokens,
        "rl.reward": f"{__name__}:reward",
        "rl.loss": "grpo",
        "rl.max_groups": families.rl.groups,
        "rl.steps": WARM_UP + options.steps,
        "rl.checkpoint_every": WARM_UP + options.steps + 1,
    }
    return shellcamp.load_recipe("families", overrides), load_tasks(folder / "tasks")


def time_ours(recipe: shellcamp.Recipe, tasks: list[Task], folder: Path) -> dict[str, float]:
    clock = Clock()
    logs = train_ours(recipe, tasks, folder, lambda step: step and clock.on_step_end())[WARM_UP:]
    return clock.summary(recipe) | {
        "reply_tokens": fmean(log["sampled_tokens"] / log["rollouts"] for log in logs),
        **{key: median(log[key] for log in logs) for key in ("rollout_seconds", "learn_seconds")},
        "logprob_gap": fmean(log["logprob_gap"] for log in logs),
    }


def time_peer(recipe: shellcamp.Recipe, tasks: list[Task], folder: Path, name: str) -> dict[str, float]:
    import datasets
    import peft
    import trl

    clock, settings = Clock(), dict(PEER_SETTINGS[name])
    system = {"role": "system", "content": recipe.agent.system}
    rows = [
        {"prompt": [system, {"role": "user", "content": task.instruction}]}
        for task in tasks_in_order(recipe, tasks)
    ]
    torch.backends.cuda.enable_cudnn_sdp(settings.pop("cudnn"))
    try:
        config = trl.GRPOConfig(
            output_dir=tempfile.mkdtemp(dir=folder),
            max_steps=recipe.rl.steps,
            num_generations=recipe.rl.group_size,
            max_completion_length=recipe.sampling.max_tokens,
            temperature=recipe.sampling.temperature,
            learning_rate=recipe.rl.learning_rate,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            beta=0.0,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": recipe.model.dtype},
            save_strategy="no",
            report_to="none",
            logging_steps=1,
            disable_tqdm=True,
            **settings,
        )
        trainer = trl.GRPOTrainer(
            recipe.model.name,
            lambda completion_ids, **_: list(map(hashed, completion_ids)),
            config,
            datasets.Dataset.from_list(rows),
            callbacks=[clock],
            peft_config=peft.LoraConfig(
                r=recipe.learner.lora_rank,
                lora_alpha=recipe.learner.lora_alpha,
                target_modules="all-linear",
                task_type="CAUSAL_LM",
            ),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
    logs = [log for log in trainer.state.log_history if "reward" in log][WARM_UP:]
    return clock.summary(recipe) | {"reply_tokens": fmean(log["completions/mean_length"] for log in logs)}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._ends: list[float] = []
        gc.collect()  # The previous timing's model.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        self._ends.append(time.perf_counter())

    def summary(self, recipe: shellcamp.Recipe) -> dict[str, float]:
        seconds = [end - start for start, end in pairwise(self._ends[WARM_UP - 1 :])]
        return {
            "rollouts_per_second": recipe.rl.groups * recipe.rl.group_size / fmean(seconds),
            "step_seconds": fmean(seconds),
            "fastest_step": min(seconds),
            "slowest_step": max(seconds),
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        }


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--tokenizer", help="a hub name or a folder, instead of SmolLM2's")
    parser.add_argument("--reply-tokens", type=int, default=40)
    parser.add_argument("--micro-batch-tokens", type=int, default=8192, help="shellcamp's")
    parser.add_argument("--steps", type=int, default=5, help="timed steps on each side")
    parser.add_argument("--peer-settings", choices=PEER_SETTINGS, nargs="+", default=list(PEER_SETTINGS))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; rl_step.py is the benchmark for a CPU")
    return options


def main() -> None:
    options, peers = parse(sys.argv[1:]), {}
    with tempfile.TemporaryDirectory() as temporary, contextlib.redirect_stdout(sys.stderr):
        work = (*workload(options, Path(temporary)), Path(temporary))
        for name in options.peer_settings:
            peers[name] = time_peer(*work, name)
            print(f"TRL, {name}: {peers[name]}")
        ours = time_ours(*work)
        print(f"shellcamp: {ours}")
    fastest = max(peers, key=lambda name: peers[name]["rollouts_per_second"])
    rates = {"ours": ours["rollouts_per_second"], "peer": peers[fastest]["rollouts_per_second"]}
    ratio = rates["ours"] / rates["peer"]
    if options.json:
        details = {"peer_settings": fastest, "ours_details": ours, "peer_details": peers}
        print(json.dumps(rates | {"ratio": ratio, "device": torch.cuda.get_device_name()} | details))
    else:
        print(f"rollouts per second: shellcamp {rates['ours']:.2f}, TRL {rates['peer']:.2f}: {ratio:.1f}x")


if __name__ == "__main__":
    main()
