"""From a step's groups to one step of the optimizer."""

from collections.abc import Sequence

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
    """Take one optimizer step on these groups, and return its metrics."""
    loss = losses.load_loss(settings)
    # A batch of flat groups has no gradient. It still goes through the learner, to measure the gap.
    flat = not any(group.has_signal for group in groups)
    examples: list[Example] = []
    tokens = 0
    for group in groups:
        rewards = [reward for _, reward in group.scored]
        if group.has_signal:
            weights = advantages(rewards, normalise=loss.normalises_advantages)
        else:
            weights = [1.0 if flat else 0.0] * len(rewards)
        for (rollout, _), weight in zip(group.scored, weights, strict=True):
            examples += to_examples(rollout, weight, settings.echo)
            tokens += sum(len(turn.sampled_ids) for turn in rollout.turns)
    rate = learning_rate(settings, step, settings.steps)
    metrics = await trainer.step(
        examples, losses.nothing if flat else loss, tokens=tokens, learning_rate=rate, temperature=temperature
    )
    return metrics | {"learning_rate": rate}
