"""A rubric, which computes the training reward as a weighted sum of parts.

Each part is built in, or is a function of the user's own. The built-in parts go by the calls that a rollout
recorded, and never by what a model or a tool says happened. docs/rewards.md#parts lists their values.
"""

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

_ATROPOS = {
    "correctness": 0.5,
    "format": 0.2,
    "final_answer": 0.1,
    "execution": 0.1,
    "efficiency": 0.1,
    "long_answer": -1,
}
"""The weights of the preset `atropos`, which come from the RL framework of that name."""
_START_OF_CODE = re.compile(r"```|<code>|^[ \t]*Code:", re.M)
_THOUGHT = re.compile(r"^[ \t*_#]*Thought[*_]*:\W*\w", re.M)
"""Matches a line that starts with `Thought:`, perhaps in Markdown, and the first letter of the thought."""
_CLOSE_CALL_CREDIT = 0.5
_FREE_ANSWER_CHARACTERS = 2000
_PENALTY_CHARACTERS = 10_000
"""A long answer loses a whole point for this many characters beyond the free ones."""
_MAX_LENGTH_PENALTY = 0.3

_OwnPart = Callable[[Rollout, Task], float | None]


class PartScore(Record):
    """What one part of a rubric gave one rollout."""

    weight: float
    value: float | None
    """The value before its weight. It is None where the part does not apply, and then adds nothing."""


class Rubric:
    """Scores rollouts by the parts that `[reward]` names. Making one loads the user's functions."""

    def __init__(self, settings: RewardSettings, agent: AgentSettings) -> None:
        self._agent = agent
        self._floor = settings.floor
        self._parts = settings.parts
        if settings.preset == "atropos":
            preset = {name: PartSettings(weight=weight) for name, weight in _ATROPOS.items()}
            self._parts = preset | settings.parts
            self._floor = 0 if settings.floor is None else settings.floor
        # The task's own reward is a part by default. Otherwise a recipe that lists one small part would
        # silently stop paying for solving the task.
        if not self._parts.keys() & {"task", "correctness"}:
            self._parts = {"task": PartSettings(weight=1)} | self._parts
        self._own = {name: _load(name, part.function) for name, part in self._parts.items() if part.function}
        if unknown := self._parts.keys() - self._own.keys() - BUILT_IN.keys():
            name = min(unknown)
            raise InputError(
                f"reward.parts.{name} is not built in, and names no function; {suggest(name, BUILT_IN)}"
            )
        judge_pays = settings.judge and settings.judge.alpha
        if not judge_pays and not any(part.weight for part in self._parts.values()):
            raise InputError("reward.parts: every weight is 0, so nothing would be learnt; raise one")

    def parts(self, rollout: Rollout, task: Task, earned: float) -> dict[str, PartScore]:
        """Score a rollout on each part. `earned` is the task's reward."""
        facts = RolloutFacts(rollout, earned, self._agent.for_kind(task.kind))
        scores = {}
        for name, part in self._parts.items():
            value = self._call_own(name, rollout, task) if part.function else BUILT_IN[name](facts)
            scores[name] = PartScore(weight=part.weight, value=value)
        return scores

    def total(self, parts: dict[str, PartScore]) -> float:
        """Return the weighted sum of the parts, raised to the floor if there is one."""
        total = math.fsum(part.weight * (part.value or 0) for part in parts.values())
        return total if self._floor is None else max(self._floor, total)

    def _call_own(self, name: str, rollout: Rollout, task: Task) -> float | None:
        setting = f"reward.parts.{name} = {self._parts[name].function!r}"
        return finite_or_none(lambda: self._own[name](rollout, task), setting, task.name)


def finite_or_none(function: Callable[[], float | None], setting: str, task: str) -> float | None:
    """Call a reward function of the user's, which must return a finite number or None.

    Any other result, and any exception, becomes an InputError that names the `setting` and the `task`.
    """
    try:
        value = function()
        if value is not None and not math.isfinite(value):
            raise ValueError(f"{value} is not finite")
    except Exception as error:
        raise InputError(f"{setting} failed on {task}: {error!r}") from error
    return None if value is None else float(value)


def _load(name: str, reference: str) -> _OwnPart:
    """Load the user's function for a part, and check that it can be called with a rollout and a task."""
    key = f"reward.parts.{name}.function"
    function: _OwnPart = load_object(key, reference)
    try:
        inspect.signature(function).bind("rollout", "task")
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} = {reference!r}: must be a function of (rollout, task); {error}") from error
    if inspect.iscoroutinefunction(function):
        raise InputError(f"{key} = {reference!r}: is async; make it a plain function")
    return function


