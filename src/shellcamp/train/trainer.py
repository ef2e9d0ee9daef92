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
from shellcamp.engine.memory import use_expandable_segments
from shellcamp.engine.threads import compute
from shellcamp.recipe import Recipe
from shellcamp.train.learner import Learner
from shellcamp.train.losses import Loss
from shellcamp.train.objective import Objective
from shellcamp.train.packing import MicroBatches, split_batch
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
        per_rank = split_batch(examples, SCORED_TOKENS, self.learner.packing())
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
    """A `Trainer` whose learner is sharded over ranks. Each rank is sent only its own micro-batches.

    Under sequence parallelism, a group of neighbouring ranks gets the same ones.
    """

    def __init__(self, ranks: Ranks, sequence_parallel: int) -> None:
        self._ranks = ranks
        self._group_size = sequence_parallel
        self._lock = asyncio.Lock()  # A step is several calls, and nothing may come between them.

    def _split(self, examples: Sequence[Example], tokens: int) -> list[MicroBatches]:
        """Return the micro-batches of each group of ranks."""
        groups = self._ranks.world_size // self._group_size
        return split_batch(examples, tokens, self._ranks.call("packing"), groups)

    def _scatter(self, method: str, per_group: list[MicroBatches], argument: Any) -> list[Any]:
        """Call a method of every rank with its group's micro-batches, and return each group's result."""
        per_rank = [(micro_batches, argument) for micro_batches in per_group for _ in range(self._group_size)]
        return self._ranks.scatter(method, per_rank)[:: self._group_size]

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
            per_group = self._split(examples, self._ranks.call("micro_batch_tokens"))
            objective = Objective(loss, tokens, temperature)
            metrics: dict[str, float] = self._scatter("accumulate", per_group, objective)[0]
            metrics |= self._ranks.call("update", learning_rate)
            return metrics | {"unpacked_tokens": sum(len(example.ids) for example in examples)}

        async with self._lock:
            return await asyncio.to_thread(work)

    async def keep_reference(self) -> None:
        await self._call("keep_reference")

    async def score_reference(self, examples: Sequence[Example], temperature: float) -> list[list[float]]:
        def work() -> list[list[float]]:
            per_group = self._split(examples, SCORED_TOKENS)
            return by_example(examples, per_group, self._scatter("score_reference", per_group, temperature))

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
        yield ShardedTrainer(ranks, recipe.learner.sequence_parallel)
    finally:
        await asyncio.to_thread(ranks.close)
