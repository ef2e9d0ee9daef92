"""Whole runs of a tiny model, on tasks that it can learn in seconds."""

import json
import shutil
from pathlib import Path

import tomli_w

import shellcamp
from tests.support.tasks import passes_if, write_task


def write_recipe(model, *, test=None, held_out=12, **sections):
    """Write recipe.toml and its tasks: the instruction `left` wants the file a, and `right` the file b.

    There are `held_out` held-out tasks with each instruction.
    """
    for split, count in (("train", 2), ("held_out", held_out)):
        for index in range(count):
            for side, name in (("left", "a"), ("right", "b")):
                files = {f"environment/{split}{index}": ""}
                check = test or passes_if(f"[ -f {name} ]")
                write_task(
                    f"{split}/{side}{index}", instruction=side, solve=f"touch {name}", test=check, files=files
                )
    recipe = {
        "model": {"name": str(model), "context": 128, "device": "cpu"},
        "sampling": {"max_tokens": 16, "temperature": 0.9},
        "agent": {"system": "", "max_turns": 1},
        "sandbox": {"images": {"*": "host"}},
        "tasks": {"train": "train", "held_out": "held_out"},
        "rl": {"steps": 3, "groups": 2, "group_size": 8, "max_groups": 8, "learning_rate": 2e-3},
    }
    for name, values in sections.items():
        recipe[name] = recipe.get(name, {}) | values
    Path("recipe.toml").write_text(tomli_w.dumps(recipe))


def run(out="out", **overrides):
    """Run recipe.toml with these overrides, and return the outcome."""
    return shellcamp.run(shellcamp.load_recipe("recipe.toml", overrides), out)


def metrics(stage):
    """Return the metrics that a stage has logged, one for each step."""
    return [json.loads(line) for line in Path(stage, "metrics.jsonl").read_text().splitlines()]


def with_long_context(model):
    """Copy a tiny model with a context that is long enough for outside agents' prompts."""
    config = Path(shutil.copytree(model, "long"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 16384}))
    return config.parent.resolve()
