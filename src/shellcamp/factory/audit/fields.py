"""The fields of a database, to say where two differ and which of them holds a date."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

_DATE = re.compile(r"(?:19[7-9]|20\d)\d-\d\d-\d\d")


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _leaves(each, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from _leaves(each, f"{path}[{index}]")
    else:
        yield path, value


def _column(path: str) -> str:
    return re.sub(r"\[\d+\]", "[]", path)


def differences(one: str, other: str) -> dict[str, tuple[Any, Any]]:
    """Between two JSON texts, by path. A field that one lacks is None there."""
    if one == other:
        return {}
    old, new = dict(_leaves(json.loads(one))), dict(_leaves(json.loads(other)))
    return {path: (old.get(path), new.get(path)) for path in old | new if old.get(path) != new.get(path)}


def redated(database: str, column: str, old: date, new: date) -> str:
    """With one date changed to another, in one of the fields that `dates` names."""

    def changed(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: changed(each, f"{path}.{key}" if path else key) for key, each in value.items()}
        if isinstance(value, list):
            return [changed(each, f"{path}[]") for each in value]
        return value.replace(str(old), str(new)) if path == column and isinstance(value, str) else value

    return json.dumps(changed(json.loads(database), ""))


def dates(database: str) -> dict[date, list[str]]:
    """The fields that hold each, without their rows' numbers."""
    found: dict[date, dict[str, None]] = {}
    for path, value in _leaves(json.loads(database)):
        if isinstance(value, str) and (match := _DATE.match(value)):
            with suppress(ValueError):
                found.setdefault(date.fromisoformat(match[0]), {})[_column(path)] = None
    return {day: list(paths) for day, paths in found.items()}
