"""Collect the groups of one RL step, replacing those that give no signal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shellcamp.core.errors import InputError
from shellcamp.core.plugins import load_object
from shellcamp.core.records import Key, Rollout, Task
from shellcamp.core.settings import RlSettings
from shellcamp.environments.steps import ALL_STEPS
from shellcamp.models.recorder import Responder
from shellcamp.rollout.runner import Runner, gather
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.order import TaskOrder


@dataclass(frozen=True)
class Group:
    rollouts: Sequence[Rollout]
    scored: Sequence[tuple[Rollout, float]]
    """Those with a verdict, each with its training reward. Errors take no part in advantages."""
    skipped: str | None = None
    """Why its task could not run."""

    @property
    def has_signal(self) -> bool:
        return len({reward for _, reward in self.scored}) > 1


def _earned(rollout: Rollout) -> float | None:
    """A mean over only the steps that ran would pay for stopping early."""
    return next((score.value for score in rollout.scores if score.name == ALL_STEPS), rollout.reward)


def load_reward(settings: RlSettings) -> Callable[[Rollout], float | None]:
    function = load_object("rl.reward", settings.reward) if settings.reward else _earned

    def checked(rollout: Rollout) -> float | None:
        if rollout.tampering and settings.tampered == "zero":
            return min(0.0, rollout.reward or 0.0)
        try:
            value = function(rollout)
            if value is not None and not math.isfinite(value):
                raise ValueError(f"{value} is not finite")
        except Exception as error:
            raise InputError(
                f"rl.reward = {settings.reward!r} failed on {rollout.key.task}: {error!r}"
            ) from error
        return None if value is None else float(value)

    return checked


class GroupSource:
    def __init__(
        self,
        tasks: Sequence[Task],
        settings: RlSettings,
        runner: Runner,
        responder: Responder,
        store: RolloutStore,
    ) -> None:
        self._order = TaskOrder(tasks, runner.recipe.seed)
        self._settings, self._runner, self._responder, self._store = settings, runner, responder, store
        self._reward = load_reward(settings)

    async def collect(self, start: int, signal_rate: float) -> list[Group]:
        """Groups from place `start` on, until enough give signal or the bound is reached.

        Replacements go in waves sized by the recent signal rate, since a lone group would waste the
        sampler's batch. Which groups run depends on rewards alone, never on timing.
        """
        groups: list[Group] = []
        while (missing := self._settings.groups - sum(group.has_signal for group in groups)) > 0:
            skipped = sum(group.skipped is not None for group in groups)
            size = min(
                math.ceil(missing / max(signal_rate, 0.125)),
                self._settings.max_groups - len(groups) + skipped,
            )
            if size <= 0 or skipped >= 10 * self._settings.max_groups:
                break
            first = start + len(groups)
            # The images of the next waves are built while this one runs.
            self._runner.prefetch(self._order[place] for place in range(first, first + 3 * size))
            groups += await gather(map(self._group, range(first, first + size)))
        return groups

    async def _group(self, place: int) -> Group:
        if (task := await self._runner.ready(self._order[place])).refusal:
            return Group((), (), task.refusal)
        keys = [Key(task=task.name, attempt=index, group=place) for index in range(self._settings.group_size)]
        rollouts = await gather(self._runner.run(task, key, self._responder, self._store) for key in keys)
        rewards = [(rollout, self._reward(rollout)) for rollout in rollouts if rollout.reward is not None]
        return Group(rollouts, [(rollout, reward) for rollout, reward in rewards if reward is not None])
