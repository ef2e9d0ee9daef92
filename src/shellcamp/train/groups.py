"""Collect the groups of rollouts for one RL step.

Plain GRPO takes a fixed number of groups. But a *flat* group, whose rewards are all equal, gives no gradient.
So by default it is replaced, as in dynamic sampling, until the step has enough groups with *signal*. In
on-policy distillation no group is flat, since the teacher gives each token an advantage of its own.

Each group takes the task at one position of an endless order (`order.py`). With a lag, several steps collect
at once. Each of them then has a *lane* of its own, which is every (lag + 1)th position. So the number of
groups that one step needs never moves the tasks of the others, whichever finishes first.

A step here is one optimizer step. The lag (`rl.lag`) is how many steps the sampler's weights may be behind
the learner's. A rollout has a verdict if it got a reward, and did not end in an error. A step starts its
groups in *waves*, each of which ends before the next is sized.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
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
from shellcamp.train.hints import hint_for
from shellcamp.train.order import TaskOrder, WeightedSet
from shellcamp.train.rewards import TrainingReward
from shellcamp.train.turns import turn_penalties

_LOWEST_USEFUL_SHARE = 0.125
"""The lowest share of useful groups that a wave assumes. So it starts at most 8 groups per missing one."""
_PREFETCHED_WAVES = 3
_SKIPS_PER_GROUP = 10
"""A step gives up once this many times `rl.max_groups` of its tasks could not run."""


@dataclass(frozen=True)
class Group:
    """The rollouts on one task whose rewards are compared with each other."""

    rollouts: Sequence[Rollout]
    paid: Sequence[tuple[Rollout, Payment]]
    """The rollouts that have a verdict, each with its training reward."""
    kind: Kind
    """The kind of the task, such as `terminal`."""
    skipped: str | None = None
    """Why the task could not run. A skipped group has no rollouts."""
    penalties: Mapping[Key, Mapping[int, float]] = field(default_factory=dict)
    """For each rollout, what its flawed turns lose of their advantage, by the turn's index."""
    has_teacher: bool = False
    """Whether a teacher will score its tokens."""
    hint: str = ""
    """What the teacher is shown beside the task."""

    @property
    def scored(self) -> list[tuple[Rollout, float]]:
        """The rollouts that have a verdict, each with the total of its training reward."""
        return [(rollout, payment.total) for rollout, payment in self.paid]

    @property
    def rewards_differ(self) -> bool:
        """Whether some reward is not the group's mean."""
        return len({reward for _, reward in self.scored}) > 1

    @property
    def has_signal(self) -> bool:
        """Whether the rewards differ, or a teacher has tokens to score."""
        return self.rewards_differ or (self.has_teacher and any(rollout.turns for rollout, _ in self.paid))


def useful_groups(groups: Sequence[Group], settings: RlSettings) -> list[Group]:
    """Return the groups that count for a step. `rl.flat_groups` can keep flat ones with several verdicts."""
    keep_flat = settings.flat_groups == "keep"
    return [group for group in groups if group.has_signal or (keep_flat and len(group.scored) > 1)]


class StepSummary(Record):
    """What a step took from the task order. Checkpoints store these, since they decide all later tasks."""

    groups: int
    """The number of groups that the step started, with the dropped ones. Each used up one position."""
    useful: int
    """The number of groups that were trained on."""
    pass_rates: tuple[tuple[str, float], ...]
    """The task's name and the pass rate of each group that has a verdict."""


