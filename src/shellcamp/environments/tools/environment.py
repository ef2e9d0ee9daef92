"""The environment of a tool task: its tools, on a database that the agent never sees.

The gold calls are the task's reference solution, a list of tool calls in its gold.json. The reward is the
better of two scores: whether the database equals the one that the gold calls leave, and what the task's own
`verify(db)` says of it.

A tool may run what it is given, as one that calls `eval` does. So the sandbox in which the agent's calls run
never holds the gold calls, and gives no verdict. A second sandbox grades, and gets nothing from the first but
the database as JSON. If no tool can run its arguments (see `takes_only_data`), a second sandbox would double
a rollout's cost and guard nothing, so the first one grades.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pydantic import FiniteFloat, TypeAdapter

from shellcamp.core.errors import SetupError, VerifierError
from shellcamp.core.records import Result, Tool
from shellcamp.core.scoring import Score
from shellcamp.core.task import Task
from shellcamp.environments.kind import Sandboxes, ToolUse
from shellcamp.environments.tools.process import ToolCodeFailed, ToolProcess
from shellcamp.environments.tools.reader import gold_calls

# These validate the values that come back from the sandbox.
_TOOLS = TypeAdapter(tuple[Tool, ...])
_TEXT = TypeAdapter(str)
_BOOL = TypeAdapter(bool)
_OPTIONAL_NUMBER: TypeAdapter[float | None] = TypeAdapter(FiniteFloat | None)

_HARMLESS_MODULES = (
    r"(?:__future__|general_agent\.tools|pydantic|typing|datetime|math|random|collections|itertools"
    r"|hashlib|json|re|enum|uuid)"
)
_HARMLESS_IMPORT = re.compile(
    rf"\s*(?:from {_HARMLESS_MODULES} import [\w\s,(]*\)?|import {_HARMLESS_MODULES}(?: as \w+)?)\s*(?:#.*)?"
)
_RISKY_CALLS = "open|compile|vars|globals|locals|help|input"
_RISKY_NAMES = (
    "eval|exec|getattr|setattr|delattr|breakpoint"
    "|ImportString|create_model|parse_raw|parse_file|get_type_hints|ForwardRef"
)
_RISKY_CODE = re.compile(rf"\b(?:(?:{_RISKY_CALLS})\s*\(|(?:{_RISKY_NAMES})\b|__(?!future__)\w+__)")
"""Matches code that could reach files, run text or look up a name. Any dunder name could."""


def takes_only_data(source: str) -> bool:
    """Tell whether an agent's arguments can be nothing but data to the tools.py with this source.

    This only searches the source for risky imports and names, and says no when in doubt. An author could hide
    such code from it, but the author controls grading anyway, through `verify`.
    """
    imports = (line for line in source.splitlines() if "import" in line and re.search(r"\bimport\b", line))
    return all(map(_HARMLESS_IMPORT.fullmatch, imports)) and not _RISKY_CODE.search(source)


class _VerifyOutcome(NamedTuple):
    """The value that a task's `verify` returned, or how it failed. Both are None if it has no `verify`."""

    value: float | None
    error: str | None


@dataclass(frozen=True)
class ToolReplay:
    """What a list of calls did when an audit replayed it."""

    results: tuple[Result, ...]
    changed: tuple[bool, ...]
    """For each call, whether it changed the database."""
    untouched: str
    """The database before the calls, as JSON."""
    database: str
    """The database after the calls, as JSON."""
    verify: float | None
    """What the task's `verify` returned. It is None if that failed, or if the task has none."""
    verify_error: str | None

    @property
    def hash(self) -> str:
        """A short digest of the database after the calls."""
        return _hash(self.database)

    @property
    def untouched_hash(self) -> str:
        """A short digest of the database before the calls."""
        return _hash(self.untouched)


def _hash(database: str) -> str:
    return hashlib.sha256(database.encode()).hexdigest()[:12]


