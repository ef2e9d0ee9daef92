"""The local sampler as the policy of a run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from shellcamp.core.settings import Recipe
from shellcamp.engine.policy import LocalPolicy
from shellcamp.engine.threads import compute
from shellcamp.train.protocols import Policy, Trainer
from shellcamp.train.trainer import LocalTrainer


class SharedPolicy:
    def __init__(self, local: LocalPolicy) -> None:
        self._local, self.responder = local, local.responder

    async def update(self, version: int) -> dict[str, float]:
        await self._local.sampler.refresh(version)
        return {}

    @asynccontextmanager
    async def learning(self) -> AsyncIterator[None]:
        yield


@asynccontextmanager
async def follow_locally(recipe: Recipe, trainer: Trainer) -> AsyncIterator[Policy]:
    assert isinstance(trainer, LocalTrainer)
    yield SharedPolicy(await compute(LocalPolicy, trainer.learner.model, recipe.model.cache_tokens))
