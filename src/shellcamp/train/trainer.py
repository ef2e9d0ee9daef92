"""Open the trainer that a recipe asks for."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from torch import Tensor

from shellcamp.core.records import Example
from shellcamp.core.settings import Recipe
from shellcamp.engine.loading import load_model
from shellcamp.engine.threads import compute
from shellcamp.train.learner import Learner
from shellcamp.train.losses import Loss
from shellcamp.train.protocols import Trainer


class LocalTrainer:
    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    async def step(
        self,
        examples: Sequence[Example],
        loss: Loss,
        *,
        tokens: int,
        learning_rate: float,
        temperature: float = 1,
    ) -> dict[str, float]:
        step = partial(self.learner.step, tokens=tokens, learning_rate=learning_rate, temperature=temperature)
        return await compute(step, examples, loss)

    async def reset_optimizer(self) -> None:
        await compute(self.learner.reset_optimizer)

    async def save(self, folder: Path) -> None:
        await compute(self.learner.save, folder)

    async def load(self, folder: Path) -> None:
        await compute(self.learner.load, folder)

    async def logprobs(self, ids: Sequence[int], temperature: float = 1) -> list[float]:
        return await compute(self.learner.logprobs, ids, temperature)

    async def export(self, folder: Path) -> None:
        await compute(self.learner.export, folder)

    async def describe_weights(self) -> list[tuple[str, str, tuple[int, ...]]]:
        return await compute(self.learner.describe_weights)

    async def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        await compute(self.learner.send_weights, send)

    async def set_resident(self, resident: bool) -> None:
        await compute(self.learner.set_resident, resident)


@asynccontextmanager
async def open_trainer(recipe: Recipe, logs: Path) -> AsyncIterator[Trainer]:
    model = await compute(load_model, recipe.model)
    yield LocalTrainer(await compute(Learner, model, recipe.learner, recipe.seed))
