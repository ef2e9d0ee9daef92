"""Read one rollout from the disk for display, be it one of shellcamp's or a trial of Harbor.

Harbor is another framework for evaluating agents. It calls one attempt at a task a trial, and stores the
agent's conversation as a trajectory. A task with several instructions has a folder in `steps/` for each.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from shellcamp.core.records import Key, Message, Rollout, Turn
from shellcamp.core.scoring import Score
from shellcamp.evals.trials import add_turns, conversations_in
from shellcamp.formats.harbor_jobs import read_object
from shellcamp.store.documents import Corrupt, read_document
from shellcamp.store.index import Row, StoredRow
from shellcamp.viewer.malformed import agent_of
from shellcamp.viewer.site import Site

MAX_LOG_BYTES = 1 << 20
"""Of a longer log, only the head and the tail are read."""
_LOGS = ("verifier/test-stdout.txt", "verifier/test-stderr.txt", "exception.txt")


@dataclass(frozen=True)
class Transcript:
    """A rollout, with what a Harbor trial records beyond the fields of a `Rollout`."""

    rollout: Rollout
    after: Sequence[Message] = ()
    """The messages that came after the last reply."""
    logs: dict[str, str] = field(default_factory=dict)
    """The text of each log file, by its path in the trial."""
    agent: str | None = None
    """The name of the shellcamp agent that played the rollout, if that is known."""

    def texts(self) -> Iterator[str]:
        """Yield every text that a search looks in."""
        rollout = self.rollout
        yield from (rollout.key.task, rollout.error or "", *rollout.earlier_errors, *rollout.tampering)
        yield from (*self.logs.values(), *(score.explanation for score in rollout.scores))
        if rollout.last_result:
            yield rollout.last_result.output
        said = (message for turn in rollout.turns for message in (*turn.messages, turn.reply))
        for message in (*said, *self.after):
            yield from (message.content, message.reasoning)
            for call in message.tool_calls:
                yield from (call.name, *arguments_of(call.arguments).values())


def arguments_of(arguments: dict[str, object] | str) -> dict[str, str]:
    """Return each argument of a tool call as text. Arguments that did not parse come as one entry."""
    if isinstance(arguments, str):
        return {"not valid JSON": arguments}
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in arguments.items()
    }


def name_of(row: Row, folder: Path) -> str:
    """Return what stands for a rollout in an address: the path of its file, or of its trial's folder."""
    return row.file if isinstance(row, StoredRow) else os.path.relpath(row.trial or folder, folder)


def read_rollout(site: Site, folder: Path, name: str) -> Transcript:
    """Read the rollout of this name from an evaluation or a stage."""
    file = site.file(folder / "rollouts" / name)
    try:
        rollout = Rollout.model_validate(read_document(file))
    except ValidationError as error:
        raise Corrupt(f"{file}: damaged, or not a rollout") from error
    return Transcript(rollout, agent=agent_of(site, folder, rollout.key.task))


def read_row(site: Site, folder: Path, row: Row) -> Transcript:
    """Read the rollout or the Harbor trial that a row of a folder's results stands for."""
    if row.trial:
        return _read_trial(site, row, row.trial)
    return read_rollout(site, folder, name_of(row, folder))


def _read_trial(site: Site, row: Row, trial: Path) -> Transcript:
    """Read a Harbor trial and its steps. Where there is no trajectory, the agent's logs are shown instead."""
    turns: list[Turn] = []
    unanswered: list[Message] = []
    logs: dict[str, str] = {}
    warnings = []
    for folder in (trial, *site.children(trial / "steps")):
        log_files = [folder / name for name in _LOGS]
        trajectory = folder / "agent" / "trajectory.json"
        if site.has_file(trajectory):
            try:
                for conversation in conversations_in(trajectory):
                    unanswered = add_turns(turns, [*unanswered, *conversation.messages])
            except ValueError as error:
                warnings.append(f"{trajectory.relative_to(trial)} cannot be read: {error}")
        elif site.contains(folder / "agent"):
            log_files = [*sorted((folder / "agent").glob("*.txt")), *log_files]
        logs |= {str(file.relative_to(trial)): _read_log(file) for file in log_files if site.has_file(file)}
    rollout = Rollout(
        key=Key(task=row.task, attempt=row.attempt),
        turns=tuple(turns),
        stop=row.stop,
        scores=_trial_scores(row, trial),
        reward=row.reward,
        error=row.error,
        warnings=tuple(warnings),
    )
    return Transcript(rollout, unanswered, logs)


def _trial_scores(row: Row, trial: Path) -> tuple[Score, ...]:
    verdict = read_object(trial / "result.json").get("verifier_result")
    if not isinstance(verdict, dict) or row.error_kind == "damaged result":
        return ()
    rewards = verdict.get("rewards") or {}
    return tuple(Score(name=name, value=value) for name, value in rewards.items())


def _read_log(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_LOG_BYTES // 2)
        if path.stat().st_size > MAX_LOG_BYTES:
            file.seek(-MAX_LOG_BYTES // 2, os.SEEK_END)
            data += b"\n[... output cut ...]\n"
        return (data + file.read(MAX_LOG_BYTES // 2)).decode("utf-8-sig", errors="backslashreplace")
