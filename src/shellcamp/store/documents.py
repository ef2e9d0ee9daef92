"""Stored JSON files, each with the version of its format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import write_atomic

FORMAT = 1


class Corrupt(InputError):
    """The file is not one that any version wrote."""


def write_document(path: Path, content: Mapping[str, Any], *, durable: bool = True) -> None:
    # What is synced is also what people read, and rollouts are many.
    text = json.dumps({"format": FORMAT, **content}, indent=1 if durable else None)
    write_atomic(path, text + "\n", durable=durable)


def read_document(path: Path) -> dict[str, Any]:
    return parse_document(path.read_bytes(), path)


def parse_document(data: bytes, path: Path | str) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(data)
        newer = (version := content.pop("format")) > FORMAT
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Corrupt(
            f"{path}: damaged, or not written by shellcamp; restore it, or use another folder"
        ) from error
    if newer:
        raise InputError(
            f"{path}: has format {version}, and this version reads up to {FORMAT}; upgrade shellcamp"
        )
    return content
