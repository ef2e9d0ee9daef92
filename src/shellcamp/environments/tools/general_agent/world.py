"""One task's code and its database. Each public method is a request that the host can make."""

import base64
import json
import math
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from . import chance
from .signatures import BadCall, Signature
from .tools import DB

MAX_OUTPUT = 8 << 20


def explain(error: BaseException) -> str:
    text = str(error) if isinstance(error, BadCall) else f"{type(error).__name__}: {error}"
    return text[:20_000].encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", warnings=False)
    return to_jsonable_python(
        value, by_alias=False, fallback=lambda odd: list(odd) if isinstance(odd, Iterable) else str(odd)
    )


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, default=_plain, ensure_ascii=False)
    except TypeError:  # Keys such as dates, for which `default` is not asked.
        return json.dumps(_plain(value), ensure_ascii=False)


def _awaited(value: Any) -> Any:
    if not isinstance(value, types.CoroutineType):
        return value
    import asyncio  # It is slow to import, and few tasks need it.

    return asyncio.run(value)


def _dump(database: DB) -> str:
    return database.model_dump_json(by_alias=True, warnings=False)


class World:
    def load(self, source: str, files: dict[str, str]) -> None:
        for name, data in files.items():
            with open(name, "wb") as file:
                file.write(base64.b64decode(data))
        self._code = compile(source, "tools.py", "exec", dont_inherit=True)

    def begin(self, database: str, clock: float | None, seed: int | None) -> None:
        """Runs tools.py anew, since it may keep state of its own."""
        chance.set_clock(clock)
        chance.set_seed(seed)
        self._task = sys.modules["tools"] = types.ModuleType("tools")
        self._task.__file__ = os.path.abspath("tools.py")
        exec(self._code, vars(self._task))
        self._tools = self._task.TaskTools(self._read(database))
        self._methods = self._tools.tool_methods
        self._signatures: dict[str, Signature] = {}
        self._first = self._last = _dump(self._tools.db)

    def _read(self, database: str) -> DB:
        loaded: DB = self._task.TaskDB.model_validate(json.loads(database))
        return loaded

    def _signature(self, name: str) -> Signature:
        if name not in self._methods:
            raise BadCall(f"There is no tool {name!r}. The tools are: {', '.join(self._methods)}")
        if name not in self._signatures:
            self._signatures[name] = Signature(name, self._methods[name])
        return self._signatures[name]

    def describe(self) -> list[dict[str, Any]]:
        return [self._signature(name).describe() for name in self._methods]

    def _run(self, name: str, arguments: dict[str, Any]) -> Any:
        values = self._signature(name).checked(arguments)
        return _awaited(self._methods[name](**values))

    def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """With the database, if it has changed. A tool that raises may have changed it too."""
        try:
            output, failed = _as_json(self._run(name, arguments)), False
        except BaseException as error:
            output, failed = explain(error), True
        if len(output) > MAX_OUTPUT:
            output, failed = f"The tool ran, but its result has more than {MAX_OUTPUT:,} characters.", True
        before, self._last = self._last, _dump(self._tools.db)
        changed = None if self._last == before else self._last
        return {"output": output.encode(errors="replace").decode(), "failed": failed, "database": changed}

    def dump(self) -> str:
        return self._last

    def follow(self, gold: list[tuple[str, dict[str, Any]]]) -> bool:
        """Makes the gold calls. Did they change anything?"""
        untouched = self._tools.db.get_hash()
        for number, (name, arguments) in enumerate(gold, 1):
            try:
                self._run(name, arguments)
            except Exception as error:
                raise BadCall(f"gold call {number} ({name}) failed: {explain(error)}") from error
        return bool(self._tools.db.get_hash() != untouched)

    def matches(self, database: str) -> bool:
        """The text comes first, since a tool may store what its own schema would not read back."""
        ours = self._tools.db
        return database == _dump(ours) or self._read(database).get_hash() == ours.get_hash()

    def verify(self, database: str | None) -> float | None:
        """None if the task has no such function."""
        if not hasattr(self._task, "verify"):
            return None
        value = _awaited(self._task.verify(self._read(database or self._first)))
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise BadCall(f"verify returned {value!r}, not a number")
        return float(value)
