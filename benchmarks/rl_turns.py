"""Rollouts per second of RL on six-turn episodes with slow commands, beside TRL's `environment_factory`.

Both sides start from one adapter that calls tools, and run the same commands in the same sandboxes.
Each timing runs alone, in a process of its own. The method is in docs/speed.md.
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from typing import Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import tomli_w
from rl_sides import alone, cpu_peer, tasks_in_order, train_ours

import shellcamp
from shellcamp.core.protocols import no_progress
from shellcamp.core.records import Key, Message, ToolCall
from shellcamp.core.task import Task
from shellcamp.engine.chat import load_chat
from shellcamp.environments.maker import Environments
from shellcamp.models.tokens import ReplayResponder
from shellcamp.rollout.runner import Runner
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.examples import to_examples
from shellcamp.train.losses import cross_entropy
from shellcamp.train.trainer import open_trainer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS, GROUPS, GROUP_SIZE, DEMONSTRATIONS = 6, 2, 8, 40
# The random number parts a group's rollouts after the first turn, as real output would.
JOB = """#!/bin/bash
sleep "$(sed -n "$1p" seconds)"; echo "$1 $2" > last; echo "job $1 wrote $RANDOM$RANDOM bytes"
"""
TEST = f"""#!/bin/bash
if [ "$(cat last)" = "{TURNS} left" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
"""


def workload(folder: Path, steps: int = 1, lag: int = 0) -> shellcamp.Recipe:
    # Flat groups are kept, so both sides roll out exactly the same tasks.
    rl = {"steps": steps, "groups": GROUPS, "group_size": GROUP_SIZE, "flat_groups": "keep", "lag": lag}
    return shellcamp.Recipe.model_validate(
        {
            "model": {"name": str(folder / "model"), "context": 1024, "cache_tokens": 32768},
            "sampling": {"max_tokens": 48},
            "agent": {"system": "Use the shell.", "max_turns": TURNS, "max_format_errors": 1},
            "sandbox": {"images": {"*": "host"}},
            "rollout": {"concurrency": 128},
            "rl": rl | {"loss": "grpo", "learning_rate": 1e-5, "checkpoint_every": steps + 1},
        }
    )


def write_tasks(folder: Path, count: int, *, slow: bool) -> list[Task]:
    """A job takes from 0.1 to 5 s, evenly on a log scale."""
    rng = random.Random(slow)
    environment = {"docker_image": "base", "workdir": "/app", "network_mode": "no-network"}
    for index in range(count):
        contents = {
            "task.toml": tomli_w.dumps({"environment": environment}),
            "instruction.md": f"Batch {rng.randrange(10**6)}: run ./job N SIDE for N from 1 to {TURNS}.",
            "environment/job": JOB,
            "environment/seconds": "".join(f"{slow * 0.1 * 50 ** rng.random():.2f}\n" for _ in range(TURNS)),
            "tests/test.sh": TEST,
        }
        for name, text in contents.items():
            (path := folder / str(index) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)
    return shellcamp.load_tasks(folder)


def warm_start(folder: Path) -> Path:
    """SmolLM2 with a template that has tool calls, and an adapter that runs the jobs on a random side."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen2_5.jinja").read_text()
    tokenizer.save_pretrained(folder / "model")
    transformers.AutoModelForCausalLM.from_pretrained(BASE).save_pretrained(folder / "model")
    recipe, rng = workload(folder), random.Random(0)
    runner, renderer = Runner(recipe), load_chat(recipe.model).renderer

    def call(job: int) -> Message:
        arguments = {"command": f"./job {job} {rng.choice(['left', 'right'])}"}
        return Message(
            role="assistant", tool_calls=(ToolCall(id="call_0", name="bash", arguments=arguments),)
        )

    async def train() -> None:
        async with open_trainer(recipe, folder) as trainer:
            for step, task in enumerate(
                runner.admit(write_tasks(folder / "quick", DEMONSTRATIONS, slow=False))
            ):
                replay = ReplayResponder(renderer, [call(job + 1) for job in range(TURNS)])
                shown = await runner.run(task, Key(task=task.name), replay, RolloutStore(folder / "shown"))
                tokens, rate = sum(turn.tokens for turn in shown.turns), 2e-3 * (1 - step / DEMONSTRATIONS)
                await trainer.step(to_examples(shown, 1), cross_entropy, tokens=tokens, learning_rate=rate)
            await trainer.save(folder / "adapter")

    asyncio.run(train())
    return folder / "adapter"


