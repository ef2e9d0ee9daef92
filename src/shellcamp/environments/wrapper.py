"""The base of the environments that add something to another one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shellcamp.core.protocols import Environment, Inspected, Stepped
from shellcamp.core.records import Result, Tool
from shellcamp.core.scoring import Score
from shellcamp.core.task import Task


class EnvironmentWrapper:
    """An `Environment` that passes everything on to `inner`.

    A wrapper always implements two optional protocols: `Stepped` (several instructions in turn) and
    `Inspected` (findings of tampering, notes and artifacts). If `inner` lacks them, the wrapper reports one
    instruction and no findings. So its callers need not check which protocols `inner` has.
    """

    def __init__(self, inner: Environment, task: Task) -> None:
        self._inner = inner
        self._task = task

    def __getattr__(self, name: str) -> Any:
        """Give an agent what only its own kind of environment has, such as `local_terminal`."""
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        """Keep only private attributes here, so that what an agent sets reaches its environment."""
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._inner, name, value)

    @property
    def instruction(self) -> str:
        return self._inner.instruction

    @property
    def tools(self) -> Sequence[Tool]:
        return self._inner.tools

    @property
    def warnings(self) -> Sequence[str]:
        return self._inner.warnings

    @property
    def agent_seconds(self) -> float | None:
        if isinstance(self._inner, Stepped):
            return self._inner.agent_seconds
        return self._task.limits.agent_seconds

    @property
    def tampering(self) -> Sequence[str]:
        return self._inner.tampering if isinstance(self._inner, Inspected) else ()

    @property
    def notes(self) -> Sequence[str]:
        return self._inner.notes if isinstance(self._inner, Inspected) else ()

    async def start(self) -> None:
        await self._inner.start()

    async def call(self, tool: str, arguments: Mapping[str, Any], *more: Any, **options: Any) -> Result:
        """Pass on just what was given, since the user's own agent and environment may use others."""
        return await self._inner.call(tool, arguments, *more, **options)

    async def solve(self) -> Result:
        return await self._inner.solve()

    async def grade(self) -> Sequence[Score]:
        return await self._inner.grade()

    async def next_step(self) -> bool:
        return await self._inner.next_step() if isinstance(self._inner, Stepped) else False

    def save_artifacts(self, folder: Path) -> None:
        if isinstance(self._inner, Inspected):
            self._inner.save_artifacts(folder)

    async def close(self) -> None:
        await self._inner.close()
