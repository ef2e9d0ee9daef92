"""The marks by which benchmarks ask not to be trained on. Only their form is here, or we would carry one."""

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

_TAIL = rb"-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}"
# Each pattern starts with a literal, which lets `re` skip through a file. They are for lower-case text.
_NAMED = re.compile(rb"canary[\W_]{1,12}(?:guid|string)\W{1,12}(?:[\w-]{1,30}:){0,2}([0-9a-f]{8}%b)" % _TAIL)
_TAG = re.compile(rb"-canary(?:(?<=bench-.{6})|(?<=harbor-.{6}))\b")
_PLEA = re.compile(rb"never\W{1,12}appear\W{1,12}in\W{1,12}training\W{1,12}corpora")
_ANY_GUID = re.compile(_TAIL)
_CHUNK, _LONGEST = 4 << 20, 256


class Canary(Record):
    file: Path
    guid: str
    """Empty if there is only the sentence or the tag that goes with one."""


def canary_in(data: bytes, known: Collection[str] = ()) -> str | None:
    """The GUID, "" or None. One of the `known` GUIDs counts wherever it stands."""
    data = data.lower()
    if named := _NAMED.search(data):
        return named[1].decode()
    for tail in _ANY_GUID.finditer(data) if known else ():
        if (guid := data[max(0, tail.start() - 8) : tail.end()].decode("latin-1")) in known:
            return guid
    return "" if _PLEA.search(data) or _TAG.search(data) else None


def find_canary(task: Path, known: Collection[str] = ()) -> Canary | None:
    """In any of the task's files as they are on disk, since loading cuts it from the instruction."""
    for file in _files(task):
        for chunk in _chunks(file):
            if (guid := canary_in(chunk, known)) is not None:
                return Canary(file=Path(file), guid=guid)
    return None


def canary_of(task: Task, known: Collection[str] = ()) -> Canary | None:
    """A canary anywhere in a file of questions marks them all."""
    kind = kind_of(task)
    if kind.has_folder:
        return find_canary(task.path, known)
    # The file may hide it by compression or by escapes.
    if (guid := canary_in(task.instruction.encode(errors="replace"), known)) is not None:
        return Canary(file=task.path, guid=guid)
    files = [file for file in (task.path, *kind.attachments(task)) if file.is_file()]
    return next(filter(None, (_in_shared(f, f.stat().st_mtime_ns, frozenset(known)) for f in files)), None)


@lru_cache(64)
def _in_shared(file: Path, version: int, known: frozenset[str]) -> Canary | None:
    return find_canary(file, known)


def canary_guids(tasks: Iterable[Task]) -> set[str]:
    return {found.guid for task in tasks if (found := canary_of(task)) and found.guid}


def _files(task: Path) -> Iterator[str]:
    if task.is_file():
        yield str(task)
    for entry in entries_below(task):
        if entry.is_file(follow_symlinks=False):
            yield entry.path
        elif entry.name in PARTS and Path(entry.path).parent == task:  # Such links are followed when it runs.
            if os.path.isfile(entry.path):
                yield entry.path
            yield from (
                each.path for each in entries_below(entry.path) if each.is_file(follow_symlinks=False)
            )


def _chunks(path: str) -> Iterator[bytes]:
    # What cannot be read cannot reach a model either.
    with suppress(PermissionError), open(path, "rb") as file:
        before = b""
        while chunk := file.read(_CHUNK):
            # Without its zeros, a canary in UTF-16 reads like any other.
            yield (before := before[-_LONGEST:] + chunk.replace(b"\0", b""))
