"""Find the conversations in a file or below a folder: chat rows, trajectories, or a teacher's rollouts."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.records import Rollout
from shellcamp.core.row_files import Unreadable, read_rows
from shellcamp.formats.atif import is_trajectory, read_trajectory
from shellcamp.formats.chat_rows import has_messages, read_row
from shellcamp.formats.conversations import Conversation, Origin, flaw_of, from_rollout
from shellcamp.formats.harbor_jobs import parse_trial, read_object
from shellcamp.store.documents import Corrupt, read_document
from shellcamp.store.runs import MANIFEST, read_manifest

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
Found = Iterator[Conversation | Unreadable]


def read_conversations(path: Path) -> Found:
    """In the order of their names, and never all in memory."""
    if path.is_dir():
        return _folder(path, set())
    return _folder(path.parent, set()) if path.name == MANIFEST else _file(path, Origin(""), named=True)


def _folder(folder: Path, seen: set[Path]) -> Found:
    if folder.resolve() in seen:  # A link such as `latest` must not count twice.
        return
    seen.add(folder.resolve())
    result = read_object(folder / "result.json")
    if (folder / MANIFEST).is_file():
        yield from _teacher(folder)
    elif "task_name" in result or "trial_name" in result | read_object(folder / "config.json"):
        yield from _trial(folder, result)
    else:
        try:
            children = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise InputError(f"{folder}: cannot be read ({error.strerror})") from error
        for path in children:
            if path.is_dir():
                yield from _folder(path, seen)
            elif path.suffix.lower() in SUFFIXES and path.is_file():
                yield from _file(path, Origin(""), named=False)


def _file(path: Path, origin: Origin, *, named: bool) -> Found:
    # Data sets and jobs keep their own settings in JSON files, beside the data.
    optional = not named and path.suffix.lower() == ".json"
    for row in read_rows(path):
        if isinstance(row, Unreadable):
            yield row
            continue
        place, value = row
        try:
            if is_trajectory(value):
                yield from list(read_trajectory(value, replace(origin, place=place)))
            elif not optional or has_messages(value):
                optional = False
                yield read_row(value, place)
        except (ValueError, RecursionError, TypeError) as error:  # Parquet has types that JSON lacks.
            yield Unreadable(place, str(error))


def _trial(folder: Path, result: dict[str, object]) -> Found:
    trial = parse_trial(folder, result)
    origin = Origin("", reward=trial.reward, flaw=flaw_of(trial.reward, ()))
    files = sorted([*folder.glob("agent/trajectory*.json"), *folder.glob("steps/*/agent/trajectory*.json")])
    if not files:
        yield Unreadable(str(folder), "this trial has no agent/trajectory.json")
    for path in filter(Path.is_file, files):
        yield from _file(path, origin, named=True)


def _teacher(folder: Path) -> Found:
    manifest = read_manifest(folder)
    if manifest.kind != "eval":
        raise InputError(
            f"{folder}: was written by `run`, which evaluates on held-out tasks; "
            "give a folder that `eval` wrote for training tasks"
        )
    for path in sorted((folder / "rollouts").rglob("*.json")):
        try:
            rollout = Rollout.model_validate(read_document(path))
        except (Corrupt, ValueError, OSError):
            yield Unreadable(str(path), "damaged; start the same `eval` again to mend it")
            continue
        task = manifest.tasks.get(rollout.key.task)
        flaw = flaw_of(rollout.reward, rollout.tampering)
        origin = Origin(str(path), task.digest if task else "", rollout.reward, flaw)
        yield from from_rollout(rollout, origin) if rollout.turns else [Conversation(origin)]
