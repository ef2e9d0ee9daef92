"""A task in the general-agent format: its tools, on a database that the agent never sees.

A tool may run what it is given, as one that calls `eval` does. Its sandbox never holds the gold calls,
and gives no verdict: a second one grades, and gets nothing from the first but the database as JSON.
Where the tools take only data, that would double a rollout's cost and guard nothing.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import FiniteFloat, TypeAdapter

from shellcamp.core.errors import SetupError, VerifierError
from shellcamp.core.records import Result, Tool
from shellcamp.core.scoring import Score
from shellcamp.core.task import Task
from shellcamp.environments.kind import Sandboxes, ToolUse
from shellcamp.environments.tools.process import Failed, ToolProcess
from shellcamp.environments.tools.reader import gold_calls

_TOOLS, _TEXT, _TRUTH = TypeAdapter(tuple[Tool, ...]), TypeAdapter(str), TypeAdapter(bool)
_VALUE: TypeAdapter[float | None] = TypeAdapter(FiniteFloat | None)


@dataclass(frozen=True)
class ToolReplay:
    results: tuple[Result, ...]
    changed: tuple[bool, ...]
    """For each call, whether it changed the database."""
    untouched: str
    database: str
    """As JSON, like `untouched`."""
    verify: float | None
    verify_error: str | None
    """Both are None if the task has no `verify`."""

    @property
    def hash(self) -> str:
        return _hash(self.database)

    @property
    def untouched_hash(self) -> str:
        return _hash(self.untouched)


def _hash(database: str) -> str:
    return hashlib.sha256(database.encode()).hexdigest()[:12]


class ToolEnvironment:
    def __init__(self, task: Task, sandboxes: Sandboxes) -> None:
        self._task, self._seconds = task, task.limits.verifier_seconds
        self._process, self._replays = (
            ToolProcess(task, lambda: sandboxes.sandbox(task, task.container)) for _ in range(2)
        )
        self.instruction = task.instruction
        self.tools: Sequence[Tool] = ()

    @property
    def warnings(self) -> Sequence[str]:
        return self._process.warnings

    async def start(self, *, for_replays: bool = False) -> None:
        file, process = self._task.path / "tools.py", self._replays if for_replays else self._process
        await process.begin()
        try:
            self.tools = await process.ask(_TOOLS, self._seconds, "describe")
        except Failed as error:
            raise SetupError(f"{file}: the tools' signatures could not be read: {error}") from error
        if not self.tools:
            raise SetupError(f"{file}: TaskTools has no tools; mark its methods with @tool")

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        return await self._process.call(tool, arguments, timeout)

    async def solve(self) -> Result:
        for number, (name, arguments) in enumerate(gold_calls(self._task), 1):
            if (result := await self.call(name, arguments)).exit_code:
                return Result(output=f"gold call {number} ({name}) failed: {result.output}", exit_code=1)
        return Result(output="")

    async def grade(self) -> Sequence[Score]:
        database = self._process.database
        if takes_only_data(self._process.source):
            with suppress(SetupError, VerifierError):  # The agent's calls may have used up its memory.
                return await self._grade(database)
        await self._process.close()
        return await self._grade(database)

    async def _grade(self, database: str | None) -> Sequence[Score]:
        await self._process.begin()
        # Before the gold calls, or it could count what they leave outside the database as the agent's work.
        verdict = await self._verify(self._process, database)
        if verdict[1] is not None:
            await self._process.close()  # Nothing else must meet what that try left behind.
        same = await self._equals_gold(database)
        idle = "the gold calls change nothing, so an equal database shows nothing"
        parts = (
            Score(name="db_hash", value=same, explanation=idle if same is None else ""),
            await self._verified(database, *verdict, settled=bool(same)),
        )
        await self._process.close()
        if not (values := [part.value for part in parts if part.value is not None]):
            raise VerifierError(f"{self._task.path}: {idle}, and tools.py has no verify(db)")
        return Score(name="reward", value=max(values)), *parts

    async def _equals_gold(self, database: str | None) -> bool | None:
        """None if the gold calls change nothing."""
        try:
            if not await self._process.ask(_TRUTH, self._seconds, "follow", gold_calls(self._task)):
                return None
        except Failed as error:
            raise VerifierError(f"{self._task.path / 'gold.json'}: {error}") from error
        try:
            return bool(database and await self._process.ask(_TRUTH, self._seconds, "matches", database))
        except Failed:  # The gold's database gave no trouble, so this is another.
            return False

    async def _verified(
        self, database: str | None, value: float | None, error: str | None, *, settled: bool
    ) -> Score:
        if error is None:
            return Score(name="verify", value=value, explanation="tools.py has none" * (value is None))
        if settled:
            return Score(name="verify", value=None, explanation=f"verify failed: {error}")
        await self._process.begin()
        if database is None or (await self._verify(self._process, None))[1] is not None:
            raise VerifierError(f"{self._task.path}: verify fails on the untouched database: {error}")
        blame = f"verify works on the untouched database, but not after the agent: {error}"
        return Score(name="verify", value=0, explanation=blame)

    async def _verify(self, process: ToolProcess, database: str | None) -> tuple[float | None, str | None]:
        try:
            return await process.ask(_VALUE, self._seconds, "verify", database), None
        except Failed as error:
            return None, str(error)

    async def replay(
        self,
        calls: Sequence[ToolUse],
        *,
        clock: float | None = None,
        seed: int | None = None,
        on: str | None = None,
    ) -> ToolReplay:
        """For audits, one at a time, and without `start`. It goes on after a call that fails.

        Each runs tools.py anew, on the untouched database or `on`, in a sandbox that only replays use.
        `clock` is the Unix time that the code sees, and `seed` fixes `random` and `uuid.uuid4`.
        """
        process, results, changed = self._replays, [], []
        await process.begin(clock, seed, on)
        untouched = await process.ask(_TEXT, self._seconds, "dump")
        for name, arguments in calls:
            before = process.database
            results.append(await process.call(name, arguments))
            changed.append(process.database != before)
        database = process.database or untouched
        verdict = await self._verify(process, process.database)
        return ToolReplay(tuple(results), tuple(changed), untouched, database, *verdict)

    async def close(self) -> None:
        for process in (self._process, self._replays):
            await process.close()


_MODULES = (
    r"(?:__future__|general_agent\.tools|pydantic|typing|datetime|math|random|collections|itertools"
    r"|hashlib|json|re|enum|uuid)"
)
_PLAIN_IMPORT = re.compile(
    rf"\s*(?:from {_MODULES} import [\w\s,(]*\)?|import {_MODULES}(?: as \w+)?)\s*(?:#.*)?"
)
_CALLED = ("open", "compile", "vars", "globals", "locals", "help", "input")
_NAMED = (
    *("eval", "exec", "getattr", "setattr", "delattr", "breakpoint"),
    *("ImportString", "create_model", "parse_raw", "parse_file", "get_type_hints", "ForwardRef"),
)
_REACHING = re.compile(rf"\b(?:(?:{'|'.join(_CALLED)})\s*\(|(?:{'|'.join(_NAMED)})\b|__(?!future__)\w+__)")


def takes_only_data(source: str) -> bool:
    """It imports nothing that reaches files or programs, runs no text, and looks up no name."""
    imports = (line for line in source.splitlines() if "import" in line and re.search(r"\bimport\b", line))
    return all(map(_PLAIN_IMPORT.fullmatch, imports)) and not _REACHING.search(source)
