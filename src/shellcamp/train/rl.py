"""The RL loop: collect groups of rollouts, take one optimizer step, and hand the weights to the sampler.

Policy version N has had N steps. Rollouts go on while the learner works, and one that begins at version N is
trained on by step N + 1 + lag at the latest. `pool.py` sees to that without dropping any for being slow. With
a lag of 0 the same loop is synchronous.

A step is one optimizer step. A group is the rollouts on one task whose rewards are compared, and by default
it is useful only if they differ. The lag, `rl.lag`, is the most steps by which the sampler may be behind.
"""

import gc
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import fmean

from shellcamp.core.errors import NoSignal, ShellcampError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.recipe import RlSettings
from shellcamp.rewards.payment import payment_metrics
from shellcamp.store.checkpoints import StageStore
from shellcamp.train.groups import Group, GroupSource, StepSummary
from shellcamp.train.health import FaultMonitor, group_metrics, pass_rates_by_kind, rollout_metrics
from shellcamp.train.pool import GroupPool
from shellcamp.train.protocols import Policy, Trainer
from shellcamp.train.replay import Replay
from shellcamp.train.teacher import ScoringTeacher
from shellcamp.train.update import learn

logger = logging.getLogger(__name__)

_YOUNG_OBJECTS_PER_SLOT = 25
"""The new objects that each rollout under way may add before the garbage collector runs."""


@dataclass
class RlLoop:
    """The RL stage of a run. `_steps` is the loop itself."""

    source: GroupSource
    settings: RlSettings
    temperature: float
    """The sampling temperature, at which the learner must take its log-probs too."""
    trainer: Trainer
    policy: Policy
    store: StageStore
    progress: Progress = no_progress
    evaluate: Callable[[Path], Awaitable[float | None]] | None = None
    """Scores the policy on the development split, given its checkpoint. It returns None if it cannot."""
    teacher: ScoringTeacher | None = None
    """The teacher of `[rl.distill]`. It is closed after its last step."""
    _faults: FaultMonitor = field(default_factory=FaultMonitor, init=False)
    _settled: int = field(default=0, init=False)
    """The last step at which all saves and evaluations that were due had been made."""
    _past: list[StepSummary] = field(default_factory=list, init=False)
    """A summary of each finished step, so its length is the present policy version."""

    async def run(self) -> None:
        """Train up to `rl.steps`, from where the store's latest checkpoint left off."""
        replay = Replay(self.store, self.settings.lag)
        self._past = list(replay.checkpointed)
        await self._resume()
        pool = GroupPool(self.source, self.settings, replay)
        try:
            with _rarer_collections(_YOUNG_OBJECTS_PER_SLOT * self.source.slots):
                await self._steps(pool)
        except ShellcampError as error:
            if latest := self.store.latest():
                error.add_to_message(f" (the last good checkpoint is {latest})")
            raise
        finally:
            await pool.close()
            if self.teacher:
                await self.teacher.close()
        if self._faults.present and (good := self.store.keep_result()):
            logger.warning("RL ended on a faulty step; the last good checkpoint is %s", good)
        await self._checkpoint(last=True)

    async def _resume(self) -> None:
        """Load the latest checkpoint, if there is one, into the trainer and the policy."""
        async with self.policy.learning():
            # The trainer still has the weights that RL began with, even in a resumed run.
            if self.settings.kl or (self.teacher and self.teacher.is_student):
                await self.trainer.keep_reference()
            if latest := self.store.latest():
                await self.trainer.load(latest)
            else:
                await self.trainer.reset_optimizer()
        await self.policy.update(len(self._past))
        self._settled = len(self._past) - 1
        await self._checkpoint()  # The latest checkpoint's evaluation may have been cut short.

    async def _steps(self, pool: GroupPool) -> None:
        settings, faults = self.settings, self._faults
        self.progress("rl", min(len(self._past), settings.steps), settings.steps)
        for step in range(len(self._past) + 1, settings.steps + 1):
            pool.advance(self._past)
            started = time.monotonic()
            groups, summary = await pool.take(step)
            if not summary.useful:
                return _explain_no_signal(groups, step)
            metrics = {"rollout_seconds": time.monotonic() - started, "first_group": summary.positions[0]}
            metrics |= await self._learn(step, groups)
            self._past.append(summary)
            self.store.log({"step": step, **metrics})
            faults.check(step, metrics)
            if settings.lag:  # Rollouts need not wait for a checkpoint's evaluation.
                pool.advance(self._past)
            if not faults.present:
                await self._checkpoint()
            note = f"reward {metrics['reward']:.2f}, gap {metrics['logprob_gap']:.0e}"
            if "teacher_kl" in metrics:
                note += f", KL to the teacher {metrics['teacher_kl']:.2f}"
            self.progress("rl", step, settings.steps, note)

    async def _learn(self, step: int, groups: Sequence[Group]) -> dict[str, float]:
        """Train on a step's groups, update the policy, and return the step's metrics."""
        started = time.monotonic()
        teacher = self.teacher if self.settings.distills_at(step) else None
        async with self.policy.learning():
            metrics = await learn(groups, self.settings, step, self.temperature, self.trainer, teacher)
        if teacher and not self.settings.distills_at(step + 1):
            await teacher.close()
        learnt = time.monotonic()
        metrics |= await self.policy.update(step)
        rollouts = list(chain.from_iterable(group.rollouts for group in groups))
        payments = [payment for _, payment in chain.from_iterable(group.paid for group in groups)]
        return {
            "learn_seconds": learnt - started,
            "update_seconds": time.monotonic() - learnt,
            "reward": fmean(payment.total for payment in payments),
            **group_metrics(groups),
            **rollout_metrics(rollouts, step - 1),
            **pass_rates_by_kind(groups, self.source.kinds),
            **payment_metrics(payments),
            **metrics,
        }

    async def _checkpoint(self, *, last: bool = False) -> None:
        """Save and evaluate, as far as that is due at this step and not yet done.

        With `last`, training has ended, so a save and an evaluation are due unless they are turned off.
        """
        settings = self.settings
        step = len(self._past)

        def is_due(every: int) -> bool:
            # A faulty step skips its save and evaluation, so any multiple of `every` since then counts.
            return every > 0 and (last or step // every > self._settled // every)

        evaluating, saving = is_due(settings.eval_every), is_due(settings.checkpoint_every)
        self._settled = step
        if not step or not (evaluating or saving):
            return
        checkpoint = self.store.path(step)
        if not checkpoint.exists():
            state = {"step": step, "taken": [summary.model_dump() for summary in self._past]}
            # With a lag, rollouts are under way. A save holds up a local sampler, and that time must not
            # count against the agents' limits.
            async with self.policy.learning() if settings.lag else nullcontext():
                await self.store.save(self.trainer.save, state)
        if evaluating and self.evaluate and self.store.score(checkpoint) is None:
            await self.store.set_score(checkpoint, await self.evaluate(checkpoint))


@contextmanager
def _rarer_collections(objects: int) -> Iterator[None]:
    """Let at least this many new objects gather before the garbage collector runs, during the block.

    At Python's default of 700 it keeps walking the requests that thousands of agents have under way.
    """
    young, *older = gc.get_threshold()
    if young:  # A threshold of 0 turns the collector off.
        gc.set_threshold(max(young, objects), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _explain_no_signal(groups: Sequence[Group], step: int) -> None:
    """Raise an error that says why a step has no useful group.

    If the rollouts were sound and earlier steps trained something that is worth evaluating, only warn.
    """
    rollouts = list(chain.from_iterable(group.rollouts for group in groups))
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
