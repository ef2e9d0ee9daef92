"""Load one task's code and its database, and carry out the host's requests on them."""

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

from . import clock_and_seed
from .signatures import BadCall, Signature
from .tools import DB

MAX_OUTPUT = 8 << 20
"""The most characters that a tool's result may have."""
_MAX_ERROR_CHARACTERS = 20_000


def explain(error: BaseException) -> str:
    """Describe an error in text that can be sent as UTF-8."""
    text = str(error) if isinstance(error, BadCall) else f"{type(error).__name__}: {error}"
    return text[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()


def _to_json_value(value: Any) -> Any:
    """Convert a value that JSON cannot hold. One of an unknown type becomes a list or a text."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", warnings=False)
    return to_jsonable_python(
        value, by_alias=False, fallback=lambda odd: list(odd) if isinstance(odd, Iterable) else str(odd)
    )


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, default=_to_json_value, ensure_ascii=False)
    except TypeError:  # `default` is not asked about keys, such as dates.
        return json.dumps(_to_json_value(value), ensure_ascii=False)


def _awaited(value: Any) -> Any:
    """Return a function's value, which is run first if it is a coroutine."""
    if not isinstance(value, types.CoroutineType):
        return value
    import asyncio  # It is slow to import, and few tasks need it.

    return asyncio.run(value)


def _dump(database: DB) -> str:
    return database.model_dump_json(by_alias=True, warnings=False)


class ToolServer:
    """One task's tools and database. Each public method is a request that the host can make."""

    def load(self, source: str, files: dict[str, str]) -> None:
        """Compile tools.py, and write its data files, which come in base64, to the working directory."""
        for name, data in files.items():
            with open(name, "wb") as file:
                file.write(base64.b64decode(data))
        self._code = compile(source, "tools.py", "exec", dont_inherit=True)

    def begin(self, database: str, clock: float | None, seed: int | None) -> None:
        """Start from a database. tools.py is run anew, since it may keep state of its own."""
        clock_and_seed.set_clock(clock)
        clock_and_seed.set_seed(seed)
        self._module = sys.modules["tools"] = types.ModuleType("tools")
        self._module.__file__ = os.path.abspath("tools.py")
        exec(self._code, vars(self._module))
        self._tools = self._module.TaskTools(self._read(database))
        self._methods = self._tools.tool_methods
        self._signatures: dict[str, Signature] = {}
        self._initial_database = self._latest_database = _dump(self._tools.db)

    def _read(self, database: str) -> DB:
        loaded: DB = self._module.TaskDB.model_validate(json.loads(database))
        return loaded

    def _signature(self, name: str) -> Signature:
        if name not in self._methods:
            raise BadCall(f"There is no tool {name!r}. The tools are: {', '.join(self._methods)}")
        if name not in self._signatures:
            self._signatures[name] = Signature(name, self._methods[name])
        return self._signatures[name]

    def describe(self) -> list[dict[str, Any]]:
        """Return the name, the description and the parameters' schema of each tool."""
        return [self._signature(name).describe() for name in self._methods]

    def _run(self, name: str, arguments: dict[str, Any]) -> Any:
        values = self._signature(name).checked(arguments)
        return _awaited(self._methods[name](**values))

    def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Call a tool. The reply has the database if that has changed, even if the tool then raised."""
        try:
            output, failed = _as_json(self._run(name, arguments)), False
        except BaseException as error:
            output, failed = explain(error), True
        if len(output) > MAX_OUTPUT:
            output, failed = f"The tool ran, but its result has more than {MAX_OUTPUT:,} characters.", True
        before = self._latest_database
        self._latest_database = _dump(self._tools.db)
        changed = None if self._latest_database == before else self._latest_database
        return {"output": output.encode(errors="replace").decode(), "failed": failed, "database": changed}

    def dump(self) -> str:
        """Return the database as JSON, as the last `begin` or `call` left it."""
        return self._latest_database

    def run_gold_calls(self, gold: list[tuple[str, dict[str, Any]]]) -> bool:
        """Make the gold calls, and tell whether they changed the database."""
        untouched = self._tools.db.get_hash()
        for number, (name, arguments) in enumerate(gold, 1):
            try:
                self._run(name, arguments)
            except Exception as error:
                raise BadCall(f"gold call {number} ({name}) failed: {explain(error)}") from error
        return bool(self._tools.db.get_hash() != untouched)

    def matches(self, database: str) -> bool:
        """Tell whether a database equals the present one.

        The texts are compared first, since a tool may store what its own schema would not read back.
        """
        ours = self._tools.db
        return database == _dump(ours) or self._read(database).get_hash() == ours.get_hash()

    def verify(self, database: str | None) -> float | None:
        """Run the task's `verify` on a database, or on the initial one. Return None if it has no `verify`."""
        if not hasattr(self._module, "verify"):
            return None
        value = _awaited(self._module.verify(self._read(database or self._initial_database)))
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise BadCall(f"verify returned {value!r}, not a number")
        return float(value)
