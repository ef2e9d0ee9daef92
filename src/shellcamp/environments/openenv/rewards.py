"""How the rewards of an episode's steps become its own."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

from shellcamp.core.openenv import Remote
from shellcamp.core.scoring import Score


def is_finite(value: object) -> TypeGuard[float]:
    """`math.isfinite` would overflow on a huge integer."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


class EpisodeRewards:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._rewards: list[float] = []
        self._steps = 0
        self._no_verdict = ""
        self.ended = False
        """By the server's word, or by the closing action."""
        self.cut = ""
        """How the agent broke the episode off, which forfeits what it has earned."""

    @property
    def over(self) -> bool:
        return self.ended or bool(self.cut)

    def add(self, answer: Mapping[str, Any], *, closing: bool = False) -> None:
        reward = answer.get("reward")
        self.ended = closing or bool(answer.get("done"))
        self._steps += 1
        if is_finite(reward):
            self._rewards.append(float(reward))
        elif reward is not None:
            self._no_verdict = f"the server gave {repr(reward)[:40]} as a reward, which is no finite number"
        elif self.ended:
            self._no_verdict = "the server ended the episode with a null reward, which is no verdict"

    def score(self) -> Score:
        remote, rewards, cut = self._remote, self._rewards, self.cut
        if self._no_verdict:
            return Score(name="reward", value=None, explanation=self._no_verdict)
        steps = f"{self._steps} step{'s' * (self._steps != 1)}"
        explanation = cut or (f"ended after {steps}" if self.ended else f"left unfinished after {steps}")
        value = remote.unfinished or 0.0
        if rewards and not cut and (self.ended or remote.unfinished is None):
            value = {"last": rewards[-1], "sum": sum(rewards), "max": max(rewards)}[remote.reward]
        if not math.isfinite(value):
            return Score(name="reward", value=None, explanation="the sum of the rewards is no finite number")
        return Score(name="reward", value=value, explanation=explanation)

    def warnings(self) -> Iterator[str]:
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
