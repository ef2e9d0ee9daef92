"""A file of JSON lines that only grows."""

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
"""The event that follows a line which a crash cut short, so that real damage stands out."""


def append(path: Path, event: str, content: Mapping[str, Any]) -> None:
    """It is on the disk when this returns. The caller must be the only writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        old, text = file.read(), _line(event, content)
        lines = _lines(old)
        if lines and _is_torn(lines[-1][1]):
            text = _line(_TORN, {}) + text
        file.write(("\n" * (old[-1:] not in (b"", b"\n")) + text).encode())
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> list[dict[str, Any]]:
    """Each entry has its `event` and the time `at`. A file that does not exist has none."""
    try:
        lines = _lines(path.read_bytes())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    entries, torn = [], 0
    for number, line in lines:
        if _is_torn(line):
            torn = torn or number
            continue
        entry = parse_document(line, f"{path}:{number}")
        if (event := entry.get("event")) != _TORN:
            if torn or not isinstance(event, str):
                raise Corrupt(f"{path}:{torn or number}: damaged, or not written by shellcamp; restore it")
            entries.append(entry)
        torn = 0
    return entries


def _line(event: str, content: Mapping[str, Any]) -> str:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return json.dumps({"format": FORMAT, "event": event, "at": now, **content}) + "\n"


def _lines(data: bytes) -> list[tuple[int, bytes]]:
    numbered = enumerate(without_bom(data).splitlines(), 1)
    # A power cut can leave zeros where the last line should be.
    return [(number, kept) for number, line in numbered if (kept := line.strip(b"\0 \t"))]


def _is_torn(line: bytes) -> bool:
    start = b'{"format": '
    if not start.startswith(line[: len(start)]):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False
