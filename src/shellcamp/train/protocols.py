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
    """The side that learns: a learner in this process, or one sharded over other processes, its ranks.

    Arguments may be sent to those processes, so they must pickle.
    """

    async def step(
        self,
        examples: Sequence[Example],
        loss: Loss,
        *,
        tokens: int,
        learning_rate: float,
        temperature: float = 1,
    ) -> dict[str, float]:
        """Take one optimizer step, and return its metrics.

        The loss is summed over the batch and divided by `tokens`. A gradient that is not finite changes
        nothing, and gives `skipped` = 1.

        `temperature` is the one at which the examples were sampled. The learner takes its log-probs at it
        too.
        """

    async def keep_reference(self) -> None:
        """Keep the present weights as the reference policy."""

    async def score_reference(self, examples: Sequence[Example], temperature: float) -> list[list[float]]:
        """Return the reference policy's log-prob of each trained token, as one list for each example."""

    async def reset_optimizer(self) -> None:
        """Start the optimizer afresh, as a new stage does. The weights stay."""

    async def save(self, folder: Path) -> None:
        """Write a checkpoint: what `export` writes, with the tokenizer and the optimizer beside it."""

    async def load(self, folder: Path) -> None:
        """Read the weights and the optimizer's state from a checkpoint that `save` wrote."""


class Policy(Protocol):
    """The side that samples. It follows the weights of one trainer."""

    @property
    def responder(self) -> Responder:
        """What answers the agents of this policy's rollouts."""

    async def update(self, version: int) -> dict[str, float]:
        """Take up the trainer's present weights under this version, and return metrics of the update.

        `version` is the number of optimizer steps behind the weights. Each sampled token records it.
        """

    def learning(self) -> AbstractAsyncContextManager[None]:
        """Return a context to hold while the trainer works. A sampler on the same hardware pauses in it."""
