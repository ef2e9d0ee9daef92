"""For a task without a shell, a probe's script is a list of calls, as JSON."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.records import Result
from shellcamp.core.task import Record
from shellcamp.core.text import head_and_tail
from shellcamp.environments.kind import ToolUse

_RESULT_CHARACTERS = 300


class Calls(Record):
    calls: Sequence[tuple[str, dict[str, Any]]] = ()
    clock: datetime | None = None
    """What a tool task's code takes for the time. UTC, unless it says otherwise."""
    seed: int | None = None

    @property
    def timestamp(self) -> float | None:
        return self.clock.replace(tzinfo=self.clock.tzinfo or UTC).timestamp() if self.clock else None

    @property
    def script(self) -> str:
        return json.dumps(self.model_dump(mode="json", exclude_none=True))


def read_calls(script: str, where: object = "the script") -> Calls:
    """A bare list will do, as in gold.json."""
    try:
        data = json.loads(script or "[]")
        return Calls.model_validate({"calls": data} if isinstance(data, list) else {"calls": None} | data)
    except (ValidationError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f'{where}: this task has no shell; give JSON such as [["tool", {{"id": 1}}]], '
            'or {"calls": [...], "clock": "2026-01-31T12:00:00", "seed": 1}'
        ) from error


def listing(calls: Sequence[ToolUse], results: Sequence[Result]) -> str:
    return "\n".join(
        f"{name}{' failed' * bool(result.exit_code)}: {head_and_tail(result.output, _RESULT_CHARACTERS)}"
        for (name, _), result in zip(calls, results, strict=False)
    )
