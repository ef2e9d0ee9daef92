"""Find out where RL stood when it was stopped, so that a resumed run takes the same steps again.

A checkpoint says which positions of the task order its steps have used. Without a lag that is enough, since
the later steps follow from the seed and the rewards, and find their rollouts in the store.

With a lag, which step takes a group depends on when the group ends. So each step's choice is written down
before the learner sees it, and the steps after the checkpoint are repeated from that record. The groups that
were under way are found in the store, and their tokens tell at which policy version they began.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from shellcamp.core.records import Key
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.documents import read_document, write_document
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.groups import StepSummary


@dataclass(frozen=True)
class BegunGroup:
    """A group that has stored rollouts, and that no step of the checkpoint has trained on."""

    position: int
    task: str
    """The task's name."""
    oldest: int
    """The oldest policy version that drew one of its tokens."""
    newest: int
    """The newest such version."""


class Replay:
    """What an earlier start of the run has left behind. For a new run that is nothing."""

    def __init__(self, store: StageStore, lag: int) -> None:
        self.checkpointed = _summaries(store.resume().get("taken", ()), lag)
        """The summaries of the steps that the latest checkpoint has had."""
        self.used = {position for summary in self.checkpointed for position in summary.positions}
        """The positions that earlier starts have given to a group."""
        self._file = store.folder / "batches.json" if lag else None
        self._steps = list(self.checkpointed)
        """The summaries of the steps that have taken their groups."""
        self._to_repeat: list[StepSummary] = []
        """The summaries of the steps after those, as they were taken before."""
        if self._file and self._file.exists():
            self._to_repeat = _summaries(read_document(self._file)["taken"], lag)[len(self._steps) :]
        self._begun = _begun_groups(store.rollouts, self.used) if lag else []
        self.used |= {group.position for group in self._begun}

    @property
    def next_step(self) -> StepSummary | None:
        """What the next step took before, if it is one to repeat.

        No new group may start while there is such a step, since it could fall due at one of them.
        """
        return self._to_repeat[0] if self._to_repeat else None

    def abandon(self) -> None:
        """Repeat no further step."""
        self._to_repeat = []

    def release(self, version: int) -> list[BegunGroup]:
        """Return, once, each begun group that may go on now that the sampler has this policy version.

        A group with tokens of a later version waits for that version, so that its lag is within bounds.
        """
        released = [group for group in self._begun if group.newest <= version]
        self._begun = [group for group in self._begun if group.newest > version]
        return released

    def record(self, summary: StepSummary) -> None:
        """Write down what the next step has taken. A step without a useful group ends RL, and is left out."""
        if not summary.useful:
            return
        self._steps.append(summary)
        if self._to_repeat:
            del self._to_repeat[0]
        elif self._file:
            write_document(self._file, {"taken": [step.model_dump() for step in self._steps]})


def _summaries(stored: Sequence[object], lag: int) -> list[StepSummary]:
    """Read the stored summaries of the steps from the first on.

    Those of earlier releases name no positions. There the steps took turns among lag + 1 lanes, and a lane
    had every (lag + 1)th position.
    """
    lanes = lag + 1
    next_in_lane = list(range(lanes))
    summaries = []
    for index, summary in enumerate(map(StepSummary.model_validate, stored)):
        if not summary.positions:
            first = next_in_lane[index % lanes]
            end = next_in_lane[index % lanes] = first + lanes * summary.groups
            summary = summary.model_copy(update={"positions": tuple(range(first, end, lanes))})
        summaries.append(summary)
    return summaries


def _begun_groups(store: RolloutStore, used: set[int]) -> list[BegunGroup]:
    """Return the groups outside `used` that have a rollout with a verdict, by ascending position."""
    versions: dict[tuple[int, str], set[int]] = defaultdict(set)
    for row in store.rows():
        if row.group is None or row.group in used or row.reward is None:
            continue
        rollout = store.get(Key(task=row.task, attempt=row.attempt, group=row.group))
        for turn in rollout.turns if rollout else ():
            versions[row.group, row.task].update(turn.versions or ())
    groups = {
        position: BegunGroup(position, task, min(found), max(found))
        for (position, task), found in sorted(versions.items())
        if found
    }
    return list(groups.values())
