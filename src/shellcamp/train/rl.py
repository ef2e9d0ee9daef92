"""The RL loop: collect groups, take a step, hand the weights to the sampler."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

from shellcamp.core.errors import ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.core.records import Example
from shellcamp.core.settings import RlSettings
from shellcamp.store.checkpoints import StageStore
from shellcamp.train import losses
from shellcamp.train.examples import advantages, to_examples
from shellcamp.train.groups import Group, GroupSource
from shellcamp.train.protocols import Policy, Trainer

logger = logging.getLogger(__name__)


async def train_rl(
    source: GroupSource,
    settings: RlSettings,
    temperature: float,
    trainer: Trainer,
    policy: Policy,
    store: StageStore,
    progress: Progress,
) -> None:
    """Takes up where the store's latest checkpoint left off. Policy version N has had N steps."""
    state: dict[str, Any] = {"next_group": 0, "signal_rate": 1.0} | store.resume()
    saved = state["step"]
    if latest := store.latest():
        await trainer.load(latest)
    else:
        await trainer.reset_optimizer()
    await policy.update(saved)
    progress("rl", min(saved, settings.steps), settings.steps)
    for step in range(saved + 1, settings.steps + 1):
        started = time.monotonic()
        groups = await source.collect(state["next_group"], state["signal_rate"])
        useful = [group for group in groups if group.has_signal]
        if not useful:
            _explain_no_signal(groups, step)
            break
        collected = time.monotonic()
        metrics = _describe(groups) | await learn(useful, settings, temperature, trainer)
        await policy.update(step)
        times = {"rollout_seconds": collected - started, "learn_seconds": time.monotonic() - collected}
        store.log({"step": step, "first_group": state["next_group"], **metrics, **times})
        state = {
            "step": step,
            "next_group": state["next_group"] + len(groups),  # Dropped groups are used up too.
            "signal_rate": (state["signal_rate"] + len(useful) / len(groups)) / 2,
        }
        if step % settings.checkpoint_every == 0:
            await store.save(trainer.save, state)
            saved = step
        progress(
            "rl", step, settings.steps, f"reward {metrics['reward']:.2f}, gap {metrics['logprob_gap']:.0e}"
        )
    if state["step"] > saved:
        await store.save(trainer.save, state)


async def learn(
    groups: Sequence[Group], settings: RlSettings, temperature: float, trainer: Trainer
) -> dict[str, float]:
    examples: list[Example] = []
    tokens = 0
    for group in groups:
        weights = advantages([reward for _, reward in group.scored], normalise=settings.loss == "grpo")
        for (rollout, _), weight in zip(group.scored, weights, strict=True):
            examples += to_examples(rollout, weight)
            tokens += sum(len(turn.sampled_ids) for turn in rollout.turns)
    loss: losses.Loss = partial(losses.dppo, divergence=settings.divergence or 0.1)
    if settings.loss == "grpo":
        loss = partial(losses.grpo, clip=settings.clip)
    return await trainer.step(
        examples, loss, tokens=tokens, learning_rate=settings.learning_rate, temperature=temperature
    )


def _describe(groups: Sequence[Group]) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    turns = [turn for rollout in rollouts for turn in rollout.turns]
    return {
        "reward": fmean(reward for group in groups for _, reward in group.scored),
        "groups": len(groups),
        "flat_groups": sum(not (group.has_signal or group.skipped) for group in groups),
        "skipped_groups": sum(group.skipped is not None for group in groups),
        "tampered": sum(bool(rollout.tampering) for rollout in rollouts),
        "rollouts": len(rollouts),
        "errors": sum(rollout.reward is None for rollout in rollouts),
        "turns": len(turns),
        "truncated_turns": sum(turn.truncated for turn in turns),
        "sampled_tokens": sum(turn.tokens for turn in turns),
    }


def _explain_no_signal(groups: Sequence[Group], step: int) -> None:
    """Raises, unless earlier steps trained something that is worth evaluating."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    if not rollouts:
        raise ShellcampError(f"RL step {step}: none of {len(groups)} tasks could run: {groups[-1].skipped}")
    errors = [rollout.error for rollout in rollouts if rollout.error]
    if len(errors) * 2 > len(rollouts):
        raise ShellcampError(
            f"RL step {step}: {len(errors)} of {len(rollouts)} rollouts failed: {errors[-1]}"
        )
    passed = sum(rollout.passed for rollout in rollouts)
    advice = "harder tasks" if passed * 2 > len(rollouts) else "easier tasks or more SFT"
    message = (
        f"RL stopped at step {step}: the rewards were equal within each of {len(groups)} groups "
        f"({passed} of {len(rollouts)} rollouts passed); raise rl.max_groups, or start anew with {advice}"
    )
    if step == 1:
        raise ShellcampError(message)
    logger.warning("%s", message)
