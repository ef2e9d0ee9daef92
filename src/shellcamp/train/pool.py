"""Decide when each group of rollouts starts, and which RL step trains on it.

A group is the rollouts on one task, and it is *useful* if a step can learn from it (`groups.py`). The groups
that have been started and not yet trained on form a pool, which is kept large enough for the next step and
for as many further steps as `rl.lag` allows. A flat group is replaced as soon as it ends.

A step takes the groups that have ended, oldest first, as a queue would. But a queue drops a group that has
grown too old, and so trains less on slow tasks. Here each group is *due* at the last step that the lag allows
for it, and that step waits for it. Until then it holds up nothing, and no group is ever dropped for its age.

With a lag of 0 every group is due at once. Which groups a step takes then follows from the rewards alone, and
never from which rollout ends first, so that a seed gives the same run again.
"""

import asyncio
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice

from shellcamp.core.task import Task
from shellcamp.recipe import RlSettings
from shellcamp.train.groups import Group, GroupSource, StepSummary, is_useful
from shellcamp.train.replay import Replay

_LOWEST_USEFUL_SHARE = 0.125
"""The lowest share of useful groups that is assumed. So at most 8 groups are started for each missing one."""
_PREFETCHED_STEPS = 2
"""Images are built for the groups of this many steps beyond those that have started."""
_ROLLOUTS_PER_SLOT = 2
"""No group starts while each slot has this many rollouts. The spare ones step in when an image is late."""
_SKIPS_PER_GROUP = 10
"""A step gives up once this many times `rl.max_groups` of its tasks could not run."""


@dataclass(eq=False)
class _Entry:
    """A group in the pool."""

    position: int
    """Its position in the task order."""
    version: int | None = None
    """The policy version at which its first rollout began, or None while all of them wait."""
    ended_rollouts: int = 0
    group: Group | None = None
    """The outcome, or None while the group is under way."""


@dataclass
class _Tally:
    """The numbers of some groups, by what has become of them."""

    settings: RlSettings
    useful: int = 0
    flat: int = 0
    skipped: int = 0
    under_way: int = 0

    @classmethod
    def of(cls, entries: Sequence[_Entry], settings: RlSettings) -> "_Tally":
        """Count these groups."""
        tally = cls(settings)
        for entry in entries:
            tally.add(entry)
        return tally

    def add(self, entry: _Entry) -> None:
        """Count one more group."""
        if entry.group is None:
            self.under_way += 1
        elif entry.group.skipped is not None:
            self.skipped += 1
        elif is_useful(entry.group, self.settings):
            self.useful += 1
        else:
            self.flat += 1

    def shortfall(self, *, steps: int = 1, share: float = 1, worth: float = 1) -> int:
        """Return how many further groups `steps` steps need, as far as their limits allow any.

        `share` of the further groups are expected to be useful, and a group that is under way counts as
        `worth` useful ones. With the defaults, the result is the number that is certainly needed.
        """
        most = steps * self.settings.max_groups
        if self.skipped + self.under_way >= _SKIPS_PER_GROUP * most:
            return 0
        missing = steps * self.settings.groups - self.useful - worth * self.under_way
        allowed = most - self.useful - self.flat - self.under_way
        return max(0, min(math.ceil(missing / share), allowed))


