"""Tokens per second of a learner step on a GPU, beside transformers with the same kernels. See docs/speed.md.

The weights are random, in Qwen3.5-2B's shape, and nothing is downloaded. Both sides take the same step:
cross-entropy on the second half of each episode, with clipping and fused AdamW. What
is trained is held in float32, and the rest is bfloat16.
"""

import argparse
import gc
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")

import peft
import tokenizers
import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3_5 import modeling_qwen3_5

from shellcamp.core.records import Example
from shellcamp.engine.kernels import kernels_error
from shellcamp.engine.loading import load_model
from shellcamp.recipe import LearnerSettings, ModelSettings
from shellcamp.runs.shapes import SHIPPED, Shape
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy

RANKS = {"full": 0, "lora": 32}
LEARNING_RATE = 1e-6
TINY = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 512,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
PEER_SETTINGS = ("two episodes at a time", "plain", "checkpointing", "checkpointing and a loss in chunks")
"""Each needs less memory than the one before. The first that fits is the peer."""
PEER_CHUNK_ROWS = 2048
Step = Callable[[], float]


def sizes(options: argparse.Namespace) -> dict[str, Any]:
    return SHIPPED["Qwen/Qwen3.5-2B"] | (TINY if options.tiny else {})


def save_model(options: argparse.Namespace, folder: Path) -> None:
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes(options), eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(options.device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder)
    # The learner is given ids, but a model's folder needs some tokenizer.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "?": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)


def seconds_of(work: Callable[[], Any], options: argparse.Namespace) -> float:
    wait = torch.cpu.synchronize if options.tiny else torch.cuda.synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def peak_flops(options: argparse.Namespace) -> float:
    """Return the best rate of a large matrix product."""
    side = 256 if options.tiny else 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=options.device)
    return 2 * side**3 / min(seconds_of(lambda: matrix @ matrix.T, options) for _ in range(30))


