"""One rollout from the disk, be it ours or a Harbor trial."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from shellcamp.core.records import Key, Message, Rollout, Turn
from shellcamp.core.scoring import Score
from shellcamp.formats.atif import read_trajectory
from shellcamp.formats.conversations import Origin
from shellcamp.formats.harbor_jobs import read_object
from shellcamp.store.documents import Corrupt, read_document
from shellcamp.store.index import Row, StoredRow
from shellcamp.viewer.site import Site

MAX_LOG_BYTES = 1 << 20
_LOGS = ("verifier/test-stdout.txt", "verifier/test-stderr.txt", "exception.txt")


@dataclass(frozen=True)
class Transcript:
    rollout: Rollout
    after: Sequence[Message] = ()
    """What came back after the last reply."""
    logs: dict[str, str] = field(default_factory=dict)

    def texts(self) -> Iterator[str]:
        """All that a search looks in."""
        rollout = self.rollout
        yield from (rollout.key.task, rollout.error or "", *rollout.earlier_errors, *rollout.tampering)
        yield from (*self.logs.values(), *(score.explanation for score in rollout.scores))
        said = (message for turn in rollout.turns for message in (*turn.messages, turn.reply))
        for message in (*said, *self.after):
            yield from (message.content, message.reasoning)
            for call in message.tool_calls:
                yield from (call.name, *arguments_of(call.arguments).values())


def arguments_of(arguments: dict[str, object] | str) -> dict[str, str]:
    if isinstance(arguments, str):
        return {"not valid JSON": arguments}
    return {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in arguments.items()}


def name_of(row: Row, folder: Path) -> str:
    """What stands for it in an address."""
    return row.file if isinstance(row, StoredRow) else os.path.relpath(row.trial or folder, folder)


def read_rollout(site: Site, folder: Path, name: str) -> Transcript:
    file = site.file(folder / "rollouts" / name)
    try:
        return Transcript(Rollout.model_validate(read_document(file)))
    except ValidationError as error:
        raise Corrupt(f"{file}: damaged, or not a rollout") from error


def read_row(site: Site, folder: Path, row: Row) -> Transcript:
    return (
        _read_trial(site, row, row.trial) if row.trial else read_rollout(site, folder, name_of(row, folder))
    )


def _read_trial(site: Site, row: Row, trial: Path) -> Transcript:
    turns: list[Turn] = []
    waiting: list[Message] = []
    logs, notes = dict[str, str](), []
    for place in (trial, *site.children(trial / "steps")):
        files = [place / name for name in _LOGS]
        if site.has(trajectory := place / "agent" / "trajectory.json"):
            try:
                for conversation in read_trajectory(read_object(trajectory), Origin("")):
                    waiting = _add_turns(turns, [*waiting, *conversation.messages])
                    if not conversation.messages:
                        raise ValueError("it is damaged or empty")
            except ValueError as error:
                notes.append(f"{trajectory.relative_to(trial)} cannot be read: {error}")
        elif site.holds(place / "agent"):
            files = [*sorted((place / "agent").glob("*.txt")), *files]
        logs |= {str(file.relative_to(trial)): _log(file) for file in files if site.has(file)}
    verdict = read_object(trial / "result.json").get("verifier_result")
    rewards = (
        verdict.get("rewards") if isinstance(verdict, dict) and row.error_kind != "damaged result" else {}
    )
    rollout = Rollout(
        key=Key(task=row.task, attempt=row.attempt),
        turns=tuple(turns),
        stop=row.stop,
        scores=tuple(Score(name=name, value=value) for name, value in (rewards or {}).items()),
        reward=row.reward,
        error=row.error,
        warnings=tuple(notes),
    )
    return Transcript(rollout, waiting, logs)


def _add_turns(turns: list[Turn], messages: Sequence[Message]) -> list[Message]:
    """Gives the messages that no reply followed."""
    parent, waiting = None, list[Message]()
    for message in messages:
        if message.role == "assistant":
            turns.append(Turn(parent=parent, messages=tuple(waiting), reply=message))
            parent, waiting = len(turns) - 1, []
        else:
            waiting.append(message)
    return waiting


def _log(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_LOG_BYTES // 2)
        if path.stat().st_size > MAX_LOG_BYTES:
            file.seek(-MAX_LOG_BYTES // 2, os.SEEK_END)
            data += b"\n[... output cut ...]\n"
        return (data + file.read(MAX_LOG_BYTES // 2)).decode("utf-8-sig", errors="backslashreplace")
