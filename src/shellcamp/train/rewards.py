"""What a rollout is paid in training. Evaluation reports the verifier's reward, whatever is set here."""

import math
from collections.abc import Sequence
from statistics import fmean

from shellcamp.core.errors import InputError
from shellcamp.core.plugins import load_object
from shellcamp.core.records import Rollout
from shellcamp.core.settings import RlSettings
from shellcamp.environments.steps import ALL_STEPS


def _earned(rollout: Rollout) -> float | None:
    """A mean over only the steps that ran would pay for stopping early."""
    return next((score.value for score in rollout.scores if score.name == ALL_STEPS), rollout.reward)


class TrainingReward:
    def __init__(self, settings: RlSettings) -> None:
        self._settings = settings
        self._function = load_object("rl.reward", settings.reward) if settings.reward else _earned

    def __call__(self, group: Sequence[Rollout]) -> list[tuple[Rollout, float]]:
        """Those with a verdict, each with its reward. Errors take no part."""
        paid = [(rollout, self._one(rollout)) for rollout in group if rollout.reward is not None]
        scored = [(rollout, reward) for rollout, reward in paid if reward is not None]
        if not (scored and self._settings.length_penalty):
            return scored
        # Scaled by the pass rate, or giving up at once would be the best way through a hard task.
        scale = self._settings.length_penalty * fmean(self.solved(rollout) for rollout, _ in scored)
        lengths = [sum(turn.tokens for turn in rollout.turns) for rollout, _ in scored]
        return [
            (rollout, reward - scale * length / max(1, *lengths))
            for (rollout, reward), length in zip(scored, lengths, strict=True)
        ]

    def solved(self, rollout: Rollout) -> bool:
        return rollout.passed and not self._forfeits(rollout)

    def _forfeits(self, rollout: Rollout) -> bool:
        tampered = bool(rollout.tampering) and self._settings.tampered == "zero"
        return tampered or (rollout.stop != "submitted" and self._settings.unsubmitted == "zero")

    def _one(self, rollout: Rollout) -> float | None:
        if self._forfeits(rollout):
            return min(0.0, rollout.reward or 0.0)
        try:
            value = self._function(rollout)
            if value is not None and not math.isfinite(value):
                raise ValueError(f"{value} is not finite")
        except Exception as error:
            raise InputError(
                f"rl.reward = {self._settings.reward!r} failed on {rollout.key.task}: {error!r}"
            ) from error
        return None if value is None else float(value)
