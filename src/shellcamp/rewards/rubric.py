"""A weighted sum of parts, built in or the user's own."""

import inspect
import math
from collections.abc import Callable

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.plugins import load_object
from shellcamp.core.records import Rollout
from shellcamp.core.task import Record, Task
from shellcamp.recipe import AgentSettings
from shellcamp.recipe.reward import PartSettings, RewardSettings
from shellcamp.rewards.parts import BUILT_IN, Episode

_ATROPOS = {
    "correctness": 0.5,
    "format": 0.2,
    "final_answer": 0.1,
    "execution": 0.1,
    "efficiency": 0.1,
    "long_answer": -1,
}
_Function = Callable[[Rollout, Task], float | None]


class Part(Record):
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

    def parts(self, rollout: Rollout, task: Task, earned: float) -> dict[str, Part]:
        """`earned` is the task's reward."""
        episode = Episode(rollout, earned, self._agent.for_kind(task.kind))
        return {
            name: Part(
                weight=part.weight,
                value=self._call(name, rollout, task) if part.function else BUILT_IN[name](episode),
            )
            for name, part in self._parts.items()
        }

    def total(self, parts: dict[str, Part]) -> float:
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
