"""A learner with vLLM as its policy, for tests with the real server or its stand-in."""

from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from shellcamp.core.records import Example
from shellcamp.recipe import Recipe, SamplingSettings
from shellcamp.train.losses import cross_entropy
from shellcamp.train.trainer import open_trainer
from shellcamp.vllm.policy import follow_on_vllm

PROMPT = (5, 9, 70, 33, 120)


def recipe_for(name, rank, vllm, model=None, **sections):
    """Return a recipe that trains a model on the CPU, with this LoRA rank and `[vllm]` table."""
    model = {"name": str(name), "device": "cpu", "context": 256} | (model or {})
    return Recipe.model_validate({"model": model, "learner": {"lora_rank": rank}, "vllm": vllm} | sections)


@asynccontextmanager
async def following(recipe):
    """Give a trainer, and the policy on vLLM that follows its weights."""
    async with (
        open_trainer(recipe, Path("logs")) as trainer,
        follow_on_vllm(recipe, trainer, Path("logs")) as policy,
    ):
        yield trainer, policy


async def train(trainer, rate=3e-3):
    """Take one step, which changes the weights."""
    example = Example((*PROMPT, 7, 8, 9), (0.0,) + (1.0,) * 7, (0.0,) * 8)
    await trainer.step([example], cross_entropy, tokens=7, learning_rate=rate)


async def ask(policy, temperature=1.0, tokens=4, seed=0, rollout=0, stop=()):
    """Return the policy's sample for the fixed prompt."""
    settings = SamplingSettings(temperature=temperature, max_tokens=tokens)
    return await policy.sampler.sample(PROMPT, settings, stop=stop, seed=seed, rollout=rollout)


async def assert_follows(trainer, policy, version, temperature=1.0, rollout=0, within=1e-4):
    """Check that a sample has the trainer's log-probs and this version."""
    sample = await ask(policy, temperature, rollout=rollout)
    async with policy.learning():
        expected = await trainer.logprobs(PROMPT + sample.ids, temperature)
    assert sample.logprobs == pytest.approx(expected[-len(sample.ids) :], abs=within), (sample, expected)
    assert sample.versions == (version, version), sample