def model_flops(options: argparse.Namespace, length: int, mode: str) -> float:
    """Count what an episode cannot do without. Recomputation, adapters and the recurrence are left out."""
    shape = Shape(**sizes(options))
    products = (shape.body * length + shape.head * (length // 2)) * (4 if mode == "lora" else 6)
    return products + 6 * shape.attention_layers * shape.num_attention_heads * shape.head_dim * length**2


def episodes(options: argparse.Namespace, length: int) -> list[Example]:
    draw, trained = random.Random(0), length // 2
    weights, vocabulary = (0.0,) * (length - trained) + (1.0,) * trained, range(sizes(options)["vocab_size"])
    return [
        Example(tuple(draw.choices(vocabulary, k=length)), weights, (0.0,) * length)
        for _ in range(max(1, options.step_tokens // length))
    ]


def our_step(options: argparse.Namespace, folder: Path, mode: str, batch: list[Example]) -> Step:
    model = load_model(ModelSettings(name=str(folder), dtype="bfloat16", device=options.device))
    learner = Learner(model, LearnerSettings(lora_rank=RANKS[mode]), 0)
    tokens = len(batch) * (len(batch[0].ids) // 2)
    return lambda: learner.step(batch, cross_entropy, tokens=tokens, learning_rate=LEARNING_RATE)["loss"]


def give_transformers_all_kernels() -> None:
    """transformers finds fla's delta rule by itself. Give it fla's convolution and gated norm too."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    def convolve(hidden: Tensor, weight: Tensor, bias: None = None, activation: str = "", **_: Any) -> Tensor:
        return causal_conv1d(hidden.mT, weight.to(hidden.dtype), activation=activation)[0].mT

    def gated_norm(norm: Any, hidden: Tensor, gate: Tensor) -> Tensor:
        return rms_norm_gated(hidden, gate, norm.weight, None, eps=norm.variance_epsilon)

    modeling_qwen3_5.causal_conv1d_fn = convolve
    modeling_qwen3_5.Qwen3_5RMSNormGated.forward = gated_norm


def peer_step(
    options: argparse.Namespace, folder: Path, mode: str, batch: list[Example], setting: str
) -> Step:
    dtype = torch.bfloat16 if RANKS[mode] else torch.float32
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(options.device)
    if "checkpointing" in setting:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    if RANKS[mode]:
        peft.get_peft_model(
            network, peft.LoraConfig(r=RANKS[mode], lora_alpha=32, target_modules="all-linear")
        )
    trained = [each for each in network.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)

    def summed_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(network.lm_head(hidden).float(), targets, reduction="sum")

    def loss_of(ids: Tensor) -> Tensor:
        count = ids.shape[1] // 2
        hidden = network.model(input_ids=ids, use_cache=False).last_hidden_state[:, -count - 1 : -1]
        hidden, targets = hidden.flatten(0, 1), ids[:, -count:].flatten()
        if "chunks" not in setting:
            return summed_loss(hidden, targets) / count
        chunks = zip(hidden.split(PEER_CHUNK_ROWS), targets.split(PEER_CHUNK_ROWS), strict=True)
        return sum(checkpoint(summed_loss, *chunk, use_reentrant=False) for chunk in chunks) / count

    all_ids = torch.tensor([example.ids for example in batch], device=options.device)

    def step() -> float:
        total = torch.zeros((), device=options.device)
        for ids in all_ids.split(2 if "two" in setting else 1):
            with torch.autocast(options.device, torch.bfloat16):
                loss = loss_of(ids) / len(batch)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return step


def measure(options: argparse.Namespace, make_step: Callable[[], Step]) -> dict[str, Any] | None:
    """Time a side after a step that warms it up. Return None if it runs out of memory."""
    gc.collect()  # This frees the previous side's model.
    if not options.tiny:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        step = make_step()
        first_loss = step()
        seconds = median(seconds_of(step, options) for _ in range(options.steps))
    except torch.OutOfMemoryError:
        return None
    peak_gib = None if options.tiny else torch.cuda.max_memory_allocated() / 2**30
    return {"seconds": seconds, "peak_gib": peak_gib, "first_loss": first_loss}


def compare(options: argparse.Namespace, folder: Path, length: int, mode: str, peak: float) -> dict[str, Any]:
    batch = episodes(options, length)
    sides = {"ours": measure(options, partial(our_step, options, folder, mode, batch))}
    for setting in PEER_SETTINGS:
        sides["peer"] = measure(options, partial(peer_step, options, folder, mode, batch, setting))
        if sides["peer"]:
            break
    result: dict[str, Any] = {"length": length, "mode": mode, "peer_setting": setting}
    for side, found in sides.items():
        result[side] = len(batch) * length / found["seconds"] if found else None
        if found:
            found["share_of_peak"] = len(batch) * model_flops(options, length, mode) / found["seconds"] / peak
        result[f"{side}_details"] = found
    return result | {"ratio": result["ours"] / result["peer"] if all(sides.values()) else None}


def describe(result: dict[str, Any]) -> str:
    lines = [f"{result['length']:,} tokens, {result['mode']}:"]
    for side, name in (("ours", "shellcamp"), ("peer", f"transformers ({result['peer_setting']})")):
        text = "out of memory"
        if found := result[f"{side}_details"]:
            text = f"{result[side]:,.0f} tokens/s, {found['share_of_peak']:.1%} of the peak"
            text += f", {found['peak_gib']:.1f} GiB" if found["peak_gib"] else ""
        lines.append(f"  {name}: {text}")
    return "\n".join(lines)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", help="tokens in an episode; default 8192 65536")
    parser.add_argument("--step-tokens", type=int, help="tokens in a step; default 65536")
    parser.add_argument("--steps", type=int, default=2, help="timed steps on each side")
    parser.add_argument("--modes", choices=RANKS, nargs="+", default=list(RANKS))
    parser.add_argument("--tiny", action="store_true", help="a toy model on the CPU, to check this script")
    parser.add_argument("--json", action="store_true", help="the first length and mode give `ratio`")
    options = parser.parse_args(arguments)
    options.device = "cpu" if options.tiny else "cuda"
    options.lengths = options.lengths or ([128] if options.tiny else [8192, 65536])
    options.step_tokens = options.step_tokens or (256 if options.tiny else 65536)
    if min(options.lengths) < 2 or options.steps < 1:
        parser.error("--lengths must be at least 2, and --steps at least 1")
    if not options.tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --tiny checks the script on a CPU")
    if not options.tiny and kernels_error():
        parser.error(f"install the gpu extra ({kernels_error()})")
    return options


def main() -> None:
    options = parse(sys.argv[1:])
    transformers.logging.disable_progress_bar()
    if not options.tiny:
        give_transformers_all_kernels()
    peak = peak_flops(options)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        save_model(options, Path(folder))
        for length in options.lengths:
            for mode in options.modes:
                results.append(compare(options, Path(folder), length, mode, peak))
                print(describe(results[-1]), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        headline = {key: results[0][key] for key in ("ours", "peer", "ratio")}
        device = "cpu" if options.tiny else torch.cuda.get_device_name()
        print(json.dumps(headline | {"device": device, "peak_flops": peak, "results": results}))


if __name__ == "__main__":
    main()
