"""The built-in parts of a rubric. They read what was recorded, never what a model or a tool wrote."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from shellcamp.core.records import Rollout


@dataclass(frozen=True)
class Episode:
    rollout: Rollout
    earned: float
    """The task's reward."""
    max_turns: int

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

    def score(self, name: str) -> float | None:
        return next((score.value for score in self.rollout.scores if score.name == name), None)


def _correctness(episode: Episode) -> float:
    return (
        max(episode.earned, 0.5)
        if episode.score("close_call") and not episode.rollout.passed
        else episode.earned
    )


def _format(episode: Episode) -> float:
    """The share of replies that the agent could act on."""

    def usable(index: int) -> bool:
        turn = episode.rollout.turns[index]
        said = bool(turn.reply.content.strip() or turn.reply.tool_calls)
        return (
            said and not turn.truncated and (index in episode.failed or index in episode.rollout.submissions)
        )

    return sum(map(usable, episode.steps)) / max(1, len(episode.steps))


def _final_answer(episode: Episode) -> float:
    return float(episode.rollout.stop == "submitted" and episode.score("answer_length") != 0)


def _execution(episode: Episode) -> float:
    """The share of the replies with calls in which none failed."""
    return 1 - sum(episode.failed.values()) / max(1, len(episode.failed)) if episode.tried else 0


def _efficiency(episode: Episode) -> float:
    # Asides count, since they use up the limit too.
    used = len(episode.rollout.turns) / episode.max_turns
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
