"""The built-in parts of a rubric. They go by what happened, never by what a model or a tool says happened."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from shellcamp.agents.spec import spec_of
from shellcamp.core.records import Rollout
from shellcamp.recipe import AgentSettings

_CODE = re.compile(r"```|<code>|^[ \t]*Code:", re.M)
_THOUGHT = re.compile(r"^[ \t*_#]*Thought[*_]*:\W*\w", re.M)


@dataclass(frozen=True)
class Episode:
    rollout: Rollout
    earned: float
    """The task's reward."""
    agent: AgentSettings
    """For the task's kind."""

    @cached_property
    def steps(self) -> list[int]:
        """The turns in which the model was asked to act."""
        return [index for index, turn in enumerate(self.rollout.turns) if not turn.aside]

    @cached_property
    def failed(self) -> dict[int | None, bool]:
        """By reply, since agents differ in how many calls they make of one."""
        failed: dict[int | None, bool] = {}
        for call in self.rollout.calls or ():
            failed[call.turn] = failed.get(call.turn, False) or call.failed
        return failed

    @property
    def tried(self) -> bool:
        """It passed, or saw a result before its last reply. Giving up at once is neither clean nor quick."""
        last = self.steps[-1] if self.steps else None
        return self.rollout.passed or any(turn not in (None, last) for turn in self.failed)

    def whole(self, index: int) -> bool:
        """The reply is neither empty nor cut off."""
        turn = self.rollout.turns[index]
        return bool(turn.reply.content.strip() or turn.reply.tool_calls) and not turn.truncated

    def score(self, name: str) -> float | None:
        return next((score.value for score in self.rollout.scores if score.name == name), None)


def _correctness(episode: Episode) -> float:
    return (
        max(episode.earned, 0.5)
        if episode.score("close_call") and not episode.rollout.passed
        else episode.earned
    )


def _format(episode: Episode) -> float:
    """The share of replies that the agent could act on. Where a thought is asked for, it is half."""
    agent, rollout = episode.agent, episode.rollout
    asked = spec_of(agent).asks_for_thought(agent)

    def form(index: int) -> float:
        usable = episode.whole(index) and (index in episode.failed or index in rollout.submissions)
        if not asked:
            return usable
        before_code = _CODE.split(rollout.turns[index].reply.content, maxsplit=1)[0]
        return (usable + bool(_THOUGHT.search(before_code))) / 2

    return sum(map(form, episode.steps)) / max(1, len(episode.steps))


def _final_answer(episode: Episode) -> float:
    """The tools agent also ends at a reply that is empty or cut off, which hands nothing in."""
    meant = all(map(episode.whole, episode.rollout.submissions[-1:]))
    return float(episode.rollout.stop == "submitted" and meant and episode.score("answer_length") != 0)


def _execution(episode: Episode) -> float:
    """The share of the replies with calls in which none failed."""
    return 1 - sum(episode.failed.values()) / max(1, len(episode.failed)) if episode.tried else 0


def _efficiency(episode: Episode) -> float:
    # Asides count, since they use up the limit too.
    used = len(episode.rollout.turns) / episode.agent.max_turns
    return min(1, max(0.5, 4 * (1 - used))) if episode.tried else 0


def _long_answer(episode: Episode) -> float:
    """A penalty. Where the task takes no answer, a closing reply without calls stands for one."""
    if (length := episode.score("answer_length")) is None:
        closing = [index for index in episode.rollout.submissions if index not in episode.failed]
        length = max((len(episode.rollout.turns[index].reply.content) for index in closing), default=0)
    return min(0.3, max(0, length - 2000) / 10_000)


BUILT_IN: dict[str, Callable[[Episode], float]] = {
    "task": lambda episode: episode.earned,
    "correctness": _correctness,
    "format": _format,
    "final_answer": _final_answer,
    "execution": _execution,
    "efficiency": _efficiency,
    "long_answer": _long_answer,
}
