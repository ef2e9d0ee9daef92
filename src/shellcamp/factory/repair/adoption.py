"""Find a passing rollout whose commands can be the solution of a task that has none."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shellcamp.core.records import Rollout
from shellcamp.core.task import Task
from shellcamp.factory.audit.records import SUCCESS, Review
from shellcamp.factory.audit.terminal.controls import require_run
from shellcamp.factory.audit.terminal.review import judge, replay_of, replay_seconds
from shellcamp.factory.probes import ProbeRunner
from shellcamp.models.structured_chat import StructuredChat
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import read_manifest

_MAX_REPLAYS = 4


class NotAdopted(Exception):
    """No rollout can serve as the task's solution. The message says why."""


@dataclass(frozen=True)
class PassingRollout:
    """A rollout that passed the task, and so may become its solution."""

    rollout: Rollout
    submit: str
    """The command with which its agent ended a rollout."""
    source: str
    """Where it comes from, as messages name it."""
    review: Review | None = None


class StoredPasses:
    """The passing rollouts in folders that `eval` wrote."""

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        self._by_digest_or_name: defaultdict[str, list[PassingRollout]] = defaultdict(list)
        for folder in folders:
            manifest = read_manifest(folder)
            submit = manifest.settings.get("agent.submit", "submit")
            for rollout in RolloutStore(folder / "rollouts"):
                entry = manifest.tasks.get(rollout.key.task)
                if rollout.passed and entry:
                    passing = PassingRollout(
                        rollout, submit, f"attempt {rollout.key.attempt} in {folder.name}"
                    )
                    self._by_digest_or_name[entry.digest].append(passing)
                    self._by_digest_or_name[rollout.key.task].append(passing)

    def of(self, task: Task) -> list[PassingRollout]:
        """Return the rollouts that passed a task, the shortest first.

        A task that has been edited since is found by its name. That is safe, since the replay is the proof.
        """
        found = self._by_digest_or_name.get(task.digest) or self._by_digest_or_name.get(task.name, [])
        return sorted(found, key=lambda passing: len(passing.rollout.turns))


async def choose_solution(
    runner: ProbeRunner, chat: StructuredChat | None, task: Task, candidates: Sequence[PassingRollout]
) -> tuple[str, PassingRollout]:
    """Return the first candidate's script that passes in a fresh sandbox, with that candidate.

    With a `chat`, a judge must also find the rollout legitimate. If none will do, NotAdopted is raised.
    """
    if len(task.steps) > 1:
        raise NotAdopted("the task has several steps")
    reasons: list[str] = []
    tried: set[str] = set()
    for candidate in candidates:
        rollout = candidate.rollout
        probe = replay_of(rollout, candidate.submit)
        if probe.script in tried or len(tried) == _MAX_REPLAYS:
            continue
        tried.add(probe.script)
        attempt = await runner.run(task, probe, seconds=replay_seconds(rollout))
        require_run(attempt)
        if rollout.tampering or attempt.tampering:
            reasons.append(f"{candidate.source} tampers with the test runner")
        elif not attempt.passed or attempt.finished == "timeout":
            reasons.append(f"{candidate.source} does not pass when it is replayed")
        else:
            review = candidate.review
            if chat and not review:
                review = await judge(chat, task, rollout, candidate.submit)
            if not review or review.verdict == SUCCESS:
                return probe.script, replace(candidate, review=review)
            reasons.append(f"{candidate.source} is judged {review.verdict}")
    raise NotAdopted("; ".join(reasons) or "no rollout has passed")