class GroupSource:
    """Chooses each step's tasks, rolls them out, and computes the training rewards."""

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
        self._settings = settings
        self._runner = runner
        self._responder = responder
        self._store = store
        self._lanes = settings.lag + 1
        tasks = chain.from_iterable(task_set.tasks for task_set in sets)
        self.kinds = sorted({task.kind for task in tasks})
        """The kinds of task that the sets hold."""

    def first_position(self, step: int, past: Sequence[StepSummary]) -> int:
        """Return the position in the task order of a step's first group.

        `past` has the summaries of the finished steps, in order from step 1.
        """
        lane = (step - 1) % self._lanes
        earlier_in_lane = past[lane : step - 1 : self._lanes]
        return lane + self._lanes * sum(summary.groups for summary in earlier_in_lane)

    async def collect(self, step: int, past: Sequence[StepSummary]) -> list[Group]:
        """Roll out groups until enough are useful or `rl.max_groups` is reached, and return all of them.

        `past` has the summaries of the finished steps, in order from step 1.

        Replacements go in waves sized by the recent share of useful groups, since a lone group would
        waste the sampler's batch.
        """
        settings = self._settings
        # Use only the steps that had finished when this one first started. A resumed run knows of more,
        # and must still choose the same tasks.
        past = past[: max(0, step - self._lanes)]
        start = self.first_position(step, past)
        task_at = self._task_chooser(past)
        useful_share = _recent_useful_share(past)
        groups: list[Group] = []
        while (missing := settings.groups - len(useful_groups(groups, settings))) > 0:
            skipped = sum(group.skipped is not None for group in groups)
            allowed = settings.max_groups - (len(groups) - skipped)
            size = min(math.ceil(missing / useful_share), allowed)
            if size <= 0 or skipped >= _SKIPS_PER_GROUP * settings.max_groups:
                break
            # The images of the next waves are built while this one runs.
            ahead = [start + self._lanes * (len(groups) + index) for index in range(_PREFETCHED_WAVES * size)]
            self._runner.prefetch(map(task_at, ahead))
            groups += await gather(
                self._roll_out(task_at(position), position, step) for position in ahead[:size]
            )
        return groups

    def summarise(self, groups: Sequence[Group]) -> StepSummary:
        """Return what later steps need to know of a step's groups."""
        rates = [(group.rollouts[0].key.task, self._pass_rate(group)) for group in groups if group.scored]
        useful = useful_groups(groups, self._settings)
        return StepSummary(groups=len(groups), useful=len(useful), pass_rates=tuple(rates))

    def _pass_rate(self, group: Group) -> float:
        """Return the rate from which the task order estimates the task's chance of a group with signal."""
        rate = fmean(self._reward.solved(rollout) for rollout, _ in group.scored)
        # Partial credit gives signal too, even if nothing passes. The rubric's points for form do not count.
        if rate == 0 and len({payment.earned for _, payment in group.paid}) > 1:
            return 0.5
        return rate

    def _task_chooser(self, past: Sequence[StepSummary]) -> Callable[[int], Task]:
        """Return the function that gives the task at a position, as `rl.order` has it."""
        if self._settings.order == "even":
            return self._order.evenly
        rates = chain.from_iterable(summary.pass_rates for summary in past)
        return self._order.by_signal(rates)

    async def _roll_out(self, task: Task, position: int, step: int) -> Group:
        """Run one group on a task for this step, and compute its training rewards and penalties."""
        settings = self._settings
        task = task.with_time_of_at_least(settings.min_agent_seconds, settings.min_verifier_seconds)
        task = await self._runner.ready(task)
        if task.refusal:
            return Group((), (), task.kind, skipped=task.refusal)
        keys = [
            Key(task=task.name, attempt=attempt, group=position) for attempt in range(settings.group_size)
        ]
        rollouts = await gather(self._runner.run(task, key, self._responder, self._store) for key in keys)
        paid = await self._reward(task, rollouts)
        if self._runner.recipe.reward:
            for rollout, payment in paid:
                write_document(
                    self._store.payment(rollout.key), payment.model_dump(mode="json"), durable=False
                )
        recipe = self._runner.recipe
        agent = recipe.agent_for(task.kind)
        penalties = {rollout.key: turn_penalties(rollout, agent, settings) for rollout, _ in paid}
        has_teacher = settings.distills_at(step)
        hint = hint_for(task, recipe.teacher) if has_teacher else ""
        return Group(rollouts, paid, task.kind, penalties=penalties, has_teacher=has_teacher, hint=hint)


def _recent_useful_share(past: Sequence[StepSummary]) -> float:
    """Return a moving average of the share of useful groups, in which each new step gets half the weight."""
    share = 1.0
    for summary in past:
        share = (share + summary.useful / summary.groups) / 2
    return max(share, _LOWEST_USEFUL_SHARE)
