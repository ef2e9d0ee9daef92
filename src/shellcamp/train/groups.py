"""Roll out the groups that RL trains on, and say which of them are useful.

Plain GRPO takes a fixed number of groups. But a *flat* group, whose rewards are all equal, gives no gradient.
So by default it is replaced, as in dynamic sampling, until the step has enough groups with *signal*. In
on-policy distillation no group is flat, since the teacher gives each token an advantage of its own.

Each group takes the task at one position of an endless order (`order.py`). `pool.py` decides when a group
starts, and which step trains on it.

A step here is one optimizer step. A rollout has a verdict if it got a reward, and did not end in an error.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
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

    @cached_property
    def rewards_differ(self) -> bool:
        """Whether some reward is not the group's mean."""
        return len({reward for _, reward in self.scored}) > 1

    @property
    def has_signal(self) -> bool:
        """Whether the rewards differ, or a teacher has tokens to score."""
        return self.rewards_differ or (self.has_teacher and any(rollout.turns for rollout, _ in self.paid))


def is_useful(group: Group, settings: RlSettings) -> bool:
    """Tell whether a group counts for a step. `rl.flat_groups` can keep a flat one with several verdicts."""
    return group.has_signal or (settings.flat_groups == "keep" and len(group.paid) > 1)


def useful_groups(groups: Sequence[Group], settings: RlSettings) -> list[Group]:
    """Return the groups that count for a step."""
    return [group for group in groups if is_useful(group, settings)]


class StepSummary(Record):
    """What a step took from the task order. Checkpoints store these, since they decide all later tasks."""

    groups: int
    """The number of groups that the step took, with the flat and the skipped ones."""
    positions: tuple[int, ...] = ()
    """The position of each in the task order. Checkpoints of earlier releases have none."""
    useful: int
    """The number of groups that were trained on."""
    pass_rates: tuple[tuple[str, float], ...]
    """The task's name and the pass rate of each group that has a verdict."""


class GroupSource:
    """Chooses the task at each position, rolls it out, and computes the training rewards."""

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
        self._task_at: Callable[[int], Task] = self._order.evenly
        self._tasks = {task.name: task for task_set in sets for task in task_set.tasks}
        self.kinds = sorted({task.kind for task in self._tasks.values()})
        """The kinds of task that the sets hold."""
        self.slots = runner.recipe.rollout.concurrency
        """The number of rollouts that can run at once."""

    def learn_from(self, past: Sequence[StepSummary]) -> None:
        """Choose further tasks in the light of the finished steps, if `rl.order` goes by their pass rates."""
        if self._settings.order == "signal":
            self._task_at = self._order.by_signal(chain.from_iterable(step.pass_rates for step in past))

    def prefetch(self, positions: Sequence[int]) -> list[Task]:
        """Return the tasks at these positions, and start on their images without waiting."""
        tasks = [self._task_at(position) for position in positions]
        self._runner.prefetch(tasks)
        return tasks

    def task_named(self, name: str) -> Task | None:
        """Return the task of a stored rollout, or None if the run no longer trains on it."""
        return self._tasks.get(name)

    def for_step(self, group: Group, step: int) -> Group:
        """Return the group as this step would see it, which is without a teacher once that has left."""
        if group.has_teacher and not self._settings.distills_at(step):
            return replace(group, has_teacher=False, hint="")
        return group

    def summarise(self, taken: Mapping[int, Group]) -> StepSummary:
        """Return what later steps need to know of a step's groups, which are given by their positions."""
        groups = list(taken.values())
        rates = [(group.rollouts[0].key.task, self._pass_rate(group)) for group in groups if group.scored]
        useful = useful_groups(groups, self._settings)
        return StepSummary(
            groups=len(groups), positions=tuple(taken), useful=len(useful), pass_rates=tuple(rates)
        )

    def _pass_rate(self, group: Group) -> float:
        """Return the rate from which the task order estimates the task's chance of a group with signal."""
        rate = fmean(self._reward.solved(rollout) for rollout, _ in group.scored)
        # Partial credit gives signal too, even if nothing passes. The rubric's points for form do not count.
        if rate == 0 and len({payment.earned for _, payment in group.paid}) > 1:
            return 0.5
        return rate

    async def roll_out(
        self, task: Task, position: int, on_start: Callable[[], None], on_end: Callable[[], None]
    ) -> Group:
        """Run one group on a task, and compute its training rewards and penalties.

        `on_start` is called when a rollout gets its slot, and `on_end` when one has ended or has been found
        in the store. Pass the result through `for_step`.
        """
        settings = self._settings
        task = task.with_time_of_at_least(settings.min_agent_seconds, settings.min_verifier_seconds)
        task = await self._runner.ready(task)
        if task.refusal:
            return Group((), (), task.kind, skipped=task.refusal)

        async def run(attempt: int) -> Rollout:
            key = Key(task=task.name, attempt=attempt, group=position)
            rollout = await self._runner.run(task, key, self._responder, self._store, on_start)
            on_end()
            return rollout

        rollouts = await gather(map(run, range(settings.group_size)))
        paid = await self._reward(task, rollouts)
        if self._runner.recipe.reward:
            for rollout, payment in paid:
                write_document(
                    self._store.payment(rollout.key), payment.model_dump(mode="json"), durable=False
                )
        recipe = self._runner.recipe
        agent = recipe.agent_for(task.kind)
        penalties = {rollout.key: turn_penalties(rollout, agent, settings) for rollout, _ in paid}
        has_teacher = settings.distill is not None
        hint = hint_for(task, recipe.teacher) if has_teacher else ""
        return Group(rollouts, paid, task.kind, penalties=penalties, has_teacher=has_teacher, hint=hint)
