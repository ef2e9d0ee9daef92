"""Tokens per second of a learner step on a GPU, beside a plain transformers step.

The weights are random, in Qwen3.5-2B's shape, and nothing is downloaded. Both sides take the same step:
cross-entropy on the second half of each episode, one episode at a time, with activation checkpointing,
clipping and fused AdamW. What is trained is held in float32, and the rest is bfloat16.
Each timing has a process of its own.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

import peft
import tokenizers
import torch
import transformers

from shellcamp.core.records import Example
from shellcamp.engine.loading import load_model
from shellcamp.recipe import LearnerSettings, ModelSettings
from shellcamp.runs.shapes import SHIPPED, Shape
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy

RANKS = {"lora": 32, "full": 0}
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
Step = Callable[[], float]


def sizes(options: argparse.Namespace) -> dict[str, Any]:
    return SHIPPED["Qwen/Qwen3.5-2B"] | (TINY if options.tiny else {})


def save_model(options: argparse.Namespace) -> dict[str, Any]:
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes(options), eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(options.device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(options.folder)
    # The learner is given ids, but a model's folder needs some tokenizer.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0, "?": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(options.folder)
    name = "cpu" if options.tiny else torch.cuda.get_device_name()
    return {"device": name, "parameters": network.num_parameters(), "peak_flops": peak_flops(options)}


def timed(work: Callable[[], Any], options: argparse.Namespace) -> tuple[float, Any]:
    wait = torch.cpu.synchronize if options.tiny else torch.cuda.synchronize
    wait()
    start, result = time.perf_counter(), work()
    wait()
    return time.perf_counter() - start, result


def peak_flops(options: argparse.Namespace) -> float:
    side = 256 if options.tiny else 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=options.device)
    return 2 * side**3 / min(timed(lambda: matrix @ matrix.T, options)[0] for _ in range(30))


def model_flops(options: argparse.Namespace, lora: bool) -> float:
    """What a step cannot do without. Recomputation, adapters and the recurrence are not counted."""
    shape, length = Shape(**sizes(options)), options.length
    products = (shape.body * length + shape.head * (length // 2)) * (4 if lora else 6)
    attention = 6 * shape.attention_layers * shape.num_attention_heads * shape.head_dim * length**2
    return options.episodes * (products + attention)


def episodes(options: argparse.Namespace) -> list[Example]:
    draw, length, trained = random.Random(0), options.length, options.length // 2
    weights, vocabulary = (0.0,) * (length - trained) + (1.0,) * trained, range(sizes(options)["vocab_size"])
    return [
        Example(tuple(draw.choices(vocabulary, k=length)), weights, (0.0,) * length)
        for _ in range(options.episodes)
    ]


def our_step(options: argparse.Namespace, rank: int, batch: list[Example]) -> Step:
    model = load_model(ModelSettings(name=str(options.folder), dtype="bfloat16", device=options.device))
    settings = LearnerSettings(
        lora_rank=rank, micro_batch_tokens=options.length, activation_checkpointing=True
    )
    learner, tokens = Learner(model, settings, 0), len(batch) * (options.length // 2)
    return lambda: learner.step(batch, cross_entropy, tokens=tokens, learning_rate=LEARNING_RATE)["loss"]


def peer_step(options: argparse.Namespace, rank: int, batch: list[Example]) -> Step:
    dtype = torch.bfloat16 if rank else torch.float32
    network = transformers.AutoModelForCausalLM.from_pretrained(options.folder, dtype=dtype).to(
        options.device
    )
    network.gradient_checkpointing_enable({"use_reentrant": False})
    if rank:
        config = peft.LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        network = peft.get_peft_model(network, config)
    trained = [each for each in network.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)

    def step() -> float:
        total = torch.zeros((), device=options.device)
        for example in batch:
            ids = torch.tensor([example.ids], device=options.device)
            labels = ids.masked_fill(torch.tensor([example.weights], device=options.device) == 0, -100)
            with torch.autocast(options.device, torch.bfloat16):
                loss = network(input_ids=ids, labels=labels, use_cache=False).loss / len(batch)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(total)

    return step


def measure(options: argparse.Namespace, side: str, mode: str) -> dict[str, Any]:
    try:
        step = (our_step if side == "ours" else peer_step)(options, RANKS[mode], episodes(options))
        first_loss = step()  # Also the warm-up.
        seconds = median(timed(step, options)[0] for _ in range(options.steps))
    except torch.OutOfMemoryError:
        return {"out_of_memory": True, "tokens_per_second": None}
    return {
        "out_of_memory": False,
        "tokens_per_second": options.episodes * options.length / seconds,
        "flops": model_flops(options, mode == "lora") / seconds,
        "peak_gib": None if options.tiny else torch.cuda.max_memory_allocated() / 2**30,
        "first_loss": first_loss,
    }


def in_new_process(folder: str, *job: str) -> dict[str, Any]:
    command = [sys.executable, __file__, *sys.argv[1:], "--folder", folder, "--job", *job]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(job)}: failed with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(folder: str, mode: str, peak: float) -> dict[str, Any]:
    sides = {side: in_new_process(folder, side, mode) for side in ("ours", "peer")}
    for side, found in sides.items():
        text = "out of memory"
        if not found["out_of_memory"]:
            found["utilisation"] = found["flops"] / peak
            text = f"{found['tokens_per_second']:,.0f} tokens/s, {found['utilisation']:.1%} of peak FLOP/s"
            text += f", {found['peak_gib']:.1f} GiB" if found["peak_gib"] else ""
        print(f"{mode}, {'shellcamp' if side == 'ours' else 'transformers'}: {text}")
    ours, peer = (found["tokens_per_second"] for found in sides.values())
    details = {f"{side}_details": found for side, found in sides.items()}
    return {"ours": ours, "peer": peer, "ratio": ours / peer if ours and peer else None} | details


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, help="tokens in an episode; default 8192")
    parser.add_argument("--episodes", type=int, default=4, help="in a step")
    parser.add_argument("--steps", type=int, default=3, help="timed steps on each side")
    parser.add_argument(
        "--modes", choices=RANKS, nargs="+", default=list(RANKS), help="the first gives `ratio`"
    )
    parser.add_argument("--tiny", action="store_true", help="a toy model on the CPU, to check this script")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.device = "cpu" if options.tiny else "cuda"
    if options.length is None:
        options.length = 128 if options.tiny else 8192
    if min(options.length - 1, options.episodes, options.steps) < 1:
        parser.error("--length must be at least 2, and --episodes and --steps at least 1")
    if not options.tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --tiny checks the script on a CPU")
    return options


def main() -> None:
    options = parse()
    if options.job:
        transformers.logging.disable_progress_bar()
        print(json.dumps(save_model(options) if options.job == ["model"] else measure(options, *options.job)))
        return
    lines = sys.stderr if options.json else sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(lines):
        facts = in_new_process(folder, "model")
        modes = {mode: compare(folder, mode, facts["peak_flops"]) for mode in options.modes}
    if options.json:
        headline = {key: modes[options.modes[0]][key] for key in ("ours", "peer", "ratio")}
        print(json.dumps(headline | facts | {"length": options.length, "episodes": options.episodes} | modes))


if __name__ == "__main__":
    main()
