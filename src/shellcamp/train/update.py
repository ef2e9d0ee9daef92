"""Turn the groups of an RL step into one step of the optimizer.

There is no value function, no reference model, and no second pass over a batch. A rollout's advantage comes
from the rewards of its group, and every token that the rollout sampled gets that advantage as its weight.
"""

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
    """Take one optimizer step on these groups, and return its metrics.

    `step` is the step's number, from 1, which sets the learning rate. `temperature` is the sampler's.
    """
    loss = losses.load_loss(settings)
    # A group is flat if its rewards are all equal, and a batch of such groups has no gradient. It still
    # goes through the learner, to measure how far the learner's log-probs lie from the sampler's.
    # For that its tokens need a weight, which the loss then ignores.
    all_flat = not any(group.has_signal for group in groups)
    flat_weight = 1.0 if all_flat else 0.0
    examples: list[Example] = []
    tokens = 0
    for group in groups:
        rewards = [reward for _, reward in group.scored]
        if group.has_signal:
            weights = advantages(rewards, normalise=loss.normalises_advantages)
        else:
            weights = [flat_weight] * len(rewards)
        for (rollout, _), weight in zip(group.scored, weights, strict=True):
            examples += to_examples(rollout, weight, settings.echo)
            tokens += sum(len(turn.sampled_ids) for turn in rollout.turns)
    rate = learning_rate(settings, step, settings.steps)
    metrics = await trainer.step(
        examples,
        losses.nothing if all_flat else loss,
        tokens=tokens,
        learning_rate=rate,
        temperature=temperature,
    )
    return metrics | {"learning_rate": rate}
