"""The learner on a CPU: beside a plain transformers step, as a share of the peak, and with and without trees.

The method is in docs/speed.md.
"""

import argparse
import asyncio
import json
import os
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers

import shellcamp
from shellcamp.core.records import Example
from shellcamp.engine.linear import product
from shellcamp.engine.loading import load_model
from shellcamp.engine.threads import compute
from shellcamp.recipe import LearnerSettings, ModelSettings
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy

GROUP, TURN, PROMPT_SHARE, RANK = 4, 16, 0.04, 16


def episodes(length: int, shared: int, vocabulary: int) -> list[Example]:
    """Observations and replies in turn, after a prompt that the group has in common."""
    rng = random.Random(0)
    prompt = rng.choices(range(vocabulary), k=shared)
    weights = tuple(float(n > shared and (length - 1 - n) // TURN % 2 == 0) for n in range(length))
    rows = [(*prompt, *rng.choices(range(vocabulary), k=length - shared)) for _ in range(GROUP)]
    return [Example(ids, weights, (0.0,) * length) for ids in rows]


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def peak_flops() -> float:
    """The best fp32 matrix product that either of PyTorch's libraries reaches here."""
    squares = [torch.randn(size, size) for size in (1024, 2048)]
    ways = (product, torch.nn.functional.linear)
    return max(2 * len(each) ** 3 / seconds(partial(way, each, each), 5) for each in squares for way in ways)


def useful_flops(network: Any, examples: Sequence[Example]) -> float:
    """Of matrix products, forward and back. A frozen weight has no gradient, so it costs 4 and not 6."""
    config = network.config
    matrices = [each for each in network.base_model.layers.parameters() if each.ndim == 2]
    per_token = sum((6 if each.requires_grad else 4) * each.numel() for each in matrices)
    width = config.num_attention_heads * network.base_model.layers[0].self_attn.head_dim
    return sum(
        per_token * len(example.ids)
        + 6 * config.num_hidden_layers * width * len(example.ids) ** 2
        + 4 * network.lm_head.weight.numel() * sum(example.weights)
        for example in examples
    )


def plain_step(name: str) -> Callable[[Sequence[Example]], None]:
    config = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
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


def our_step(name: str, micro_batch_tokens: int) -> tuple[Any, Callable[[Sequence[Example]], Any]]:
    model = load_model(ModelSettings(name=name, device="cpu"))
    learner = Learner(model, LearnerSettings(lora_rank=RANK, micro_batch_tokens=micro_batch_tokens), 0)
    return model.network, partial(learner.step, loss=cross_entropy, tokens=1, learning_rate=1e-6)


def measure(name: str, length: int, long: int) -> dict[str, Any]:
    network, together = our_step(name, GROUP * max(length, long))
    apart, plain, vocabulary = our_step(name, 1)[1], plain_step(name), network.config.vocab_size
    for step in (together, apart, plain):
        step(episodes(TURN, 0, vocabulary)[:2])
    batch, peak = episodes(length, 0, vocabulary), peak_flops()
    ours, peer = (seconds(partial(step, batch), 2) for step in (together, plain))
    group, metrics = episodes(long, round(PROMPT_SHARE * long), vocabulary), {}
    tree, flat = seconds(lambda: metrics.update(together(group))), seconds(partial(apart, group))
    return {
        "ours": GROUP * length / ours,
        "peer": GROUP * length / peer,
        "ratio": peer / ours,
        "unit": "tokens per second",
        "peak_gflops": peak / 1e9,
        "share_of_peak": useful_flops(network, batch) / ours / peak,
        "peer_share_of_peak": useful_flops(network, batch) / peer / peak,
        "tree_speedup": flat / tree,
        "tree_token_saving": GROUP * (long - 1) / metrics["packed_tokens"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=shellcamp.load_recipe("quickstart").model.name, help="a dense one")
    parser.add_argument("--length", type=int, default=256, help="of the sequences beside the plain step")
    parser.add_argument("--long", type=int, default=1050, help="of the episodes with and without a tree")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.length, options.long) < TURN:
        parser.error(f"lengths start at {TURN}")
    found = asyncio.run(compute(measure, options.model, options.length, options.long))
    if options.json:
        print(json.dumps(found))
        return
    print("tokens per second: shellcamp {ours:.0f}, transformers {peer:.0f}: {ratio:.2f}x".format(**found))
    print("of {peak_gflops:.0f} GFLOP/s: {share_of_peak:.0%} and {peer_share_of_peak:.0%}".format(**found))
    print("a tree: {tree_token_saving:.3f}x fewer tokens, {tree_speedup:.2f}x as fast".format(**found))


if __name__ == "__main__":
    main()
