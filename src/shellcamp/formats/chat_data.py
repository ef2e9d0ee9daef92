"""Find the conversations to train on, in a file or below a folder.

They may be rows of a chat data set, rollouts that `eval` stored, or trajectories in ATIF. That is the format
of Harbor, a framework for running agents on tasks, which keeps each attempt in a folder called a trial.
"""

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
"""The suffixes of the files that are read when a whole folder is given."""
Found = Iterator[Conversation | Unreadable]
"""The conversations that were found, and the rows that could not be read."""


def read_conversations(path: Path) -> Found:
    """Yield the conversations in a file or below a folder, by the order of the files' names.

    They are read one at a time, so that a data set need not fit in memory.
    """
    if path.is_dir():
        return _read_folder(path, set())
    if path.name == MANIFEST:
        return _read_folder(path.parent, set())
    return _read_file(path, Origin(""), named=True)


def _read_folder(folder: Path, seen: set[Path]) -> Found:
    """Read a folder that `eval` wrote or a trial of Harbor's, or else search the folder for data."""
    if folder.resolve() in seen:  # A link such as `latest` must not count twice.
        return
    seen.add(folder.resolve())
    result = read_object(folder / "result.json")
    if (folder / MANIFEST).is_file():
        yield from _read_evaluation(folder)
    elif "task_name" in result or "trial_name" in result | read_object(folder / "config.json"):
        yield from _read_harbor_trial(folder, result)
    else:
        try:
            children = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise InputError(f"{folder}: cannot be read ({error.strerror})") from error
        for path in children:
            if path.is_dir():
                yield from _read_folder(path, seen)
            elif path.suffix.lower() in SUFFIXES and path.is_file():
                yield from _read_file(path, Origin(""), named=False)


def _read_file(path: Path, origin: Origin, *, named: bool) -> Found:
    """Read each row as a trajectory or as a chat. `named` says that the user gave this very file."""
    # Data sets and jobs keep their own settings in JSON files, beside the data.
    may_be_settings = not named and path.suffix.lower() == ".json"
    for row in read_rows(path):
        if isinstance(row, Unreadable):
            yield row
            continue
        place, value = row
        try:
            if is_trajectory(value):
                # The list is made first, so that a damaged trajectory gives no conversation at all.
                yield from list(read_trajectory(value, replace(origin, place=place)))
            elif not may_be_settings or has_messages(value):
                may_be_settings = False
                yield read_row(value, place)
        except (ValueError, RecursionError, TypeError) as error:  # Parquet has types that JSON lacks.
            yield Unreadable(place, str(error))


def _read_harbor_trial(folder: Path, result: dict[str, object]) -> Found:
    """Read the trajectories of one trial, which all get the reward in its result.json."""
    trial = parse_trial(folder, result)
    origin = Origin("", reward=trial.reward, flaw=flaw_of(trial.reward, ()))
    files = sorted([*folder.glob("agent/trajectory*.json"), *folder.glob("steps/*/agent/trajectory*.json")])
    if not files:
        yield Unreadable(str(folder), "this trial has no agent/trajectory.json")
    for path in filter(Path.is_file, files):
        yield from _read_file(path, origin, named=True)


def _read_evaluation(folder: Path) -> Found:
    """Read the rollouts in a folder that `eval` wrote, as with a teacher model."""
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
        if rollout.turns:
            yield from from_rollout(rollout, origin)
        else:
            yield Conversation(origin)
