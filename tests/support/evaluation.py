"""Evaluate tasks in this process, and read back what was stored."""

import asyncio
from contextlib import contextmanager
from pathlib import Path

import pytest

import shellcamp
from shellcamp.sandbox.backend import open_cache
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.rewards import TrainingReward
from tests.support.tasks import BLANK_TASK, write_task

HOST = {"sandbox.images": {"*": "host"}}


def dotted(settings):
    """Turn keyword names such as `agent__name` into recipe keys such as `agent.name`."""
    return {key.replace("__", "."): value for key, value in settings.items()}


def unused_out():
    """Return the name of a folder that holds no results yet: out, out1, out2 and so on."""
    return f"out{len(list(Path().glob('out*'))) or ''}"


def evaluate(tasks, agent="oracle", out="out", **settings):
    """Evaluate an agent, by default on the host's programs. In a setting's name, `__` stands for a dot."""
    overrides = HOST | {"agent.name": agent} | dotted(settings)
    return shellcamp.evaluate(tasks, shellcamp.load_recipe(None, overrides), out)


def grade(agent="oracle", on=None, **task):
    """Write a task, run it once, and return the rollout. `on` holds settings, such as a back end's."""
    out = unused_out()
    evaluate(write_task("t", **task), agent, out, **on or {})
    (rollout,) = stored(out)
    return rollout


@contextmanager
def private_cache(folder):
    """Keep shellcamp's cache in a folder, and remove its images when the block ends."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHELLCAMP_CACHE", str(folder))
        yield
        open_cache().builders["native"].tidy()
        # An ordinary user cannot just delete the layers.
        native = [entry.image.id for entry in open_cache().entries() if entry.backend == "native"]
        for image in dict.fromkeys(native):
            open_cache().builders["native"].remove(image)


def stored(folder):
    """Return the rollouts in the folder of an evaluation or a stage."""
    return list(RolloutStore(Path(folder, "rollouts")))


def paid(group, **rl):
    """Return the training rewards of a group of rollouts, under these keys of `[rl]`."""
    reward = TrainingReward(shellcamp.Recipe(rl=rl), Path("judgements"))
    return [payment.total for _, payment in asyncio.run(reward(BLANK_TASK, group))]


def observations(rollout):
    """Return the texts that the agent was given after its first reply."""
    return [message.content for turn in rollout.turns[1:] for message in turn.messages]
