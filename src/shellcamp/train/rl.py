"""The RL loop. Policy version N has had N steps.

The rollouts of step N start once version N - 1 - lag is out. None is ever too old to use, so none is
dropped for being slow. With a lag of 0 the loop is synchronous.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from shellcamp.core.errors import NoSignal, ShellcampError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.recipe import RlSettings
from shellcamp.rewards.payment import payment_metrics
from shellcamp.store.checkpoints import StageStore
from shellcamp.train.groups import Group, GroupSource, Taken
from shellcamp.train.health import Faults, describe, pass_rates_by_kind
from shellcamp.train.protocols import Policy, Trainer
from shellcamp.train.update import learn

logger = logging.getLogger(__name__)


@dataclass
class RlLoop:
    source: GroupSource
    settings: RlSettings
    temperature: float
    trainer: Trainer
    policy: Policy
    store: StageStore
    progress: Progress = no_progress
    evaluate: Callable[[Path], Awaitable[float | None]] | None = None
    """Scores the policy, whose checkpoint it is given, on the development split, if it can."""
    _faults: Faults = field(default_factory=Faults, init=False)
    _settled: int = field(default=0, init=False)
    """The last step after which no save or evaluation was owed."""
    _past: list[Taken] = field(default_factory=list, init=False)
    _under_way: dict[int, "asyncio.Task[list[Group]]"] = field(default_factory=dict, init=False)

    async def run(self) -> None:
        """Takes up where the store's latest checkpoint left off."""
        await self._resume()
        try:
            await self._steps()
        except ShellcampError as error:
            if latest := self.store.latest():
                error.add_to_message(f" (the last good checkpoint is {latest})")
            raise
        finally:
            for task in self._under_way.values():
                task.cancel()
            await asyncio.gather(*self._under_way.values(), return_exceptions=True)
        if self._faults.present and (good := self.store.keep_result()):
            logger.warning("RL ended on a faulty step; the last good checkpoint is %s", good)
        await self._checkpoint(last=True)

    async def _resume(self) -> None:
        self._past = [Taken.model_validate(each) for each in self.store.resume().get("taken", ())]
        async with self.policy.learning():
            latest = self.store.latest()
            await (self.trainer.load(latest) if latest else self.trainer.reset_optimizer())
        await self.policy.update(len(self._past))
        self._settled = len(self._past) - 1
        await self._checkpoint()  # Its evaluation may have been cut short.

    async def _steps(self) -> None:
        settings, faults = self.settings, self._faults
        self.progress("rl", min(len(self._past), settings.steps), settings.steps)
        for step in range(len(self._past) + 1, settings.steps + 1):
            self._admit()
            started = time.monotonic()
            groups = await self._under_way.pop(step)
            if not self.source.useful(groups):
                return _explain_no_signal(groups, step)
            metrics = {"rollout_seconds": time.monotonic() - started} | await self._learn(step, groups)
            self._past.append(self.source.record(groups))
            self.store.log({"step": step, **metrics})
            faults.check(step, metrics)
            if settings.lag:  # Rollouts need not wait for a checkpoint's evaluation.
                self._admit()
            if not faults.present:
                await self._checkpoint()
            note = f"reward {metrics['reward']:.2f}, gap {metrics['logprob_gap']:.0e}"
            self.progress("rl", step, settings.steps, note)

    def _admit(self) -> None:
        done = len(self._past)
        for step in range(done + 1, min(done + 1 + self.settings.lag, self.settings.steps) + 1):
            if step not in self._under_way:
                self._under_way[step] = asyncio.create_task(self.source.collect(step, self._past))

    async def _learn(self, step: int, groups: Sequence[Group]) -> dict[str, float]:
        started = time.monotonic()
        async with self.policy.learning():
            useful = self.source.useful(groups)
            metrics = await learn(useful, self.settings, step, self.temperature, self.trainer)
        learnt = time.monotonic()
        metrics |= await self.policy.update(step)
        return {
            "learn_seconds": learnt - started,
            "update_seconds": time.monotonic() - learnt,
            "reward": fmean(reward for group in groups for _, reward in group.scored),
            "first_group": self.source.first_place(step, self._past),
            "groups": len(groups),
            "flat_groups": sum(not (group.has_signal or group.skipped) for group in groups),
            "skipped_groups": sum(group.skipped is not None for group in groups),
            **describe([rollout for group in groups for rollout in group.rollouts], step - 1),
            **pass_rates_by_kind(groups, self.source.kinds),
            **payment_metrics([payment for group in groups for _, payment in group.paid]),
            **metrics,
        }

    async def _checkpoint(self, *, last: bool = False) -> None:
        """Save and evaluate, as far as that is due at this step and not yet done."""
        settings, step = self.settings, len(self._past)
        evaluating, saving = (
            every and (last or step // every > self._settled // every)
            for every in (settings.eval_every, settings.checkpoint_every)
        )
        self._settled = step
        if not step or not (evaluating or saving):
            return
        if not (checkpoint := self.store.path(step)).exists():
            state = {"step": step, "taken": [each.model_dump() for each in self._past]}
            # With lag, rollouts are under way, and a local sampler must stop their clocks.
            async with self.policy.learning() if settings.lag else nullcontext():
                await self.store.save(self.trainer.save, state)
        if evaluating and self.evaluate and self.store.score(checkpoint) is None:
            await self.store.set_score(checkpoint, await self.evaluate(checkpoint))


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
        raise NoSignal(message)
    logger.warning("%s", message)