class ToolEnvironment:
    """The `Environment` of one rollout of a tool task. Audits also use it to replay calls."""

    def __init__(self, task: Task, sandboxes: Sandboxes) -> None:
        self._task = task
        self._seconds = task.limits.verifier_seconds
        make_sandbox = partial(sandboxes.sandbox, task, task.container)
        self._process = ToolProcess(task, make_sandbox)
        self._replay_process = ToolProcess(task, make_sandbox)
        self.instruction = task.instruction
        self.tools: Sequence[Tool] = ()

    @property
    def warnings(self) -> Sequence[str]:
        return self._process.warnings

    async def start(self, *, for_replays: bool = False) -> None:
        """Load the task's code and list its tools. `for_replays` does that in the sandbox of `replay`."""
        file = self._task.path / "tools.py"
        process = self._replay_process if for_replays else self._process
        await process.begin()
        try:
            self.tools = await process.ask(_TOOLS, self._seconds, "describe")
        except ToolCodeFailed as error:
            raise SetupError(f"{file}: the tools' signatures could not be read: {error}") from error
        if not self.tools:
            raise SetupError(f"{file}: TaskTools has no tools; mark its methods with @tool")

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        return await self._process.call(tool, arguments, timeout)

    async def solve(self) -> Result:
        for number, (name, arguments) in enumerate(gold_calls(self._task), 1):
            result = await self.call(name, arguments)
            if result.exit_code:
                return Result(output=f"gold call {number} ({name}) failed: {result.output}", exit_code=1)
        return Result(output="")

    async def grade(self) -> Sequence[Score]:
        database = self._process.database
        if takes_only_data(self._process.source):
            # The agent's calls may have used up the sandbox's memory, so a failure here gets a new sandbox.
            with suppress(SetupError, VerifierError):
                return await self._grade(database)
        await self._process.close()
        return await self._grade(database)

    async def _grade(self, database: str | None) -> Sequence[Score]:
        """Score the database that the agent left, which is None if the agent changed nothing."""
        await self._process.begin()
        # `verify` runs before the gold calls. They may leave state outside the database, which it would count
        # as the agent's work.
        outcome = await self._run_verify(self._process, database)
        if outcome.error is not None:
            # The gold calls get a new sandbox, without what the failed `verify` left behind.
            await self._process.close()
        equals_gold = await self._equals_gold(database)
        gold_is_idle = "the gold calls change nothing, so an equal database shows nothing"
        parts = (
            Score(name="db_hash", value=equals_gold, explanation=gold_is_idle if equals_gold is None else ""),
            await self._verify_score(database, outcome, already_passed=bool(equals_gold)),
        )
        await self._process.close()
        values = [part.value for part in parts if part.value is not None]
        if not values:
            raise VerifierError(f"{self._task.path}: {gold_is_idle}, and tools.py has no verify(db)")
        return Score(name="reward", value=max(values)), *parts

    async def _equals_gold(self, database: str | None) -> bool | None:
        """Tell whether the database equals the one after the gold calls. None means they change nothing."""
        try:
            changed = await self._process.ask(_BOOL, self._seconds, "run_gold_calls", gold_calls(self._task))
        except ToolCodeFailed as error:
            raise VerifierError(f"{self._task.path / 'gold.json'}: {error}") from error
        if not changed:
            return None
        if not database:
            return False
        try:
            return bool(await self._process.ask(_BOOL, self._seconds, "matches", database))
        # The task's code worked on the gold calls' database, so the agent's must differ.
        except ToolCodeFailed:
            return False

    async def _verify_score(
        self, database: str | None, outcome: _VerifyOutcome, *, already_passed: bool
    ) -> Score:
        """Turn the outcome of `verify` into a score.

        If `verify` failed and the reward depends on it, it is run on the untouched database. If it works
        there, the agent is to blame and gets 0. Otherwise the task is broken, which is an error.
        """
        if outcome.error is None:
            explanation = "tools.py has none" if outcome.value is None else ""
            return Score(name="verify", value=outcome.value, explanation=explanation)
        if already_passed:
            return Score(name="verify", value=None, explanation=f"verify failed: {outcome.error}")
        await self._process.begin()
        if database is None or (await self._run_verify(self._process, None)).error is not None:
            raise VerifierError(f"{self._task.path}: verify fails on the untouched database: {outcome.error}")
        blame = f"verify works on the untouched database, but not after the agent: {outcome.error}"
        return Score(name="verify", value=0, explanation=blame)

    async def _run_verify(self, process: ToolProcess, database: str | None) -> _VerifyOutcome:
        try:
            value = await process.ask(_OPTIONAL_NUMBER, self._seconds, "verify", database)
        except ToolCodeFailed as error:
            return _VerifyOutcome(value=None, error=str(error))
        return _VerifyOutcome(value=value, error=None)

    async def replay(
        self,
        calls: Sequence[ToolUse],
        *,
        clock: float | None = None,
        seed: int | None = None,
        on: str | None = None,
    ) -> ToolReplay:
        """Make these calls for an audit, and go on after any that fails.

        Each replay runs tools.py anew, on the untouched database or on the JSON in `on`, in a sandbox that
        only replays use. `clock` is the Unix time that the code sees, and `seed` fixes `random` and
        `uuid.uuid4`. Replays need no `start`, and must run one at a time.
        """
        process = self._replay_process
        await process.begin(clock, seed, on)
        untouched = await process.ask(_TEXT, self._seconds, "dump")
        results, changed = [], []
        for name, arguments in calls:
            before = process.database
            results.append(await process.call(name, arguments))
            changed.append(process.database != before)
        database = process.database or untouched
        outcome = await self._run_verify(process, process.database)
        return ToolReplay(tuple(results), tuple(changed), untouched, database, outcome.value, outcome.error)

    async def close(self) -> None:
        for process in (self._process, self._replay_process):
            await process.close()
