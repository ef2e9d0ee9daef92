"""Find a passing rollout that can be the solution of a task that has none."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.records import Rollout
from shellcamp.core.task import Task
from shellcamp.factory.audit.controls import require_run
from shellcamp.factory.audit.records import SUCCESS, Review
from shellcamp.factory.audit.replay import replay_of, replay_seconds
from shellcamp.factory.audit.terminal.review import judge
from shellcamp.factory.probes import ProbeRunner
from shellcamp.models.structured_chat import StructuredChat
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import read_manifest

MOST_TRIED = 4


class NotAdopted(Exception):
    """With the reason."""


@dataclass(frozen=True)
class Candidate:
    rollout: Rollout
    submit: str
    source: str
    review: Review | None = None


class StoredPasses:
    """The passing rollouts in folders that `eval` wrote."""

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        self._known: defaultdict[str, list[Candidate]] = defaultdict(list)
        for folder in folders:
            manifest = read_manifest(folder)
            submit = manifest.settings.get("agent.submit", "submit")
            for each in RolloutStore(folder / "rollouts"):
                if each.passed and (entry := manifest.tasks.get(each.key.task)):
                    candidate = Candidate(each, submit, f"attempt {each.key.attempt} in {folder.name}")
                    self._known[entry.digest].append(candidate)
                    self._known[each.key.task].append(candidate)

    def of(self, task: Task) -> list[Candidate]:
        """Shortest first. A task that was edited since is found by name, for the replay is the proof."""
        found = self._known.get(task.digest) or self._known.get(task.name, [])
        return sorted(found, key=lambda each: len(each.rollout.turns))


async def choose(
    lab: ProbeRunner, writer: StructuredChat | None, task: Task, candidates: Sequence[Candidate]
) -> tuple[str, Candidate]:
    """A script that passes in a fresh sandbox, and where it came from. Raises NotAdopted."""
    if len(task.steps) > 1:
        raise NotAdopted("the task has several steps")
    reasons: list[str] = []
    tried: set[str] = set()
    for each in candidates:
        probe, review = replay_of(each.rollout, each.submit), each.review
        if probe.script in tried or len(tried) == MOST_TRIED:
            continue
        tried.add(probe.script)
        attempt = await lab.run(task, probe, seconds=replay_seconds(each.rollout))
        require_run(attempt)
        if each.rollout.tampering or attempt.tampering:
            reasons.append(f"{each.source} tampers with the test runner")
        elif not attempt.passed or attempt.finished == "timeout":
            reasons.append(f"{each.source} does not pass when it is replayed")
        else:
            if writer and not review:
                review = await judge(writer, task, each.rollout, each.submit)
            if not review or review.verdict == SUCCESS:
                return probe.script, Candidate(each.rollout, each.submit, each.source, review)
            reasons.append(f"{each.source} is judged {review.verdict}")
    raise NotAdopted("; ".join(reasons) or "no rollout has passed")