@dataclass(frozen=True)
class RolloutFacts:
    """A rollout, with what several built-in parts need to know about it.

    A reply is identified by the index of its turn.
    """

    rollout: Rollout
    earned: float
    """The task's reward."""
    agent: AgentSettings
    """The settings of the agent for the task's kind."""

    @cached_property
    def action_turns(self) -> list[int]:
        """The indices of the turns in which the model was asked to act, and not just for text."""
        return [index for index, turn in enumerate(self.rollout.turns) if not turn.aside]

    @cached_property
    def failed(self) -> dict[int | None, bool]:
        """For each reply that led to calls, whether any of them failed.

        Replies are counted and not calls, since agents differ in how many calls they make of one reply.
        """
        failed: dict[int | None, bool] = {}
        for call in self.rollout.calls or ():
            failed[call.turn] = failed.get(call.turn, False) or call.failed
        return failed

    @property
    def tried(self) -> bool:
        """Whether the agent passed, or saw a result before its last reply.

        An agent that gives up at once must not be paid for having been clean or quick.
        """
        last = self.action_turns[-1] if self.action_turns else None
        return self.rollout.passed or any(turn not in (None, last) for turn in self.failed)

    def is_whole(self, index: int) -> bool:
        """Tell whether a reply is neither empty nor cut off."""
        turn = self.rollout.turns[index]
        return bool(turn.reply.content.strip() or turn.reply.tool_calls) and not turn.truncated

    def score(self, name: str) -> float | None:
        """Return the value of the rollout's score of this name, if it has one."""
        return next((score.value for score in self.rollout.scores if score.name == name), None)


def _correctness(facts: RolloutFacts) -> float:
    """Return the task's reward, with half credit for a close call on a question."""
    if facts.score("close_call") and not facts.rollout.passed:
        return max(facts.earned, _CLOSE_CALL_CREDIT)
    return facts.earned


def _format(facts: RolloutFacts) -> float:
    """Return the share of replies that the agent could act on.

    If the agent's prompt asks for a thought before the code, that thought earns half of a reply's mark.
    """
    rollout = facts.rollout
    asks_for_thought = spec_of(facts.agent).asks_for_thought(facts.agent)

    def mark(index: int) -> float:
        was_acted_on = index in facts.failed or index in rollout.submissions
        is_usable = facts.is_whole(index) and was_acted_on
        if not asks_for_thought:
            return float(is_usable)
        before_code = _START_OF_CODE.split(rollout.turns[index].reply.content, maxsplit=1)[0]
        has_thought = bool(_THOUGHT.search(before_code))
        return (float(is_usable) + float(has_thought)) / 2

    return sum(map(mark, facts.action_turns)) / max(1, len(facts.action_turns))


def _final_answer(facts: RolloutFacts) -> float:
    """Return 1 if the agent handed its work in, with an answer where the task takes one."""
    rollout = facts.rollout
    if rollout.stop != "submitted" or facts.score("answer_length") == 0:
        return 0.0
    # The tools agent also ends at a reply that is empty or cut off, which hands nothing in.
    if rollout.submissions and not facts.is_whole(rollout.submissions[-1]):
        return 0.0
    return 1.0


def _execution(facts: RolloutFacts) -> float:
    """Return the share of the replies with calls in which no call failed."""
    if not facts.tried:
        return 0
    return 1 - sum(facts.failed.values()) / max(1, len(facts.failed))


def _efficiency(facts: RolloutFacts) -> float:
    """Return 1 for up to 75% of the allowed turns, and then less, down to 0.5 at 87.5%."""
    if not facts.tried:
        return 0
    # All turns count, even those that only asked for a summary, since they use up `agent.max_turns` too.
    used = len(facts.rollout.turns) / facts.agent.max_turns
    return min(1, max(0.5, 4 * (1 - used)))


def _long_answer(facts: RolloutFacts) -> float:
    """Return the penalty for a long answer.

    If the task takes no answer, the reply with which the agent submitted is measured, unless it made a call.
    """
    length = facts.score("answer_length")
    if length is None:
        closing = [index for index in facts.rollout.submissions if index not in facts.failed]
        length = max((len(facts.rollout.turns[index].reply.content) for index in closing), default=0)
    return min(_MAX_LENGTH_PENALTY, max(0, length - _FREE_ANSWER_CHARACTERS) / _PENALTY_CHARACTERS)


BUILT_IN: dict[str, Callable[[RolloutFacts], float]] = {
    "task": lambda facts: facts.earned,
    "correctness": _correctness,
    "format": _format,
    "final_answer": _final_answer,
    "execution": _execution,
    "efficiency": _efficiency,
    "long_answer": _long_answer,
}
"""The built-in parts by name."""
