"""A weighted sum of parts, built in or the user's own."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import InputError, suggest
from shellcamp.core.plugins import load_object
from shellcamp.core.records import Rollout
from shellcamp.core.task import Record, Task
from shellcamp.recipe import AgentSettings
from shellcamp.recipe.reward import PartSettings, RewardSettings

_CODE = re.compile(r"```|<code>|^[ \t]*Code:", re.M)
_THOUGHT = re.compile(r"^[ \t*_#]*Thought[*_]*:\W*\w", re.M)


@dataclass(frozen=True)
class RolloutFacts:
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


def _correctness(episode: RolloutFacts) -> float:
    return (
        max(episode.earned, 0.5)
        if episode.score("close_call") and not episode.rollout.passed
        else episode.earned
    )


def _format(episode: RolloutFacts) -> float:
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


def _final_answer(episode: RolloutFacts) -> float:
    """The tools agent also ends at a reply that is empty or cut off, which hands nothing in."""
    meant = all(map(episode.whole, episode.rollout.submissions[-1:]))
    return float(episode.rollout.stop == "submitted" and meant and episode.score("answer_length") != 0)


def _execution(episode: RolloutFacts) -> float:
    """The share of the replies with calls in which none failed."""
    return 1 - sum(episode.failed.values()) / max(1, len(episode.failed)) if episode.tried else 0


def _efficiency(episode: RolloutFacts) -> float:
    # Asides count, since they use up the limit too.
    used = len(episode.rollout.turns) / episode.agent.max_turns
    return min(1, max(0.5, 4 * (1 - used))) if episode.tried else 0


def _long_answer(episode: RolloutFacts) -> float:
    """A penalty. Where the task takes no answer, a closing reply without calls stands for one."""
    if (length := episode.score("answer_length")) is None:
        closing = [index for index in episode.rollout.submissions if index not in episode.failed]
        length = max((len(episode.rollout.turns[index].reply.content) for index in closing), default=0)
    return min(0.3, max(0, length - 2000) / 10_000)


BUILT_IN: dict[str, Callable[[RolloutFacts], float]] = {
    "task": lambda episode: episode.earned,
    "correctness": _correctness,
    "format": _format,
    "final_answer": _final_answer,
    "execution": _execution,
    "efficiency": _efficiency,
    "long_answer": _long_answer,
}


_ATROPOS = {
    "correctness": 0.5,
    "format": 0.2,
    "final_answer": 0.1,
    "execution": 0.1,
    "efficiency": 0.1,
    "long_answer": -1,
}
_Function = Callable[[Rollout, Task], float | None]


class PartScore(Record):
    weight: float
    value: float | None
    """None where the part does not apply. It then adds nothing."""


class Rubric:
    def __init__(self, settings: RewardSettings, agent: AgentSettings) -> None:
        self._agent, self._floor, self._parts = agent, settings.floor, settings.parts
        if settings.preset == "atropos":
            self._parts = {name: PartSettings(weight=w) for name, w in _ATROPOS.items()} | settings.parts
            self._floor = 0 if settings.floor is None else settings.floor
        # Or adding one small part would silently stop paying for the task.
        if not self._parts.keys() & {"task", "correctness"}:
            self._parts = {"task": PartSettings(weight=1)} | self._parts
        self._own = {name: _load(name, part.function) for name, part in self._parts.items() if part.function}
        for name in sorted(self._parts.keys() - self._own.keys() - BUILT_IN.keys()):
            raise InputError(
                f"reward.parts.{name} is not built in, and names no function; {suggest(name, BUILT_IN)}"
            )
        if not any(part.weight for part in self._parts.values()) and not (
            settings.judge and settings.judge.alpha
        ):
            raise InputError("reward.parts: every weight is 0, so nothing would be learnt; raise one")

    def parts(self, rollout: Rollout, task: Task, earned: float) -> dict[str, PartScore]:
        """`earned` is the task's reward."""
        episode = RolloutFacts(rollout, earned, self._agent.for_kind(task.kind))
        return {
            name: PartScore(
                weight=part.weight,
                value=self._call(name, rollout, task) if part.function else BUILT_IN[name](episode),
            )
            for name, part in self._parts.items()
        }

    def total(self, parts: dict[str, PartScore]) -> float:
        total = math.fsum(part.weight * (part.value or 0) for part in parts.values())
        return total if self._floor is None else max(self._floor, total)

    def _call(self, name: str, rollout: Rollout, task: Task) -> float | None:
        setting = f"reward.parts.{name} = {self._parts[name].function!r}"
        return finite_or_none(lambda: self._own[name](rollout, task), setting, task.name)


def finite_or_none(function: Callable[[], float | None], setting: str, task: str) -> float | None:
    """What the user's function gives. Anything else is a fault of the `setting` that names it."""
    try:
        value = function()
        if value is not None and not math.isfinite(value):
            raise ValueError(f"{value} is not finite")
    except Exception as error:
        raise InputError(f"{setting} failed on {task}: {error!r}") from error
    return None if value is None else float(value)


def _load(name: str, reference: str) -> _Function:
    key = f"reward.parts.{name}.function"
    function: _Function = load_object(key, reference)
    try:
        inspect.signature(function).bind("rollout", "task")
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} = {reference!r}: must be a function of (rollout, task); {error}") from error
    if inspect.iscoroutinefunction(function):
        raise InputError(f"{key} = {reference!r}: is async; make it a plain function")
    return function
