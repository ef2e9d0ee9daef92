"""Combine the rewards of an OpenEnv episode's steps into one score.

A step is one action of the agent, which the server may answer with a reward. The closing action is an extra
step at the end, which asks the server for its verdict.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

from shellcamp.core.openenv import Remote
from shellcamp.core.scoring import Score


def is_finite(value: object) -> TypeGuard[float]:
    """Tell whether a value is a finite number. `math.isfinite` would overflow on a huge integer."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


class EpisodeRewards:
    """Collects the rewards of one episode's steps, and keeps track of how the episode ended."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._rewards: list[float] = []
        self._steps = 0
        self._no_verdict_reason = ""
        self.ended = False
        """Whether the server said that the episode is done, or the closing action was answered."""
        self.abort_reason = ""
        """How the agent broke the episode off, if it did. That forfeits what it has earned."""

    @property
    def over(self) -> bool:
        """Whether no further action can be taken."""
        return self.ended or bool(self.abort_reason)

    def add(self, answer: Mapping[str, Any], *, closing: bool = False) -> None:
        """Record the server's answer to a step. The answer to the `closing` action ends the episode."""
        reward = answer.get("reward")
        self.ended = closing or bool(answer.get("done"))
        self._steps += 1
        if is_finite(reward):
            self._rewards.append(float(reward))
        elif reward is not None:
            shown = repr(reward)[:40]
            self._no_verdict_reason = f"the server gave {shown} as a reward, which is no finite number"
        elif self.ended:
            self._no_verdict_reason = "the server ended the episode with a null reward, which is no verdict"

    def score(self) -> Score:
        """Return the episode's reward so far. Its value is None if the server gave no verdict."""
        if self._no_verdict_reason:
            return Score(name="reward", value=None, explanation=self._no_verdict_reason)
        value = self._value()
        if not math.isfinite(value):
            return Score(name="reward", value=None, explanation="the sum of the rewards is no finite number")
        steps = "1 step" if self._steps == 1 else f"{self._steps} steps"
        ending = f"ended after {steps}" if self.ended else f"left unfinished after {steps}"
        return Score(name="reward", value=value, explanation=self.abort_reason or ending)

    def _value(self) -> float:
        rewards, fixed_reward = self._rewards, self._remote.unfinished
        gets_fixed_reward = not self.ended and fixed_reward is not None
        if self.abort_reason or gets_fixed_reward or not rewards:
            return fixed_reward or 0.0
        return {"last": rewards[-1], "sum": sum(rewards), "max": max(rewards)}[self._remote.reward]

    def warnings(self) -> Iterator[str]:
        """Yield the reasons why counting an unfinished episode in the default way may mislead."""
        if self._remote.unfinished is not None:
            return
        if min(self._rewards, default=0) < 0:
            yield (
                "the OpenEnv server gives negative rewards, so giving up may pay; "
                "set tasks.openenv.unfinished to the worst that an episode can earn"
            )
        if self._steps and not (self._rewards or self.ended):
            yield (
                "an episode that the agent left before the OpenEnv server gave any reward counts as 0; "
                "if the server grades only when asked, set tasks.openenv.closing_action"
            )
