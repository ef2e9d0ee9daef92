"""What a rollout is paid in training. Evaluation reports `Rollout.reward`, whatever is set here.

In order: the task's reward, the rubric over it, a forfeit, the judge's bonus, the length penalty.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from shellcamp.core.plugins import load_object
from shellcamp.core.records import Rollout
from shellcamp.core.scoring import counted_reward
from shellcamp.core.task import Task
from shellcamp.recipe import Recipe, RlSettings
from shellcamp.rewards.judge import Judge
from shellcamp.rewards.payment import Payment, bonuses
from shellcamp.rewards.rubric import Rubric, finite_or_none

_DIGITS = 9
"""Sums that are equal but for rounding would pass for a signal, which `grpo` scales to full size."""


class TrainingReward:
    def __init__(self, recipe: Recipe, cache: Path) -> None:
        """`cache` is the folder for the judge's answers."""
        self._settings = settings = recipe.rl or RlSettings()
        self._function = load_object("rl.reward", settings.reward) if settings.reward else self._task_reward
        self._rubric = Rubric(recipe.reward, recipe.agent) if recipe.reward else None
        judge = recipe.reward.judge if recipe.reward else None
        self._judge = Judge(judge, cache) if judge else None
        self._alpha = judge.alpha if judge else 0.0

    async def __call__(self, task: Task, group: Sequence[Rollout]) -> list[tuple[Rollout, Payment]]:
        """Those with a verdict, each with its payment. Errors take no part."""
        earned = [(rollout, self._earned(rollout)) for rollout in group if rollout.reward is not None]
        paid = [(rollout, self._pay(task, rollout, value)) for rollout, value in earned if value is not None]
        if paid and self._judge:
            paid = await self._judged(self._judge, paid)
        return self._less_length(paid) if paid and self._settings.length_penalty else paid

    def solved(self, rollout: Rollout) -> bool:
        return (self._task_reward(rollout) or 0) >= 1 and not self._forfeits(rollout)

    def _task_reward(self, rollout: Rollout) -> float | None:
        if self._settings.tampered == "keep" and rollout.verifier_reward is not None:
            return counted_reward(rollout.verifier_reward, rollout.scores, tampering=())
        return rollout.reward

    def _forfeits(self, rollout: Rollout) -> bool:
        tampered = bool(rollout.tampering) and self._settings.tampered == "zero"
        return tampered or (rollout.stop != "submitted" and self._settings.unsubmitted == "zero")

    def _earned(self, rollout: Rollout) -> float | None:
        if self._forfeits(rollout):
            return min(0.0, rollout.reward or 0.0)
        setting = f"rl.reward = {self._settings.reward!r}"
        return finite_or_none(lambda: self._function(rollout), setting, rollout.key.task)

    def _pay(self, task: Task, rollout: Rollout, earned: float) -> Payment:
        parts, total, forfeited = {}, earned, self._forfeits(rollout)
        if self._rubric:
            parts = self._rubric.parts(rollout, task, earned)
            total = round(self._rubric.total(parts), _DIGITS)
        total = min(0.0, total) if forfeited else total  # Its penalties stand.
        return Payment(key=rollout.key, earned=earned, parts=parts, forfeited=forfeited, total=total)

    async def _judged(
        self, judge: Judge, paid: list[tuple[Rollout, Payment]]
    ) -> list[tuple[Rollout, Payment]]:
        judgements = await judge([rollout for rollout, _ in paid])
        extra = bonuses(judgements, [self.solved(rollout) for rollout, _ in paid], self._alpha)
        judged = []
        for (rollout, payment), judgement, bonus in zip(paid, judgements, extra, strict=True):
            update = {"judgement": judgement, "bonus": bonus, "total": round(payment.total + bonus, _DIGITS)}
            judged.append((rollout, payment.model_copy(update=update)))
        return judged

    def _less_length(self, paid: list[tuple[Rollout, Payment]]) -> list[tuple[Rollout, Payment]]:
        # Scaled by the pass rate, or giving up at once would be the best way through a hard task.
        scale = self._settings.length_penalty * fmean(self.solved(rollout) for rollout, _ in paid)
        lengths = [sum(turn.tokens for turn in rollout.turns) for rollout, _ in paid]
        costs = [scale * length / max(1, *lengths) for length in lengths]
        return [
            (rollout, payment.model_copy(update={"length_penalty": cost, "total": payment.total - cost}))
            for (rollout, payment), cost in zip(paid, costs, strict=True)
        ]
