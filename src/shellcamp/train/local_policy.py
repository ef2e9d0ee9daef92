"""The local sampler as the policy of a run, for recipes without `[vllm]`.

A policy (see `protocols.py`) is the side of training that samples. The local sampler runs in this process. A
learner in this process shares its network with it. A learner that is sharded over other processes, its ranks,
sends it copies of the weights.
"""

import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path

from shellcamp.engine.loading import load_model
from shellcamp.engine.sampler import LocalPolicy
from shellcamp.engine.threads import compute
from shellcamp.recipe import Recipe
from shellcamp.train.learner import Learner
from shellcamp.train.protocols import Policy, Trainer
from shellcamp.train.trainer import LocalTrainer


class SharedPolicy:
    """A `Policy` that samples from the very network that this process trains, and so pauses for each step."""

    def __init__(self, local: LocalPolicy) -> None:
        self._sampler = local.sampler
        self.responder = local.responder

    async def update(self, version: int) -> dict[str, float]:
        await self._sampler.refresh(version)
        return {}

    def learning(self) -> AbstractAsyncContextManager[None]:
        return self._sampler.paused()


class CopiedPolicy:
    """A `Policy` that samples from a network of its own, which gets the ranks' weights through files.

    `copy` is a learner on that network. It never takes a step, and only serves to load the weights.
    """

    def __init__(self, local: LocalPolicy, copy: Learner, trainer: Trainer, folder: Path) -> None:
        self._sampler = local.sampler
        self.responder = local.responder
        self._copy = copy
        self._trainer = trainer
        self._folder = folder

    async def update(self, version: int) -> dict[str, float]:
        await self._trainer.export(self._folder)
        async with self._sampler.paused():
            await compute(self._copy.load_weights, self._folder)
            await self._sampler.refresh(version)
        return {}

    def learning(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()


@asynccontextmanager
async def follow_locally(recipe: Recipe, trainer: Trainer, folder: Path) -> AsyncIterator[Policy]:
    """Open a local sampler that follows the trainer's weights.

    If the trainer has ranks, the weights pass through `folder`, which every rank must be able to reach.
    """
    if isinstance(trainer, LocalTrainer):
        yield SharedPolicy(await compute(LocalPolicy, trainer.learner.model, recipe.model.cache_tokens))
        return
    model = await compute(load_model, recipe.model)
    copy = await compute(Learner, model, recipe.learner, recipe.seed)
    local = await compute(LocalPolicy, model, recipe.model.cache_tokens)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield CopiedPolicy(local, copy, trainer, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