def time_ours(folder: Path, tasks: list[Task], steps: int, lag: int) -> dict[str, float]:
    recipe, ends = workload(folder, steps, lag), []
    logs = train_ours(recipe, tasks, folder, lambda _: ends.append(time.perf_counter()), folder / "adapter")
    return summary(ends) | {
        "reward": fmean(log["reward"] for log in logs),
        "turns": fmean(log["turns"] / log["rollouts"] for log in logs),
        "reply_tokens": fmean(log["sampled_tokens"] / log["rollouts"] for log in logs),
        "flat_share": fmean(log["flat_groups"] / log["groups"] for log in logs),
    }


def time_peer(folder: Path, tasks: list[Task], steps: int, micro_batch: int) -> dict[str, float]:
    recipe, ends, turns = workload(folder, steps), [], []
    environments = Environments(recipe.sandbox)
    tasks = tasks_in_order(recipe, environments.admit(tasks, build=True, progress=no_progress))

    class Shell:
        def reset(self, place: int, **_: Any) -> None:
            self._live, self._calls = environments(tasks[place]), 0

        async def bash(self, command: str) -> str:
            """Run a command in a live bash shell, and get its output and exit code.

            Args:
                command: The command to run.
            """
            if not self._calls:  # `reset` cannot await, and would start them one at a time.
                await self._live.start()
            self._calls += 1
            result = await self._live.call("bash", {"command": command}, timeout=120)
            return f"{result.output.rstrip()}\n[exit {result.exit_code}]"

        async def _finish(self, last: dict[str, Any]) -> float:
            """TRL would ask for one more reply after running the last call, so that call is run here."""
            for call in last.get("tool_calls") or ():
                await self.bash(str(call["function"].get("arguments", {}).get("command", "")))
            turns.append(self._calls)
            scores = await self._live.grade() if self._calls else ()
            await self._live.close()
            return sum(score.value or 0 for score in scores)

    async def reward(environments: list[Shell], completions: list[Any], **_: Any) -> list[float]:
        pairs = zip(environments, completions, strict=True)
        return await asyncio.gather(*(shell._finish(said[-1]) for shell, said in pairs))

    system = {"role": "system", "content": recipe.agent.system}
    rows = [
        {"prompt": [system, {"role": "user", "content": task.instruction}], "place": place}
        for place, task in enumerate(tasks)
    ]
    settings = {
        "per_device_train_batch_size": micro_batch,
        "max_tool_calling_iterations": TURNS - 1,
        "max_completion_length": 600,
        # As on our side. One reply that ran on would hold up TRL's whole batch.
        "generation_kwargs": {"max_new_tokens": recipe.sampling.max_tokens},
    }
    parts = (recipe, folder / "adapter", folder, rows, lambda _: ends.append(time.perf_counter()), settings)
    logs = cpu_peer(*parts, reward_funcs=reward, environment_factory=Shell)
    return summary(ends) | {
        "reward": fmean(log["reward"] for log in logs),
        "turns": fmean(turns),
        "reply_tokens": fmean(log["completions/mean_length"] for log in logs),
        "flat_share": fmean(log["frac_reward_zero_std"] for log in logs),
    }


def summary(ends: list[float]) -> dict[str, float]:
    """Every step counts, so that rollouts started ahead of their step are paid for too."""
    seconds = (ends[-1] - ends[0]) / (len(ends) - 1)
    return {"rollouts_per_second": GROUPS * GROUP_SIZE / seconds, "step_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--peer-steps", type=int, help="fewer for TRL, whose steps take minutes")
    parser.add_argument("--peer-micro-batch", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder in which the warm start is kept for next time")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        if not (folder / "adapter").exists():
            alone("SFT", warm_start, folder)
        tasks = write_tasks(Path(temporary, "slow"), GROUPS * options.steps, slow=True)
        peer_steps = options.peer_steps or options.steps
        details = {
            "peer_details": alone("TRL", time_peer, folder, tasks, peer_steps, options.peer_micro_batch),
            "lag_0_details": alone("shellcamp, lag 0", time_ours, folder, tasks, options.steps, 0),
            "ours_details": alone("shellcamp, lag 2", time_ours, folder, tasks, options.steps, 2),
        }
    peer, in_step, ours = (each["rollouts_per_second"] for each in details.values())
    if options.json:
        print(
            json.dumps(
                {"ours": ours, "peer": peer, "ratio": ours / peer, "lag_0_ratio": in_step / peer} | details
            )
        )
    else:
        print(f"rollouts per second: shellcamp {ours:.2f}, TRL {peer:.2f}: {ours / peer:.1f}x")
        print(f"with a lag of 0: {in_step:.2f}, {in_step / peer:.1f}x")


if __name__ == "__main__":
    main()
