"""What the training stages need of the side that learns, and of the side that samples."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from shellcamp.core.records import Example
from shellcamp.models.recorder import Responder
from shellcamp.train.losses import Loss
from shellcamp.vllm.transfer import WeightSource


class Trainer(WeightSource, Protocol):
    """A learner in this process, or its ranks in others. What is passed to it must pickle."""

    async def step(
        self,
        examples: Sequence[Example],
        loss: Loss,
        *,
        tokens: int,
        learning_rate: float,
        temperature: float = 1,
    ) -> dict[str, float]:
        """A gradient that is not finite changes nothing, and gives `skipped` = 1."""

    async def reset_optimizer(self) -> None: ...

    async def save(self, folder: Path) -> None:
        """What `export` writes, with the tokenizer and the optimizer beside it."""

    async def load(self, folder: Path) -> None: ...


class Policy(Protocol):
    """The sampling side. It follows one trainer."""

    @property
    def responder(self) -> Responder: ...

    async def update(self, version: int) -> dict[str, float]:
        """Take up the trainer's present weights under this version. Returns metrics of the update."""

    def learning(self) -> AbstractAsyncContextManager[None]:
        """Around the trainer's work. A sampler that shares its hardware stands aside meanwhile."""
