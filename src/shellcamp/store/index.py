"""An index that tells how each rollout in a folder ended, without opening every file.

`rollouts.index` lies beside `rollouts/` and only grows. It is a cache: a line is trusted only while its
rollout's file has the size and the modification time that the line gives. Any other file is opened and read.
"""

import json
import os
from contextlib import suppress
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from types import GenericAlias
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from shellcamp.core.records import Rollout, count_breaks
from shellcamp.store.documents import Corrupt, read_document

_FORMAT = 3


# This is no Record, since a page of the viewer may make 100,000 rows, and Records take five times as long.
@dataclass(slots=True)
class Row:
    """The outcome of one rollout or of one Harbor trial, as reports need it.

    Harbor is another framework for running agents on tasks, and a trial is its word for one attempt.
    """

    task: str
    attempt: int
    reward: float | None
    stop: str
    error: str | None
    error_kind: str | None
    turns: int | None = None
    breaks: int | None = None
    """How many turns did not go on from a recorded one, as after a rewritten history."""
    retries: int | None = None
    tampering: tuple[str, ...] = ()
    verifier_reward: float | None = None
    """The verifier's own number, where `reward` is what the scoring rule makes of it."""
    trial: Path | None = None
    """The folder of a Harbor trial, whose result counts neither turns nor retries."""
    prompt_tokens: int | None = None
    """The sum of the lengths of all prompts, or None if they were not counted."""
    reply_tokens: int | None = None


@dataclass(slots=True)
class StoredRow(Row):
    """The row of a rollout in a store, with the file that it describes. It is one line of the index."""

    group: int | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # The fields that describe the file take no part in comparisons, so two rows with one outcome are equal.
    file: str = field(default="", compare=False)
    """The rollout's file, relative to the folder of rollouts."""
    size: int = field(default=0, compare=False)
    written_ns: int = field(default=0, compare=False)


_TYPES: Any = GenericAlias(tuple, (Literal[3], *(column.type for column in fields(StoredRow))))
_LINE = TypeAdapter[Any](_TYPES)
"""A line is a JSON array: the format's version, and then the fields of `StoredRow` in their order."""


def _row(rollout: Rollout, file: str, stat: os.stat_result) -> StoredRow:
    return StoredRow(
        task=rollout.key.task,
        attempt=rollout.key.attempt,
        reward=rollout.reward,
        stop=rollout.stop,
        error=rollout.error,
        error_kind=rollout.error_kind,
        turns=len(rollout.turns),
        breaks=count_breaks(rollout.turns),
        retries=len(rollout.earlier_errors),
        tampering=rollout.tampering,
        verifier_reward=rollout.verifier_reward,
        prompt_tokens=sum(turn.prompt_tokens for turn in rollout.turns) or None,
        reply_tokens=sum(turn.tokens for turn in rollout.turns) or None,
        group=rollout.key.group,
        warnings=rollout.warnings,
        notes=rollout.notes,
        file=file,
        size=stat.st_size,
        written_ns=stat.st_mtime_ns,
    )


class RolloutIndex:
    """The index of one folder of rollouts.

    Keep the object to read a growing folder again, since it then opens only what has changed.
    """

    def __init__(self, folder: Path, *, follow_links: bool = True) -> None:
        self._folder = folder
        self._follow_links = follow_links
        self._path = folder.with_name(f"{folder.name}.index")
        self._known: dict[str, StoredRow] = {}
        """The latest row of each file, which may be out of date."""
        self._offset = 0
        """How many bytes of the index have been read."""

    def add(self, rollout: Rollout, path: Path) -> None:
        """Append the line of a rollout that has been written to `path`. A lost line only slows reading."""
        with suppress(OSError), self._path.open("ab", buffering=0) as index:
            row = _row(rollout, path.relative_to(self._folder).as_posix(), path.stat())
            # The line break comes first, so that a line which a crash cut short spoils no other.
            index.write(b"\n" + json.dumps([_FORMAT, *astuple(row)], separators=(",", ":")).encode())

    def read(self) -> tuple[list[StoredRow], list[Path]]:
        """Return the rows in no set order, and the files that cannot be read. Nothing is written."""
        self._load_new_lines()
        rows: list[StoredRow] = []
        damaged: list[str] = []
        self._scan(str(self._folder), "", rows, damaged)
        return rows, [self._folder / file for file in sorted(damaged)]

    def _load_new_lines(self) -> None:
        if not self._path.is_file() or (self._path.is_symlink() and not self._follow_links):
            return
        parse = _LINE.validator.validate_json
        with suppress(OSError), self._path.open("rb") as index:
            index.seek(self._offset)
            for line in index:
                if line.endswith(b"\n"):  # The last line may be half written, so it is read again next time.
                    self._offset += len(line)
                try:
                    row = StoredRow(*parse(line)[1:])
                except ValidationError:
                    continue
                self._known[row.file] = row

    def _read_file(self, file: str, stat: os.stat_result) -> StoredRow | None:
        """Make a row from the rollout's own file, or return None if that is damaged."""
        with suppress(Corrupt, ValidationError, OSError, RecursionError):
            self._known[file] = _row(Rollout.model_validate(read_document(self._folder / file)), file, stat)
            return self._known[file]
        return None

    def _scan(self, folder: str, prefix: str, rows: list[StoredRow], damaged: list[str]) -> None:
        """Add each rollout below `folder` to `rows` or to `damaged`. `prefix` is its relative path."""
        follow, known = self._follow_links, self._known
        try:
            # Through a descriptor, the kernel need not walk the whole path for each file.
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | (0 if follow else os.O_NOFOLLOW))
        except (FileNotFoundError, NotADirectoryError):
            return
        try:
            for name in sorted(os.listdir(fd)):  # This is near the order of writing, which suits the caches.
                try:
                    stat = os.stat(name, dir_fd=fd, follow_symlinks=follow and name.endswith(".json"))
                except FileNotFoundError:
                    continue
                file = prefix + name
                row = known.get(file)
                if row and row.written_ns == stat.st_mtime_ns and row.size == stat.st_size:
                    rows.append(row)
                elif S_ISDIR(stat.st_mode):
                    self._scan(f"{folder}/{name}", f"{file}/", rows, damaged)
                elif not name.endswith(".json"):
                    continue
                elif S_ISREG(stat.st_mode) and (row := self._read_file(file, stat)):
                    rows.append(row)
                else:
                    damaged.append(file)
        finally:
            os.close(fd)
