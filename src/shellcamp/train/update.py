"""Turn the groups of an RL step into one step of the optimizer.

There is no value function, and no second pass over a batch. A sampled token's advantage is a sum:

- its rollout's reward less the mean of its group, times `rl.distill.reward_weight` while a teacher scores,
- less the penalty of its turn, if that is flawed (`turns.py`),
- plus the teacher's log-prob less the sampler's, in on-policy distillation,
- plus the reference policy's log-prob less the sampler's, weighted by `rl.kl`. That policy has the weights
  with which RL began.

The last two make the policy gradient that of the KL divergence at each token, from the student to the other
model. Only the reward has a baseline. Subtracting the mean penalty from every turn would pay each sound turn
for merely being taken, so that long rollouts gained on short ones.
"""

import time
from collections.abc import Sequence
from itertools import chain
from statistics import fmean

from shellcamp.core.records import Example, Rollout
from shellcamp.recipe import RlSettings
from shellcamp.train import losses
from shellcamp.train.examples import PerToken, advantages, to_examples
from shellcamp.train.groups import Group, is_useful, useful_groups
from shellcamp.train.protocols import Trainer
from shellcamp.train.schedule import learning_rate
from shellcamp.train.teacher import ScoringTeacher, log_ratios


async def learn(
    groups: Sequence[Group],
    settings: RlSettings,
    step: int,
    temperature: float,
    trainer: Trainer,
    teacher: ScoringTeacher | None = None,
) -> dict[str, float]:
    """Take one optimizer step on all the groups that a step collected, and return its metrics.

    `step` is the step's number, from 1, which sets the learning rate. `temperature` is the sampler's.
    `teacher` is given if this step distills.
    """
    loss = losses.load_loss(settings)
    useful = useful_groups(groups, settings)
    rollouts = [rollout for group in useful for rollout, _ in group.paid]
    reward_weight = settings.distill.reward_weight if teacher and settings.distill else 1
    weights: list[PerToken] = []
    for group in useful:
        weights += _from_rewards(group, reward_weight, normalise=loss.normalises_advantages)

    metrics: dict[str, float] = {}
    if teacher and settings.distill:
        started = time.monotonic()
        hints = [group.hint for group in useful for _ in group.paid]
        ratios = await teacher.log_ratios(rollouts, hints, temperature)
        _add(weights, ratios, settings.distill.weight)
        metrics |= {"teacher_kl": -_mean(ratios), "teacher_seconds": time.monotonic() - started}
    if settings.kl:
        ratios = await log_ratios(rollouts, trainer.score_reference, temperature)
        _add(weights, ratios, settings.kl)
        metrics["kl"] = -_mean(ratios)

    examples = _examples(rollouts, weights, settings.echo)
    tokens = sum(len(turn.sampled_ids) for rollout in rollouts for turn in rollout.turns)
    # A flat group that was replaced still has its penalties, since a model loops most where it always fails.
    for group in groups:
        if not is_useful(group, settings):
            replaced = [rollout for rollout, _ in group.paid]
            for example in _examples(replaced, _from_rewards(group, 0, normalise=False), echo=0):
                examples.append(example)
                tokens += example.trained_tokens
    has_gradient = any(any(example.weights) for example in examples)
    if not has_gradient:
        # The batch still goes through the learner, to measure how far its log-probs lie from the sampler's.
        # For that its tokens need a weight, which the loss then ignores.
        examples = _examples(rollouts, [1.0] * len(rollouts), settings.echo)
    elif not loss.counts_zero_advantages:
        tokens = sum(example.trained_tokens for example in examples)
    rate = learning_rate(settings, step, settings.steps)
    metrics |= await trainer.step(
        examples,
        loss if has_gradient else losses.nothing,
        tokens=tokens,
        learning_rate=rate,
        temperature=temperature,
    )
    return metrics | {"learning_rate": rate}


def _from_rewards(group: Group, reward_weight: float, *, normalise: bool) -> list[PerToken]:
    """Return the advantages that a group's rewards and its turns' penalties give, for each scored rollout."""
    rewards = [reward for _, reward in group.scored]
    centred = advantages(rewards, normalise=normalise) if group.rewards_differ else [0.0] * len(rewards)
    found = []
    for (rollout, _), advantage in zip(group.scored, centred, strict=True):
        penalties = group.penalties.get(rollout.key, {})
        found.append(
            [
                [reward_weight * advantage - penalties.get(index, 0)] * len(turn.sampled_ids)
                for index, turn in enumerate(rollout.turns)
            ]
        )
    return found


def _add(weights: Sequence[PerToken], terms: Sequence[PerToken], factor: float) -> None:
    """Add `factor` times each token's term to its weight, in place."""
    for turn, added in zip(chain.from_iterable(weights), chain.from_iterable(terms), strict=True):
        turn[:] = [weight + factor * term for weight, term in zip(turn, added, strict=True)]


def _mean(terms: Sequence[PerToken]) -> float:
    return fmean([term for rollout in terms for turn in rollout for term in turn] or [0.0])


def _examples(rollouts: Sequence[Rollout], weights: Sequence[float | PerToken], echo: float) -> list[Example]:
    pairs = zip(rollouts, weights, strict=True)
    return [example for rollout, weight in pairs for example in to_examples(rollout, weight, echo)]
