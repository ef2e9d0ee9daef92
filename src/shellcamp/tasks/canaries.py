"""Find canaries, the strings by which benchmarks ask not to be trained on.

A canary is usually a comment with a unique id, a GUID, in each of a benchmark's files. This module holds only
patterns for them, since a real one would mark this file too.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from shellcamp.core.task import Record, Task
from shellcamp.environments.digests import entries_below
from shellcamp.environments.kind import kind_of
from shellcamp.environments.terminal.reader import PARTS

_GUID_TAIL = rb"-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
_GUID_HEAD_DIGITS = 8
# Each pattern starts with a literal, which lets `re` skip through a file. They are for lower-case text.
_LABELLED_GUID = re.compile(
    rb"canary[\W_]{1,12}(?:guid|string)\W{1,12}(?:[\w-]{1,30}:){0,2}([0-9a-f]{8}%b)" % _GUID_TAIL
)
_TAG = re.compile(rb"-canary(?:(?<=bench-.{6})|(?<=harbor-.{6}))\b")
"""Matches the tag that a benchmark, or the framework Harbor, writes beside a canary."""
_WARNING = re.compile(rb"never\W{1,12}appear\W{1,12}in\W{1,12}training\W{1,12}corpora")
_ANY_GUID = re.compile(_GUID_TAIL)
_CHUNK = 4 << 20
_OVERLAP = 256
"""Chunks overlap by this many bytes, so that a canary on their border is found."""


class Canary(Record):
    """A canary, and the file in which it was found."""

    file: Path
    guid: str
    """The canary's GUID. It is empty if there is only the sentence or the tag that goes with one."""


def canary_in(data: bytes, known: Collection[str] = ()) -> str | None:
    """Return the GUID of a canary in `data`, "" for a canary without a GUID, or None if there is no canary.

    One of the `known` GUIDs counts wherever it stands, even without a label.
    """
    data = data.lower()
    # `in` is several times as quick as a pattern, and few files hold these words.
    says_canary = b"canary" in data
    if says_canary and (labelled := _LABELLED_GUID.search(data)):
        return labelled[1].decode()
    if known:
        for tail in _ANY_GUID.finditer(data):
            guid = data[max(0, tail.start() - _GUID_HEAD_DIGITS) : tail.end()].decode("latin-1")
            if guid in known:
                return guid
    has_warning = b"corpora" in data and _WARNING.search(data)
    return "" if has_warning or (says_canary and _TAG.search(data)) else None


def find_canary(task: Path, known: Collection[str] = ()) -> Canary | None:
    """Search a task's files as they are on disk, since loading cuts the canary from the instruction."""
    for file in _files(task):
        for chunk in _chunks(file):
            if (guid := canary_in(chunk, known)) is not None:
                return Canary(file=Path(file), guid=guid)
    return None


def canary_of(task: Task, known: Collection[str] = ()) -> Canary | None:
    """Find a canary in a task of any kind. One anywhere in a file of questions marks them all."""
    kind = kind_of(task)
    if kind.has_folder:
        return find_canary(task.path, known)
    # The instruction is searched too, since its file may hide a canary by compression or by escapes.
    if (guid := canary_in(task.instruction.encode(errors="replace"), known)) is not None:
        return Canary(file=task.path, guid=guid)
    for file in (task.path, *kind.attachments(task)):
        if file.is_file() and (canary := _find_once(file, file.stat().st_mtime_ns, frozenset(known))):
            return canary
    return None


@lru_cache(64)
def _find_once(file: Path, version: int, known: frozenset[str]) -> Canary | None:
    """Search a file that many tasks share.

    `version` is its time of change, so that an edited file is searched again.
    """
    return find_canary(file, known)


def canary_guids(tasks: Iterable[Task]) -> set[str]:
    """Collect the GUIDs of the tasks' canaries, to pass as `known` when searching other tasks."""
    canaries = map(canary_of, tasks)
    return {canary.guid for canary in canaries if canary and canary.guid}


def _files(task: Path) -> Iterator[str]:
    """Yield a task's files. A link counts only if it is one of the task's parts, as when the task runs."""
    if task.is_file():
        yield str(task)
    for entry in entries_below(task):
        if entry.is_file(follow_symlinks=False):
            yield entry.path
        elif entry.name in PARTS and Path(entry.path).parent == task:
            if os.path.isfile(entry.path):
                yield entry.path
            for linked in entries_below(entry.path):
                if linked.is_file(follow_symlinks=False):
                    yield linked.path


def _chunks(path: str) -> Iterator[bytes]:
    # What cannot be read cannot reach a model either.
    with suppress(PermissionError), open(path, "rb") as file:
        window = b""
        while chunk := file.read(_CHUNK):
            # Without its zeros, a canary in UTF-16 reads like any other.
            window = window[-_OVERLAP:] + chunk.replace(b"\0", b"")
            yield window
