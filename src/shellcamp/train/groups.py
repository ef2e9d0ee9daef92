"""Collect the groups of one RL step, replacing those that give no signal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from shellcamp.core.concurrency import gather
from shellcamp.core.records import Key, Rollout
from shellcamp.core.task import Kind, Record, Task
from shellcamp.models.recorder import Responder
from shellcamp.recipe import RlSettings
from shellcamp.rewards.payment import Payment
from shellcamp.rollout.runner import Runner
from shellcamp.store.documents import write_document
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.order import TaskOrder, WeightedSet
from shellcamp.train.rewards import TrainingReward


@dataclass(frozen=True)
class Group:
    rollouts: Sequence[Rollout]
    paid: Sequence[tuple[Rollout, Payment]]
    """Those with a verdict."""
    kind: Kind
    skipped: str | None = None
    """Why its task could not run."""

    @property
    def scored(self) -> list[tuple[Rollout, float]]:
        return [(rollout, payment.total) for rollout, payment in self.paid]

    @property
    def has_signal(self) -> bool:
        return len({reward for _, reward in self.scored}) > 1


class Taken(Record):
    """What a step took from the task order. The list of these decides all later tasks."""

    groups: int
    """Dropped ones are used up too."""
    useful: int
    pass_rates: tuple[tuple[str, float], ...]


class GroupSource:
    """Steps that are under way together each take every (lag + 1)th place of the task order.

    So how many groups one of them needs never moves the others' tasks, whichever finishes first.
    """

    def __init__(
        self,
        sets: Sequence[WeightedSet],
        settings: RlSettings,
        runner: Runner,
        responder: Responder,
        store: RolloutStore,
    ) -> None:
        self._order = TaskOrder(sets, runner.recipe.seed)
        self._reward = TrainingReward(runner.recipe, store.judgements)
        self._settings, self._runner, self._responder, self._store = settings, runner, responder, store
        self._stride = settings.lag + 1
        self.kinds = sorted({task.kind for each in sets for task in each.tasks})

    def first_place(self, step: int, past: Sequence[Taken]) -> int:
        lane = (step - 1) % self._stride
        return lane + self._stride * sum(each.groups for each in past[lane : step - 1 : self._stride])

    async def collect(self, step: int, past: Sequence[Taken]) -> list[Group]:
        """Groups until enough can be trained on, or the bound is reached.

        Replacements go in waves sized by the recent share of useful groups, since a lone group would
        waste the sampler's batch.
        """
        # A resumed run knows more than was known when this step was first admitted.
        past = past[: max(0, step - self._stride)]
        settings, start, task_at = self._settings, self.first_place(step, past), self._choice(past)
        share = 1.0
        for each in past:
            share = (share + each.useful / each.groups) / 2
        groups: list[Group] = []
        while (missing := settings.groups - len(self.useful(groups))) > 0:
            skipped = sum(group.skipped is not None for group in groups)
            size = min(math.ceil(missing / max(share, 0.125)), settings.max_groups - len(groups) + skipped)
            if size <= 0 or skipped >= 10 * settings.max_groups:
                break
            places = [start + self._stride * (len(groups) + index) for index in range(3 * size)]
            # The images of the next waves are built while this one runs.
            self._runner.prefetch(map(task_at, places))
            groups += await gather(self._group(task_at(place), place) for place in places[:size])
        return groups

    def useful(self, groups: Sequence[Group]) -> list[Group]:
        keep = self._settings.flat_groups == "keep"
        return [group for group in groups if group.has_signal or (keep and len(group.scored) > 1)]

    def record(self, groups: Sequence[Group]) -> Taken:
        rates = [(group.rollouts[0].key.task, self._pass_rate(group)) for group in groups if group.scored]
        return Taken(groups=len(groups), useful=len(self.useful(groups)), pass_rates=tuple(rates))

    def _pass_rate(self, group: Group) -> float:
        rate = fmean(self._reward.solved(rollout) for rollout, _ in group.scored)
        # Partial credit gives signal too, even if nothing passes. Points for form do not count.
        return 0.5 if len({payment.earned for _, payment in group.paid}) > 1 and not rate else rate

    def _choice(self, past: Sequence[Taken]) -> Callable[[int], Task]:
        if self._settings.order == "even":
            return self._order.evenly
        rates = (pair for each in past for pair in each.pass_rates)
        return self._order.by_signal(rates, self._settings.group_size)

    async def _group(self, task: Task, place: int) -> Group:
        task = task.with_time_of_at_least(
            self._settings.min_agent_seconds, self._settings.min_verifier_seconds
        )
        if (task := await self._runner.ready(task)).refusal:
            return Group((), (), task.kind, task.refusal)
        keys = [Key(task=task.name, attempt=index, group=place) for index in range(self._settings.group_size)]
        rollouts = await gather(self._runner.run(task, key, self._responder, self._store) for key in keys)
        paid = await self._reward(task, rollouts)
        if self._runner.recipe.reward:
            for rollout, payment in paid:
                write_document(
                    self._store.payment(rollout.key), payment.model_dump(mode="json"), durable=False
                )
        return Group(rollouts, paid, task.kind)
