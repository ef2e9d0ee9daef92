"""Tasks that do not resemble each other, and the sets that a run makes of them."""

import random
from pathlib import Path

import shellcamp
from shellcamp.rollout.runner import Runner
from shellcamp.runs.task_sets import prepare_tasks
from tests.support.evaluation import HOST, dotted
from tests.support.tasks import write_task

# In pieces, so that this file carries no canary.
GUID = "-".join(["0a1b2c3d", "0000", "4000", "8000", "00000000abcd"])
CANARY = f"made-up-canary GUID {GUID}"


def prose(seed, count=60):
    """Return made-up words, which no other seed gives."""
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(10**6)}" for _ in range(count))


def task(place, instruction=None, *, start=None, family=None, files=None, **changes):
    """Write a task whose wording and starting files are its own, unless they are given."""
    files = {"environment/start": start or str(place)} | (files or {})
    config = {"metadata": {"family": family}} if family else None
    return write_task(place, instruction=instruction or prose(place), files=files, config=config, **changes)


def recipe(**keys):
    """Return a recipe that trains on the folder `train` and holds out the folder `held`."""
    base = {"model.name": "no/model", "tasks.train": "train", "tasks.held_out": "held", "rl.steps": 1}
    return shellcamp.load_recipe(None, HOST | base | dotted(keys))


def prepared(**keys):
    """Return the task sets that a run of `recipe(**keys)` would use, without building their images."""
    runner = Runner(recipe(**keys))
    try:
        return prepare_tasks(runner.recipe, runner, Path("generated"), build=False)
    finally:
        runner.close()
