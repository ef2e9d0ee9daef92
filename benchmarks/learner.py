"""The learner on a CPU with default settings: its share of the peak, its memory, and a plain step beside it.

The method is in docs/speed.md.
"""

import argparse
import asyncio
import json
import os
import random
import resource
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers
from limits import attention_flops, layer_weights, peak_flops, seconds

import shellcamp
from shellcamp.core.records import Example
from shellcamp.engine.loading import load_model
from shellcamp.engine.sampler import LocalPolicy
from shellcamp.engine.threads import compute
from shellcamp.recipe import LearnerSettings, ModelSettings, SamplingSettings
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy

GROUP, TURN, RANK = 4, 16, 16


def episodes(length: int, vocabulary: int) -> list[Example]:
    """Return unrelated sequences, in which observations and trained replies take turns."""
    rng = random.Random(0)
    weights = tuple(float(n > 0 and (length - 1 - n) // TURN % 2 == 0) for n in range(length))
    rows = [tuple(rng.choices(range(vocabulary), k=length)) for _ in range(GROUP)]
    return [Example(ids, weights, (0.0,) * length) for ids in rows]


def useful_flops(network: Any, examples: Sequence[Example]) -> float:
    """Count the products, forward and back. A frozen weight has no gradient, so it costs 4 and not 6."""
    adapters = sum(each.numel() for each in network.parameters() if each.requires_grad)
    return sum(
        (4 * layer_weights(network) + 6 * adapters) * len(example.ids)
        + 3 * attention_flops(network, len(example.ids) ** 2 // 2)
        + 4 * network.lm_head.weight.numel() * sum(example.weights)
        for example in examples
    )


def plain_step(name: str, dtype: torch.dtype) -> Callable[[Sequence[Example]], None]:
    config = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    network = peft.get_peft_model(base, config)
    trained = [each for each in network.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)

    def step(examples: Sequence[Example]) -> None:
        ids = torch.tensor([example.ids for example in examples])
        labels = ids.masked_fill(torch.tensor([example.weights for example in examples]) == 0, -100)
        network(input_ids=ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


async def sample_like_rl(policy: LocalPolicy, version: int) -> list[Example]:
    """Draw 16 tokens for each of 32 requests, in groups of eight with a prompt of 128 tokens."""
    await policy.sampler.refresh(version)
    words = "List the files of the folder that were changed last week, with the largest ones first. "
    prompts = [policy.model.chat.tokenizer.encode(f"{n}. {words * 8}")[:128] for n in range(4)] * 8
    draws = (
        policy.sampler.sample(prompt, SamplingSettings(max_tokens=16), stop=(), seed=n)
        for n, prompt in enumerate(prompts)
    )
    return [
        Example((*prompt, *sample.ids), (0.0,) * 128 + (1.0,) * 16, (0.0,) * 128 + sample.logprobs)
        for prompt, sample in zip(prompts, await asyncio.gather(*draws), strict=True)
    ]


async def measure(options: argparse.Namespace) -> dict[str, Any]:
    model = await compute(load_model, ModelSettings(name=options.model, device="cpu", dtype=options.dtype))
    network = model.network
    learner = await compute(Learner, model, LearnerSettings(lora_rank=RANK), 0)
    policy = await compute(LocalPolicy, model, None)
    step = partial(learner.step, loss=cross_entropy, tokens=1, learning_rate=1e-4)
    batch = episodes(options.length, network.config.vocab_size)

    await sample_like_rl(policy, 0)
    ours = await compute(seconds, partial(step, batch), 3)
    gap = (await compute(step, await sample_like_rl(policy, 1)))["logprob_gap"]
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = await compute(peak_flops, network.dtype)
    found = {
        "ours": GROUP * options.length / ours,
        "unit": "tokens per second",
        "dtype": str(network.dtype).removeprefix("torch."),
        "peak_gflops": peak / 1e9,
        "share_of_peak": useful_flops(network, batch) / ours / peak,
        "peak_gb": peak_bytes / 1e9,
        "logprob_gap": gap,
    }
    if options.no_peer:
        return found
    plain = await compute(plain_step, options.model, network.dtype)
    peer = await compute(seconds, partial(plain, batch), 2)
    return found | {"peer": GROUP * options.length / peer, "ratio": peer / ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=shellcamp.load_recipe("families").model.name, help="a dense one")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--length", type=int, default=256, help="of each sequence")
    parser.add_argument("--no-peer", action="store_true", help="the peer needs several times our memory")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.length < TURN:
        parser.error(f"lengths start at {TURN}")
    found = asyncio.run(measure(options))
    if options.json:
        print(json.dumps(found))
        return
    print("{ours:.0f} tokens/s in {dtype}: {share_of_peak:.0%} of {peak_gflops:.0f} GFLOP/s".format(**found))
    print(
        "at most {peak_gb:.1f} GB with the sampler, whose log-prob gap is {logprob_gap:.2g}".format(**found)
    )
    if "peer" in found:
        print("transformers and peft: {peer:.0f} tokens/s, so the ratio is {ratio:.2f}".format(**found))


if __name__ == "__main__":
    main()
