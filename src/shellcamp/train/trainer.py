"""The two trainers, through which asynchronous code uses a learner: one in this process, and one on ranks.

Ranks are the processes over which a learner is sharded. `protocols.py` describes the trainers' methods.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from shellcamp.core.records import Example
from shellcamp.engine.devices import choose_device
from shellcamp.engine.loading import load_model
from shellcamp.engine.threads import compute
from shellcamp.recipe import Recipe
from shellcamp.train.allocator import use_expandable_segments
from shellcamp.train.learner import Learner
from shellcamp.train.losses import Loss
from shellcamp.train.objective import Objective
from shellcamp.train.packing import split_batch
from shellcamp.train.protocols import Trainer
from shellcamp.train.ranks.driver import Ranks
from shellcamp.train.scoring import SCORED_TOKENS, by_example


class LocalTrainer:
    """A `Trainer` whose learner is in this process, and works on the compute thread."""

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

    async def keep_reference(self) -> None:
        await compute(self.learner.keep_reference)

    async def score_reference(self, examples: Sequence[Example], temperature: float) -> list[list[float]]:
        per_rank = split_batch(examples, SCORED_TOKENS, tree=self.learner.takes_trees())
        scores = await compute(self.learner.score_reference, per_rank[0], temperature)
        return by_example(examples, per_rank, [scores])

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


class ShardedTrainer:
    """A `Trainer` whose learner is sharded over ranks. Each rank is sent only its own micro-batches."""

    def __init__(self, ranks: Ranks, micro_batch_tokens: int) -> None:
        self._ranks = ranks
        self._micro_batch_tokens = micro_batch_tokens
        self._lock = asyncio.Lock()  # A step is several calls, and nothing may come between them.

    async def _call(self, method: str, *arguments: Any) -> Any:
        async with self._lock:
            return await asyncio.to_thread(self._ranks.call, method, *arguments)

    async def step(
        self,
        examples: Sequence[Example],
        loss: Loss,
        *,
        tokens: int,
        learning_rate: float,
        temperature: float = 1,
    ) -> dict[str, float]:
        def work() -> dict[str, float]:
            ranks = self._ranks
            tree = ranks.call("takes_trees")
            per_rank = split_batch(examples, self._micro_batch_tokens, tree=tree, ranks=ranks.world_size)
            objective = Objective(loss, tokens, temperature)
            arguments = [(micro_batches, objective) for micro_batches in per_rank]
            metrics: dict[str, float] = ranks.scatter("accumulate", arguments)[0]
            metrics |= ranks.call("update", learning_rate)
            return metrics | {"unpacked_tokens": sum(len(example.ids) for example in examples)}

        async with self._lock:
            return await asyncio.to_thread(work)

    async def keep_reference(self) -> None:
        await self._call("keep_reference")

    async def score_reference(self, examples: Sequence[Example], temperature: float) -> list[list[float]]:
        def work() -> list[list[float]]:
            ranks = self._ranks
            per_rank = split_batch(
                examples, SCORED_TOKENS, tree=ranks.call("takes_trees"), ranks=ranks.world_size
            )
            arguments = [(micro_batches, temperature) for micro_batches in per_rank]
            return by_example(examples, per_rank, ranks.scatter("score_reference", arguments))

        async with self._lock:
            return await asyncio.to_thread(work)

    async def reset_optimizer(self) -> None:
        await self._call("reset_optimizer")

    async def save(self, folder: Path) -> None:
        await self._call("save", folder.absolute())

    async def load(self, folder: Path) -> None:
        await self._call("load", folder.absolute())

    async def logprobs(self, ids: Sequence[int], temperature: float = 1) -> list[float]:
        return list(await self._call("logprobs", ids, temperature))

    async def export(self, folder: Path) -> None:
        await self._call("export", folder.absolute())

    async def describe_weights(self) -> list[tuple[str, str, tuple[int, ...]]]:
        return list(await self._call("describe_weights"))

    async def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        await self._call("send_weights", send)

    async def set_resident(self, resident: bool) -> None:
        await self._call("set_resident", resident)


@asynccontextmanager
async def open_trainer(recipe: Recipe, logs: Path) -> AsyncIterator[Trainer]:
    """Open the trainer that a recipe asks for. With ranks, each node logs to a file in the folder `logs`."""
    if not recipe.learner.has_ranks:
        if choose_device(recipe.model) != "cpu":
            use_expandable_segments()
        model = await compute(load_model, recipe.model)
        yield LocalTrainer(await compute(Learner, model, recipe.learner, recipe.seed))
        return
    ranks = Ranks(recipe, logs)
    try:
        await asyncio.to_thread(ranks.start)
        yield ShardedTrainer(ranks, await asyncio.to_thread(ranks.call, "micro_batch_tokens"))
    finally:
        await asyncio.to_thread(ranks.close)
