"""From a step's groups to one step of the optimizer."""

from collections.abc import Sequence
from functools import partial

from shellcamp.core.records import Example
from shellcamp.recipe import RlSettings
from shellcamp.train import losses
from shellcamp.train.examples import advantages, to_examples
from shellcamp.train.groups import Group
from shellcamp.train.protocols import Trainer
from shellcamp.train.schedule import learning_rate


async def learn(
    groups: Sequence[Group], settings: RlSettings, step: int, temperature: float, trainer: Trainer
) -> dict[str, float]:
    # A batch of flat groups has no gradient. It still goes through the learner, to measure the gap.
    flat = not any(group.has_signal for group in groups)
    examples: list[Example] = []
    tokens = 0
    for group in groups:
        weights = advantages([reward for _, reward in group.scored], normalise=settings.loss == "grpo")
        for (rollout, _), weight in zip(group.scored, weights, strict=True):
            examples += to_examples(rollout, 1 if flat else weight * group.has_signal, settings.echo)
            tokens += sum(len(turn.sampled_ids) for turn in rollout.turns)
    rate = learning_rate(settings, step, settings.steps)
    loss = losses.nothing if flat else _loss(settings)
    metrics = await trainer.step(examples, loss, tokens=tokens, learning_rate=rate, temperature=temperature)
    return metrics | {"learning_rate": rate}


def _loss(settings: RlSettings) -> losses.Loss:
    if settings.loss == "grpo":
        return partial(losses.grpo, clip=settings.clip)
    if settings.loss == "prime":
        return partial(losses.prime, divergence=settings.divergence or 0.2)
    return partial(losses.dppo, divergence=settings.divergence or 0.1)
