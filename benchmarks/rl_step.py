"""Rollouts per second of a whole RL step, beside TRL's GRPOTrainer. The method is in docs/speed.md.

Both sides start from the SFT adapter of `families`, meet the same one-turn tasks in the same order,
and are graded in the same sandboxes. Each timing runs alone, in a process of its own.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from rl_sides import alone, cpu_peer, tasks_in_order, train_ours

import shellcamp
from shellcamp.core.concurrency import gather
from shellcamp.core.records import Key, Message, Turn
from shellcamp.core.task import Task
from shellcamp.rollout.runner import Runner
from shellcamp.runs.task_sets import prepare_tasks
from shellcamp.store.rollouts import RolloutStore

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


def workload(steps: int, model: dict[str, str]) -> shellcamp.Recipe:
    # With max_groups = groups nothing is replaced, so both sides roll out exactly the same tasks.
    rl = {"groups": GROUPS, "max_groups": GROUPS, "group_size": GROUP_SIZE, "loss": "grpo"}
    rl |= {"steps": steps + 1, "checkpoint_every": steps + 2}
    overrides = {f"rl.{key}": value for key, value in rl.items()}
    return shellcamp.load_recipe("families", {"agent.max_turns": 1} | model | overrides)


def one_turn_tasks(recipe: shellcamp.Recipe, folder: Path) -> list[Task]:
    tasks = prepare_tasks(recipe, Runner(recipe), folder / "tasks").train
    return [task for task in tasks if task.metadata["turns"] == 1]


def warm_start(folder: Path, name: str) -> Path | None:
    """Without it no rollout would pass, and there would be nothing to learn from."""
    recipe = shellcamp.load_recipe("families", {"model.name": name, "rl": None, "tasks.generate.held_out": 1})
    return shellcamp.run(recipe, folder / "warm").checkpoint


def time_ours(folder: Path, adapter: Path, recipe: shellcamp.Recipe) -> dict[str, float]:
    ends: list[float] = []
    tasks = one_turn_tasks(recipe, folder)
    logs = train_ours(recipe, tasks, folder, lambda _: ends.append(time.perf_counter()), adapter)[1:]
    return summary(ends) | {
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


def time_peer(
    folder: Path, adapter: Path, recipe: shellcamp.Recipe, settings: dict[str, Any]
) -> dict[str, float]:
    ends: list[float] = []
    tasks = tasks_in_order(recipe, one_turn_tasks(recipe, folder))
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

    logs = cpu_peer(
        recipe,
        adapter,
        folder,
        rows,
        lambda _: ends.append(time.perf_counter()),
        settings,
        reward_funcs=reward,
    )[1:]
    return summary(ends) | {
        "reward": fmean(log["reward"] for log in logs),
        "reply_tokens": fmean(log["completions/mean_length"] for log in logs),
        "flat_share": fmean(log["frac_reward_zero_std"] for log in logs),
    }


def summary(ends: list[float]) -> dict[str, float]:
    """The first step is a warm-up."""
    import torch

    seconds = (ends[-1] - ends[1]) / (len(ends) - 2)
    return {
        "rollouts_per_second": GROUPS * GROUP_SIZE / seconds,
        "step_seconds": seconds,
        "threads": torch.get_num_threads(),
    }


def try_peer_settings(folder: Path, adapter: Path, recipe: shellcamp.Recipe) -> dict[str, float | None]:
    """Rollouts per second over one step. A trial that falls far behind the first is given up."""
    rates, patience = {}, None
    for name, settings in PEER_SETTINGS.items():
        started = time.monotonic()
        result = alone(f"trying TRL, {name}", time_peer, folder, adapter, recipe, settings, seconds=patience)
        rates[name] = result and result["rollouts_per_second"]
        patience = patience or 1.5 * (time.monotonic() - started)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps on each side")
    parser.add_argument("--model", default=shellcamp.load_recipe("families").model.name)
    parser.add_argument("--dtype", default="auto", help="the precision of both sides")
    parser.add_argument("--peer-dtype", help="another precision for TRL")
    parser.add_argument("--adapter", type=Path, help="an SFT checkpoint of families, to save training one")
    parser.add_argument("--peer-settings", choices=PEER_SETTINGS, help="skip the search for TRL's fastest")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    model = {"model.name": options.model, "model.dtype": options.dtype}
    peer_model = model | {"model.dtype": options.peer_dtype or options.dtype}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        adapter = options.adapter or alone("SFT", warm_start, folder, options.model)
        trials = {} if options.peer_settings else try_peer_settings(folder, adapter, workload(1, peer_model))
        fastest = options.peer_settings or max(trials, key=lambda name: trials[name] or 0)
        peer_recipe = workload(options.steps, peer_model)
        peer = alone(f"TRL, {fastest}", time_peer, folder, adapter, peer_recipe, PEER_SETTINGS[fastest])
        ours = alone("shellcamp", time_ours, folder, adapter, workload(options.steps, model))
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
