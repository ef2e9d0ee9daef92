"""A journal: a file of events, one JSON object to a line, that only grows.

A crash may cut the last line short. Readers skip such a torn line, and the next writer puts the event `torn`
after it. A broken line anywhere else is therefore real damage, and is refused.
"""

import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import without_bom
from shellcamp.store.documents import FORMAT, Corrupt, parse_document

_TORN = "torn"
_START_OF_LINE = b'{"format": '


def append(path: Path, event: str, content: Mapping[str, Any]) -> None:
    """Append an event, which is on the disk when this returns. The caller must be the only writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        old = file.read()
        lines = _numbered_lines(old)
        text = _line(event, content)
        if lines and _is_torn(lines[-1][1]):
            text = _line(_TORN, {}) + text
        if old and not old.endswith(b"\n"):
            text = "\n" + text
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[dict[str, Any]]:
    """Return the entries in order, each with its `event` and the time `at`. A missing file has none."""
    try:
        lines = _numbered_lines(path.read_bytes())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    entries = []
    torn_at = None  # This is the number of the first torn line that no `torn` event has followed yet.
    for number, line in lines:
        if _is_torn(line):
            torn_at = torn_at or number
            continue
        entry = parse_document(line, f"{path}:{number}")
        event = entry.get("event")
        if event == _TORN:
            torn_at = None
        elif torn_at or not isinstance(event, str):
            raise Corrupt(f"{path}:{torn_at or number}: damaged, or not written by shellcamp; restore it")
        else:
            entries.append(entry)
    return entries


def _line(event: str, content: Mapping[str, Any]) -> str:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return json.dumps({"format": FORMAT, "event": event, "at": now, **content}) + "\n"


def _numbered_lines(data: bytes) -> list[tuple[int, bytes]]:
    """Return the lines that are not blank, each with its number."""
    numbered = enumerate(without_bom(data).splitlines(), 1)
    # A power cut can leave zeros where the last line should be.
    return [(number, kept) for number, line in numbered if (kept := line.strip(b"\0 \t"))]


def _is_torn(line: bytes) -> bool:
    """Tell whether a line begins as an entry does, as far as it goes, and is not valid JSON."""
    if not _START_OF_LINE.startswith(line[: len(_START_OF_LINE)]):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False
