"""Peak memory of one learner step on one long episode, half of it trained. See docs/speed.md.

The model has Qwen3.5's architecture and random weights. Each length runs in a fresh process.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

VOCABULARY, TURN = 248_000, 256
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
}


def save_model(folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    # The episode is made of ids, but a model is not loaded without a tokenizer and a template.
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        [], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template
    )
    tokenizer.save_pretrained(folder)


async def step(folder: Path, length: int, learner: dict[str, Any]) -> dict[str, float]:
    from shellcamp.core.records import Example
    from shellcamp.recipe import Recipe
    from shellcamp.train.losses import dppo
    from shellcamp.train.trainer import open_trainer

    ids = random.Random(0).choices(range(VOCABULARY), k=length)
    weights = [float(position // TURN % 2) for position in range(length)]  # Observations and replies in turn.
    example = Example(tuple(ids), tuple(weights), (-12.4,) * length)
    recipe = Recipe(model={"name": str(folder), "device": "cpu"}, learner=learner)
    async with open_trainer(recipe, folder) as trainer:
        started = time.monotonic()
        loss = partial(dppo.loss, divergence=0.1)
        metrics = await trainer.step([example], loss, tokens=int(sum(weights)), learning_rate=1e-6)
    if metrics["skipped"] or not metrics["grad_norm"]:
        raise SystemExit(f"the step changed nothing: {metrics}")
    return {
        "length": length,
        "trained_tokens": metrics["trained_tokens"],
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "seconds": time.monotonic() - started,
    }


def measure(folder: Path, length: int, learner: dict[str, Any]) -> dict[str, float]:
    if not (folder / "config.json").exists():
        save_model(folder)
    return asyncio.run(step(folder, length, learner))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 16384, 32768, 65536])
    parser.add_argument("--lora-rank", type=int, default=0, help="0 trains every weight")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.lengths) < 2 * TURN or options.lora_rank < 0:
        parser.error(f"lengths start at {2 * TURN}, and ranks at 0")
    learner = {"lora_rank": options.lora_rank, "activation_checkpointing": options.checkpointing}
    runs = []
    with TemporaryDirectory() as folder:
        for length in sorted(set(options.lengths)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs.append(run := pool.submit(measure, Path(folder), length, learner).result())
            line = f"{length} tokens: {run['peak_gb']:.2f} GB, {run['seconds']:.0f} s"
            print(line, file=sys.stderr if options.json else sys.stdout, flush=True)
    # Linear growth keeps this level. Anything quadratic would double it from one length to the next.
    slopes = [(b["peak_gb"] - a["peak_gb"]) * 1e6 / (b["length"] - a["length"]) for a, b in pairwise(runs)]
    ours, logits = runs[-1]["peak_gb"], runs[-1]["length"] * VOCABULARY * 4 / 1e9
    if options.json:
        figures = {"ours": ours, "peer": logits, "ratio": logits / ours}
        unit = "peak GB; the peer is the computed size of the full fp32 logits alone"
        print(json.dumps(figures | {"unit": unit, "runs": runs, "kb_per_added_token": slopes} | learner))
    else:
        print(
            "kB for each added token:", ", ".join(f"{slope:.0f}" for slope in slopes) or "needs two lengths"
        )
        print(f"the full logits alone would take {logits:.0f} GB")


if __name__ == "__main__":
    main()
