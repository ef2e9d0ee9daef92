"""What the training stages need of the side that learns, and of the side that samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from torch import Tensor

from shellcamp.core.records import Example
from shellcamp.models.recorder import Responder
from shellcamp.train.losses import Loss


class Trainer(Protocol):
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

    async def logprobs(self, ids: Sequence[int], temperature: float = 1) -> list[float]:
        """Of each token after the first."""

    async def reset_optimizer(self) -> None: ...

    async def save(self, folder: Path) -> None:
        """What `export` writes, with the tokenizer and the optimizer beside it."""

    async def load(self, folder: Path) -> None: ...

    async def export(self, folder: Path) -> None:
        """The adapter or the whole model, as peft or transformers would save it."""

    async def describe_weights(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """The name, dtype and shape of each tensor that `send_weights` gives, in its order."""

    async def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        """Calls `send` on the first rank with the whole tensors, in the model's dtype, one at a time."""

    async def set_resident(self, resident: bool) -> None:
        """Leave the GPU to a server, or come back to it."""


class Policy(Protocol):
    """The sampling side. It follows one trainer."""

    @property
    def responder(self) -> Responder: ...

    async def update(self, version: int) -> dict[str, float]:
        """Take up the trainer's present weights under this version. Returns metrics of the update."""

    def learning(self) -> AbstractAsyncContextManager[None]:
        """Around the trainer's work. A sampler that shares its hardware stands aside meanwhile."""