@dataclass
class GroupPool:
    """Keeps groups under way, and hands each to one step.

    The loop calls `advance` whenever a policy version is out, and then `take` for the next step. In between,
    and while the learner works, the pool starts groups by itself.
    """

    source: GroupSource
    settings: RlSettings
    replay: Replay
    _entries: list[_Entry] = field(default_factory=list, init=False)
    """The groups that no step has taken, in the order in which they were started."""
    _under_way: dict[_Entry, "asyncio.Task[Group]"] = field(default_factory=dict, init=False)
    _version: int = field(default=0, init=False)
    """The policy version that the sampler has."""
    _next_step: int = field(default=1, init=False)
    """The first step that has not taken its groups."""
    _useful_share: float = field(default=1, init=False)
    _next_position: int = field(default=0, init=False)
    """No position below this one is free."""
    _changed: asyncio.Event = field(default_factory=asyncio.Event, init=False)
    _failure: BaseException | None = field(default=None, init=False)
    _is_closed: bool = field(default=False, init=False)

    def advance(self, past: Sequence[StepSummary]) -> None:
        """Note that the sampler has the weights of the steps in `past`, and start what that allows."""
        self._version = len(past)
        self._next_step = len(past) + 1
        self._useful_share = _recent_useful_share(past)
        self.source.learn_from(past)
        for begun in self.replay.release(self._version):
            if task := self.source.task_named(begun.task):
                self._start(_Entry(begun.position, begun.oldest), task)
        self._fill()

    async def take(self, step: int) -> tuple[list[Group], StepSummary]:
        """Wait for a step's groups, and return them with their summary. Flat and skipped ones are among them.

        Fewer than `rl.groups` of them are useful only if the step has reached `rl.max_groups`.
        """
        while True:
            if self._failure:
                raise self._failure
            if batch := self._batch(step):
                break
            self._changed.clear()
            await self._changed.wait()
        self._entries = [entry for entry in self._entries if entry not in batch]
        self._next_step = step + 1
        for entry in self._entries:
            if entry.group:
                entry.group = self.source.for_step(entry.group, self._next_step)
        groups = {entry.position: entry.group for entry in batch if entry.group}
        groups = dict(sorted(groups.items()))
        summary = self.source.summarise(groups)
        self.replay.record(summary)
        self._fill()
        return list(groups.values()), summary

    async def close(self) -> None:
        """Cancel the groups that are under way, and wait until they have cleaned up."""
        self._is_closed = True
        jobs = list(self._under_way.values())
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)

    def _last_step_for(self, version: int | None) -> int:
        """Return the last step that may train on a rollout that began at this version. None means now."""
        oldest = self._version if version is None else version
        return min(oldest + 1 + self.settings.lag, self.settings.steps)

    def _batch(self, step: int) -> list[_Entry] | None:
        """Return a step's groups, or None if it must wait. A repeated step takes those that it had."""
        if before := self.replay.next_step:
            batch = [entry for entry in self._entries if entry.position in before.positions]
            tally = _Tally.of(batch, self.settings)
            if tally.under_way:
                return None
            if tally.useful >= before.useful:
                return batch
            # Rollouts were lost, and their group is flat this time. So the run takes another course.
            self.replay.abandon()
            self._fill()
        return self._new_batch(step)

    def _new_batch(self, step: int) -> list[_Entry] | None:
        """Choose a step's groups, or return None if it must wait."""
        due = [entry for entry in self._entries if self._last_step_for(entry.version) <= step]
        others = [entry for entry in self._entries if self._last_step_for(entry.version) > step]
        batch = self._topped_up(due, [entry for entry in others if entry.group])
        if _Tally.of(batch, self.settings).useful < self.settings.groups:
            # The quickest groups may be the flat ones, so only the oldest may use up `rl.max_groups`.
            batch = self._topped_up(due, others)
        tally = _Tally.of(batch, self.settings)
        return None if tally.under_way or tally.shortfall() else batch

    def _topped_up(self, due: Sequence[_Entry], others: Sequence[_Entry]) -> list[_Entry]:
        """Return the groups that are due, and as many of the others, in order, as a step needs."""
        batch, tally = list(due), _Tally.of(due, self.settings)
        for entry in others:
            if not tally.shortfall():
                break
            batch.append(entry)
            tally.add(entry)
        return batch

    def _fill(self) -> None:
        """Start the groups that are needed, as far as there are slots for them."""
        if self._is_closed or self._failure or self.replay.next_step:
            return
        size = self.settings.group_size
        rollouts = sum(size - entry.ended_rollouts for entry in self._under_way)
        room = math.ceil((_ROLLOUTS_PER_SLOT * self.source.slots - rollouts) / size)
        if room <= 0 or not (needed := self._needed()):
            return
        starting = min(needed, room)
        ahead = _PREFETCHED_STEPS * math.ceil(self.settings.groups / self._useful_share)
        positions = list(islice(self._free_positions(), starting + ahead))
        tasks = self.source.prefetch(positions)
        self._next_position = positions[starting]
        for position, task in zip(positions[:starting], tasks, strict=False):
            self._start(_Entry(position), task)

    def _free_positions(self) -> Iterator[int]:
        return (position for position in count(self._next_position) if position not in self.replay.used)

    def _needed(self) -> int:
        """Return how many more groups should be under way."""
        steps = self._last_step_for(None) - self._next_step + 1
        if steps <= 0:
            return 0
        if not self.settings.lag:
            return self._needed_whatever_the_timing()
        share = self._useful_share
        return _Tally.of(self._entries, self.settings).shortfall(steps=steps, share=share, worth=share)

    def _needed_whatever_the_timing(self) -> int:
        """Return how many more groups a step without lag is certain to take.

        Its groups are defined in rounds: each has as many as should yield the useful ones that are missing
        after the rounds before. But no round is waited for. A group starts as soon as it would be needed
        even if all that are under way turned out useful.
        """
        tally = _Tally(self.settings)
        planned = tally.shortfall(share=self._useful_share)
        is_known = True  # Whether the present round's full size is known, and not only its least size.
        for number, entry in enumerate(self._entries, start=1):
            tally.add(entry)
            if number == planned and is_known:
                planned += tally.shortfall(share=self._useful_share)
                is_known = not tally.under_way
        return max(planned - len(self._entries), tally.shortfall())

    def _start(self, entry: _Entry, task: Task) -> None:
        def on_start() -> None:
            # The lag counts from here, so the wait for an image or a slot costs the group none of it.
            if entry.version is None:
                entry.version = self._version

        def on_end() -> None:
            entry.ended_rollouts += 1
            self._fill()

        job = asyncio.create_task(self.source.roll_out(task, entry.position, on_start, on_end))
        job.add_done_callback(partial(self._finish, entry))
        self._entries.append(entry)
        self._under_way[entry] = job

    def _finish(self, entry: _Entry, job: "asyncio.Task[Group]") -> None:
        """Take note of a group that has ended. This is a callback, so it leaves any error for `take`."""
        del self._under_way[entry]
        try:
            entry.group = self.source.for_step(job.result(), self._next_step)
            self._fill()
        except BaseException as error:
            self._failure = self._failure or error
        self._changed.set()


def _recent_useful_share(past: Sequence[StepSummary]) -> float:
    """Return a moving average of the share of useful groups, in which each new step gets half the weight."""
    share = 1.0
    for summary in past:
        share = (share + summary.useful / summary.groups) / 2
    return max(share, _LOWEST_USEFUL_SHARE)
