"""Compute a rollout's training reward. Evaluation reports `Rollout.reward`, whatever is set here.

The reward is built up in this order, and a `Payment` records each part.

1. The rollout earns the task's reward, or what the function `rl.reward` makes of the rollout.
2. The rubric of `[reward]` combines that with its other parts.
3. A rollout that tampered or did not submit may forfeit its reward. It then gets at most 0.
4. The judge adds a bonus to rollouts that solved the task.
5. The length penalty is taken off.

A rubric is a weighted combination of rewards, and the judge is a model that rates the rollouts. A rollout has
a verdict if it got a reward, and did not end in an error. It tampered if it cheated on the grading.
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
"""The decimals to which a total is rounded.

Otherwise equal rewards could differ by a floating-point error, which `grpo` would scale up to a full
advantage.
"""


class TrainingReward:
    """Computes the training rewards of a group, as a recipe's `[rl]` and `[reward]` define them."""

    def __init__(self, recipe: Recipe, cache: Path) -> None:
        """`cache` is the folder for the judge's answers."""
        self._settings = settings = recipe.rl or RlSettings()
        self._function = load_object("rl.reward", settings.reward) if settings.reward else self._task_reward
        self._rubric = Rubric(recipe.reward, recipe.agent) if recipe.reward else None
        judge = recipe.reward.judge if recipe.reward else None
        self._judge = Judge(judge, cache) if judge else None
        self._alpha = judge.alpha if judge else 0.0

    async def __call__(self, task: Task, group: Sequence[Rollout]) -> list[tuple[Rollout, Payment]]:
        """Return the rollouts that have a verdict, each with its payment. Errors take no part."""
        earned = [(rollout, self._earned(rollout)) for rollout in group if rollout.reward is not None]
        paid = [(rollout, self._pay(task, rollout, value)) for rollout, value in earned if value is not None]
        if paid and self._judge:
            paid = await self._with_judge_bonus(self._judge, paid)
        if paid and self._settings.length_penalty:
            paid = self._with_length_penalty(paid)
        return paid

    def solved(self, rollout: Rollout) -> bool:
        """Tell whether a rollout got the task's full reward, and did not forfeit it."""
        return (self._task_reward(rollout) or 0) >= 1 and not self._forfeits(rollout)

    def _task_reward(self, rollout: Rollout) -> float | None:
        """Return the rollout's reward. With `rl.tampered = "keep"`, tampering does not set it to 0."""
        if self._settings.tampered == "keep" and rollout.verifier_reward is not None:
            return counted_reward(rollout.verifier_reward, rollout.scores, tampering=())
        return rollout.reward

    def _forfeits(self, rollout: Rollout) -> bool:
        tampered = bool(rollout.tampering) and self._settings.tampered == "zero"
        unsubmitted = rollout.stop != "submitted" and self._settings.unsubmitted == "zero"
        return tampered or unsubmitted

    def _earned(self, rollout: Rollout) -> float | None:
        """Return the reward before the rubric. It is None if `rl.reward` gives this rollout no verdict."""
        if self._forfeits(rollout):
            return min(0.0, rollout.reward or 0.0)
        setting = f"rl.reward = {self._settings.reward!r}"
        return finite_or_none(lambda: self._function(rollout), setting, rollout.key.task)

    def _pay(self, task: Task, rollout: Rollout, earned: float) -> Payment:
        """Apply the rubric and any forfeit to what a rollout earned."""
        parts = {}
        total = earned
        if self._rubric:
            parts = self._rubric.parts(rollout, task, earned)
            total = round(self._rubric.total(parts), _DIGITS)
        forfeited = self._forfeits(rollout)
        if forfeited:
            total = min(0.0, total)  # The rubric's penalties still stand.
        return Payment(key=rollout.key, earned=earned, parts=parts, forfeited=forfeited, total=total)

    async def _with_judge_bonus(
        self, judge: Judge, paid: list[tuple[Rollout, Payment]]
    ) -> list[tuple[Rollout, Payment]]:
        judgements = await judge([rollout for rollout, _ in paid])
        extra = bonuses(judgements, [self.solved(rollout) for rollout, _ in paid], self._alpha)
        judged = []
        for (rollout, payment), judgement, bonus in zip(paid, judgements, extra, strict=True):
            update = {"judgement": judgement, "bonus": bonus, "total": round(payment.total + bonus, _DIGITS)}
            judged.append((rollout, payment.model_copy(update=update)))
        return judged

    def _with_length_penalty(self, paid: list[tuple[Rollout, Payment]]) -> list[tuple[Rollout, Payment]]:
        # The penalty is scaled by the pass rate, or giving up at once would pay best on a hard task.
        scale = self._settings.length_penalty * fmean(self.solved(rollout) for rollout, _ in paid)
        lengths = [sum(turn.tokens for turn in rollout.turns) for rollout, _ in paid]
        costs = [scale * length / max(1, *lengths) for length in lengths]
        return [
            (rollout, payment.model_copy(update={"length_penalty": cost, "total": payment.total - cost}))
            for (rollout, payment), cost in zip(paid, costs, strict=True)
        ]
