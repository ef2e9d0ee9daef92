"""Sampled tokens per second: the local sampler, then a real vLLM on the same cores.

Both draw the same number of tokens from the same prompts, all at once, in groups that share a prompt as
RL's do. Start-up is not timed, and no timed prompt is in a cache. docs/vllm.md sets vLLM up for a CPU.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from shellcamp.engine.sampler import LocalPolicy
from shellcamp.models.tokens import Sampler
from shellcamp.recipe import Recipe, SamplingSettings
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.launch import ServerRequirements
from shellcamp.vllm.sampler import VllmSampler
from shellcamp.vllm.server import servers_for

ROUNDS = 2


async def tokens_per_second(sampler: Sampler, options: argparse.Namespace) -> float:
    """The best round, after a short one to warm up."""
    rng, rates = random.Random(0), []
    for length in (4, *[options.tokens] * ROUNDS):
        prompts = [rng.choices(range(20, 250), k=options.prompt) for _ in range(options.groups)]
        settings, started = SamplingSettings(max_tokens=length), time.perf_counter()
        samples = await asyncio.gather(
            *(
                sampler.sample(prompt, settings, stop=(), seed=n, rollout=n)
                for n, prompt in enumerate(prompts * options.group_size)
            )
        )
        assert all(len(sample.ids) == len(sample.logprobs) == length for sample in samples)
        rates.append(len(samples) * length / (time.perf_counter() - started))
    return max(rates[1:])


async def peer(recipe: Recipe, options: argparse.Namespace, logs: Path) -> float:
    async def nothing(*_: object) -> None:
        pass

    # Left alone, vLLM keeps one core from its workers.
    cores = str(len(os.sched_getaffinity(0)))
    tuned = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": cores}
    os.environ.update(tuned | dict(os.environ))
    fleet = Fleet(
        servers_for(recipe, ServerRequirements(options.model, options.prompt + options.tokens + 4), logs)
    )
    try:
        await fleet.start()
        await fleet.publish(WeightUpdate(0, nothing))
        return await tokens_per_second(VllmSampler(fleet), options)
    finally:
        await fleet.leave()
        await fleet.close()


async def measure(options: argparse.Namespace) -> dict[str, object]:
    recipe = Recipe.model_validate(
        {
            "model": {"name": options.model, "device": "cpu"},
            "vllm": {"command": [options.vllm], "arguments": options.arguments or ["--enforce-eager"]},
        }
    )
    ours = await tokens_per_second((await LocalPolicy.load(recipe.model)).sampler, options)
    logs = Path(tempfile.mkdtemp(prefix="vllm-logs-"))
    print(f"vLLM's log is in {logs} until it has been timed", file=sys.stderr)
    theirs = await peer(recipe, options, logs)
    shutil.rmtree(logs)
    return {"ours": ours, "peer": theirs, "ratio": ours / theirs, "unit": "tokens/s"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--vllm", default=os.environ.get("SHELLCAMP_VLLM"), help="the vllm program")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in (("groups", 6), ("group-size", 8), ("prompt", 128), ("tokens", 48)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("arguments", nargs="*", help="for vLLM, after --, in place of --enforce-eager")
    options = parser.parse_args()
    if not options.vllm:
        sys.exit("name the vllm program with --vllm or $SHELLCAMP_VLLM; see docs/vllm.md")
    result = asyncio.run(measure(options))
    line = "ours {ours:.0f} tokens/s, vLLM {peer:.0f} tokens/s: {ratio:.2f}x"
    print(json.dumps(result) if options.json else line.format(**result))


if __name__ == "__main__":
    main()
