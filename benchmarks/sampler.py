"""The local sampler on a CPU, beside the processor's limits, llama.cpp and vLLM.

Each side reads 32 unrelated prompts, then decodes them all at once, and then decodes one alone. Start-up is
not timed. The method is in docs/speed.md, and docs/scaling-out.md sets vLLM up for a CPU.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from limits import attention_flops, layer_weights, memory_speed, peak_flops

from shellcamp.engine.devices import choose_dtype
from shellcamp.engine.sampler import LocalPolicy
from shellcamp.engine.threads import compute
from shellcamp.models.tokens import Sampler
from shellcamp.recipe import ModelSettings, Recipe, SamplingSettings
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.launch import ServerRequirements
from shellcamp.vllm.sampler import VllmSampler
from shellcamp.vllm.server import servers_for

REQUESTS, PROMPT, REPLY = 32, 64, 32
CORES = len(os.sched_getaffinity(0))
Rates = dict[str, float]
"""Tokens a second in each of the phases `prefill`, `many` and `one`."""


async def time_sampler(sampler: Sampler, rounds: int) -> Rates:
    """Return each phase's best round. Decoding finds its prompts in the cache, and prefill finds none."""
    rng = random.Random(0)

    async def seconds(prompts: list[list[int]], tokens: int) -> float:
        settings, started = SamplingSettings(max_tokens=tokens), time.perf_counter()
        draws = (sampler.sample(each, settings, stop=(), seed=rng.getrandbits(30)) for each in prompts)
        assert all(len(sample.logprobs) == tokens for sample in await asyncio.gather(*draws))
        return time.perf_counter() - started

    await seconds([[token] * 4 for token in range(REQUESTS)], 3)
    rates: list[Rates] = []
    for _ in range(rounds):
        prompts = [rng.choices(range(20, 250), k=PROMPT) for _ in range(REQUESTS)]
        # A further token makes each reply's first step a whole pass, which a cached prompt would be spared.
        rates.append(
            {
                "prefill": REQUESTS * PROMPT / await seconds(prompts, 1),
                "many": REQUESTS * REPLY / await seconds([[*each, 18] for each in prompts], REPLY),
                "one": REPLY / await seconds([[*prompts[0], 19]], REPLY),
            }
        )
    return {phase: max(each[phase] for each in rates) for phase in rates[0]}


def shares_of_limits(network: Any, ours: Rates) -> dict[str, float]:
    """Compare the batched phases with the best matrix product, and one request with the memory's speed."""
    peak, memory = peak_flops(network.dtype), memory_speed()
    body, head = layer_weights(network), network.lm_head.weight.numel()
    # In prefill only a prompt's last token needs the head, and the last layer's MLP and output layer.
    config = network.config
    last_only = head + config.hidden_size * (3 * config.intermediate_size + config.hidden_size)
    prefill = 2 * (body + head - last_only + last_only / PROMPT) + attention_flops(network, PROMPT // 2)
    decoding = 2 * (body + head) + attention_flops(network, PROMPT + REPLY // 2)
    stored_as = network.base_model.layers[0].mlp.down_proj.weight.itemsize
    return {
        "peak_gflops": peak / 1e9,
        "memory_gb_per_second": memory / 1e9,
        "prefill": ours["prefill"] * prefill / peak,
        "many": ours["many"] * decoding / peak,
        "one": ours["one"] * (body * stored_as + head * network.lm_head.weight.itemsize) / memory,
    }


def time_llama_cpp(program: str, gguf: str, rounds: int) -> Rates:
    """Run llama.cpp's own benchmark, which draws no tokens. Its two kinds of attention take turns."""
    rows = []
    for index in range(rounds):
        sizes = [
            "-npp",
            PROMPT,
            "-ntg",
            REPLY,
            "-npl",
            f"1,{REQUESTS}",
            "-c",
            2 * REQUESTS * (PROMPT + REPLY),
        ]
        options = ["-t", CORES, "-fa", ("off", "on")[index % 2], "--output-format", "jsonl"]
        command = [program, "-m", gguf, *map(str, sizes + options)]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        rows += [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    return {
        "prefill": max(row["speed_pp"] for row in rows),
        "many": max(row["speed_tg"] for row in rows if row["pl"] == REQUESTS),
        "one": max(row["speed_tg"] for row in rows if row["pl"] == 1),
    }


async def time_vllm(recipe: Recipe, rounds: int) -> Rates:
    async def nothing(*_: object) -> None:
        pass

    # Left alone, vLLM keeps one core from its workers.
    tuned = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ.update(tuned | {"OMP_NUM_THREADS": str(CORES)} | dict(os.environ))
    logs = Path(tempfile.mkdtemp(prefix="vllm-logs-"))
    print(f"vLLM's log is in {logs} until it has been timed", file=sys.stderr)
    fleet = Fleet(servers_for(recipe, ServerRequirements(recipe.model.name, PROMPT + REPLY + 4), logs))
    try:
        await fleet.start()
        await fleet.publish(WeightUpdate(0, nothing))
        rates = await time_sampler(VllmSampler(fleet), rounds)
    finally:
        await fleet.leave()
        await fleet.close()
    shutil.rmtree(logs)
    return rates


async def measure(options: argparse.Namespace) -> dict[str, Any]:
    model = {"name": options.model, "device": "cpu", "dtype": options.dtype}
    model["dtype"] = choose_dtype(ModelSettings.model_validate(model))
    vllm = {"command": [options.vllm or "vllm"], "arguments": options.arguments}
    recipe = Recipe.model_validate({"model": model, "vllm": vllm})
    policy = await LocalPolicy.load(recipe.model)
    rates = {"shellcamp": await time_sampler(policy.sampler, options.rounds)}
    found = {
        "ours": rates["shellcamp"]["many"],
        "unit": f"tokens per second, decoding {REQUESTS} requests",
        "dtype": str(policy.model.network.dtype).removeprefix("torch."),
        "shares": await compute(shares_of_limits, policy.model.network, rates["shellcamp"]),
        "rates": rates,
    }
    if options.llama_cpp:
        rates["llama.cpp"] = time_llama_cpp(*options.llama_cpp, options.rounds)
    if options.vllm:
        rates["vLLM"] = await time_vllm(recipe, options.rounds)
    if peers := [each["many"] for name, each in rates.items() if name != "shellcamp"]:
        found |= {"peer": max(peers), "ratio": found["ours"] / max(peers)}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a dense one")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--llama-cpp", nargs=2, metavar=("PROGRAM", "GGUF"), help="llama-batched-bench, and the model for it"
    )
    parser.add_argument("--vllm", default=os.environ.get("SHELLCAMP_VLLM"), help="the vllm program")
    parser.add_argument("arguments", nargs="*", help="for vLLM, after --")
    options = parser.parse_args()
    found = asyncio.run(measure(options))
    if options.json:
        print(json.dumps(found))
        return
    print(f"{found['dtype']:12}{'prefill':>10}{f'{REQUESTS} requests':>14}{'one request':>14}")
    for name, rates in found["rates"].items():
        print(f"{name:12}" + "{prefill:10.0f}{many:14.1f}{one:14.1f}".format(**rates))
    print("our share   {prefill:10.0%}{many:14.0%}{one:14.0%}".format(**found["shares"]))
    print("of {peak_gflops:.0f} GFLOP/s, and of {memory_gb_per_second:.0f} GB/s".format(**found["shares"]))


if __name__ == "__main__":
    main()
