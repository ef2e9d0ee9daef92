"""Read and write stored JSON files. Each holds one object, with the version of its format in `format`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from shellcamp.core.errors import InputError
from shellcamp.core.files import write_atomic

FORMAT = 1
"""The version that is written, and the newest that can be read."""


class Corrupt(InputError):
    """A stored file is damaged, or was not written by any version of shellcamp."""


def write_document(path: Path, content: Mapping[str, Any], *, durable: bool = True) -> None:
    """Write a file atomically.

    A `durable` file is synced to the disk, and indented for people to read. Files that come in great numbers,
    such as rollouts, are neither.
    """
    text = json.dumps({"format": FORMAT, **content}, indent=1 if durable else None)
    write_atomic(path, text + "\n", durable=durable)


def read_document(path: Path) -> dict[str, Any]:
    """Read a file that `write_document` wrote, and return its content without the version."""
    return parse_document(path.read_bytes(), path)


def parse_document(data: bytes, path: Path | str) -> dict[str, Any]:
    """Parse a document, and refuse one that is damaged or of a newer format. Errors name `path`."""
    try:
        content: dict[str, Any] = _parse_json(data)
        version = content.pop("format")
        is_newer = version > FORMAT
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Corrupt(
            f"{path}: damaged, or not written by shellcamp; restore it, or use another folder"
        ) from error
    if is_newer:
        raise InputError(
            f"{path}: has format {version}, and this version reads up to {FORMAT}; upgrade shellcamp"
        )
    return content


def _parse_json(data: bytes) -> Any:
    """Parse with pydantic, which is three times as quick as `json`, but refuses half a surrogate pair."""
    try:
        return from_json(data)
    except ValueError:
        return json.loads(data)
