"""Any environment, with a Python session in a sandbox beside it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.protocols import Environment, Inspected, Sandbox
from shellcamp.core.records import Result, Score, Task, Tool
from shellcamp.environments import optional
from shellcamp.environments.session.live import CELL, PYTHON, Session
from shellcamp.sandbox.archives import pack_file


class SessionEnvironment:
    """Always `Stepped` and `Inspected`. It fills in for an environment that is not."""

    def __init__(self, inner: Environment, task: Task, sandbox: Callable[[], Awaitable[Sandbox]]) -> None:
        """`sandbox` gives a new one. It is called when the first cell comes, if one does."""
        self.inner, self._task, self._new_sandbox = inner, task, sandbox
        self._session = Session(self, self._place, shell=task.kind != "tools")
        self._sandbox: Sandbox | None = None
        self._cleanup = AsyncExitStack()
        self._cleanup.push_async_callback(inner.close)

    @property
    def instruction(self) -> str:
        return self.inner.instruction

    @property
    def _offers_python(self) -> bool:
        return self._task.kind == "question" and all(tool.name != PYTHON.name for tool in self.inner.tools)

    @property
    def tools(self) -> Sequence[Tool]:
        return (PYTHON, *self.inner.tools) if self._offers_python else self.inner.tools

    @property
    def warnings(self) -> Sequence[str]:
        return list(dict.fromkeys([*self.inner.warnings, *(self._sandbox.warnings if self._sandbox else ())]))

    @property
    def agent_seconds(self) -> float | None:
        return optional.agent_seconds(self.inner, self._task)

    @property
    def tampering(self) -> Sequence[str]:
        return optional.tampering(self.inner)

    @property
    def notes(self) -> Sequence[str]:
        return optional.notes(self.inner)

    async def start(self) -> None:
        await self.inner.start()

    async def _place(self) -> tuple[Sandbox, None]:
        if self._sandbox is None:
            sandbox = await self._new_sandbox()
            self._cleanup.push_async_callback(sandbox.close)
            await sandbox.start()
            if self._task.question and self._task.question.file:
                await _attach(sandbox, self._task.question.file)
            self._sandbox = sandbox
        return self._sandbox, None

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        if tool == CELL or (tool == PYTHON.name and self._offers_python):
            return await self._session.call(tool, arguments, timeout)
        return await self.inner.call(tool, arguments, timeout=timeout)

    async def solve(self) -> Result:
        return await self.inner.solve()

    async def grade(self) -> Sequence[Score]:
        return await self.inner.grade()

    async def next_step(self) -> bool:
        return await optional.next_step(self.inner)

    def save_artifacts(self, folder: Path) -> None:
        if isinstance(self.inner, Inspected):
            self.inner.save_artifacts(folder)

    async def close(self) -> None:
        await self._cleanup.aclose()


async def _attach(sandbox: Sandbox, file: Path) -> None:
    try:
        archive = await asyncio.to_thread(pack_file, file)
    except OSError as error:
        raise InputError(f"{file}: the attachment cannot be read ({error.strerror}); restore it") from error
    try:
        with archive:
            await sandbox.put(archive, ".")
    except OSError as error:
        raise SandboxError(f"cannot copy {file} into the sandbox: {error}") from error
