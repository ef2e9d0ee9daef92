"""Add a Python session, in a sandbox of its own, to an environment that offers no sandbox.

A session runs *cells*: pieces of Python that share their variables, as in a notebook.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.protocols import Environment, Sandbox
from shellcamp.core.records import Result, Tool
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of, offers
from shellcamp.environments.session.python_session import CELL, PYTHON, PythonSession
from shellcamp.environments.wrapper import EnvironmentWrapper
from shellcamp.sandbox.archives import pack_file


class SessionEnvironment(EnvironmentWrapper):
    """An `EnvironmentWrapper` that runs the code agent's cells, and a task's tool `python`."""

    def __init__(self, inner: Environment, task: Task, sandbox: Callable[[], Awaitable[Sandbox]]) -> None:
        """`sandbox` makes a new sandbox. It is called when the first cell comes, if one does."""
        super().__init__(inner, task)
        self._new_sandbox = sandbox
        self._session = PythonSession(self, self._started_sandbox, bash_is_shell=not offers(task, "database"))
        self._sandbox: Sandbox | None = None
        self._cleanup = AsyncExitStack()
        self._cleanup.push_async_callback(inner.close)

    @property
    def _offers_python(self) -> bool:
        return offers(self._task, "python") and all(tool.name != PYTHON.name for tool in self._inner.tools)

    @property
    def tools(self) -> Sequence[Tool]:
        return (PYTHON, *self._inner.tools) if self._offers_python else self._inner.tools

    @property
    def warnings(self) -> Sequence[str]:
        own = self._sandbox.warnings if self._sandbox else ()
        return list(dict.fromkeys([*self._inner.warnings, *own]))

    async def _started_sandbox(self) -> tuple[Sandbox, None]:
        """Return the session's sandbox and its user, who is the image's default. The first call starts it."""
        if self._sandbox is None:
            sandbox = await self._new_sandbox()
            self._cleanup.push_async_callback(sandbox.close)
            await sandbox.start()
            for file in kind_of(self._task).attachments(self._task):
                await _attach(sandbox, file)
            self._sandbox = sandbox
        return self._sandbox, None

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        if tool == CELL or (tool == PYTHON.name and self._offers_python):
            return await self._session.call(tool, arguments, timeout)
        return await self._inner.call(tool, arguments, timeout=timeout)

    async def close(self) -> None:
        await self._cleanup.aclose()


async def _attach(sandbox: Sandbox, file: Path) -> None:
    """Copy a task's attachment into the sandbox's working directory."""
    try:
        archive = await asyncio.to_thread(pack_file, file)
    except OSError as error:
        raise InputError(f"{file}: the attachment cannot be read ({error.strerror}); restore it") from error
    try:
        with archive:
            await sandbox.put(archive, ".")
    except OSError as error:
        raise SandboxError(f"cannot copy {file} into the sandbox: {error}") from error
