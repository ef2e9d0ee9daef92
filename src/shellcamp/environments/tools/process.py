"""A tool task's code, running in a sandbox of its own. Nothing that comes back from it is trusted."""

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from shellcamp.core.errors import InputError, SetupError
from shellcamp.core.files import read_text
from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Result
from shellcamp.core.task import PYTHON_IMAGE, Task
from shellcamp.environments.tools.reader import data_files
from shellcamp.sandbox.pipes import FENCE

_CALL_SECONDS = 60
_MAX_REPLY_BYTES = 64 << 20
_PACKAGE = Path(__file__).with_name("general_agent")


class Failed(Exception):
    """The task's code raised, hung or crashed."""


class Raised(Failed):
    """The process lives on."""


class Hung(Failed):
    pass


class _Reply(BaseModel):
    value: Any = None
    error: str | None = None


class _Called(BaseModel):
    output: str
    failed: bool
    database: str | None


_CALLED = TypeAdapter(_Called)
_NOTHING: TypeAdapter[None] = TypeAdapter(None)


class ToolProcess:
    """It starts when first asked, and after a hang or a crash again, in a new sandbox."""

    def __init__(self, task: Task, make: Callable[[], Awaitable[Sandbox]]) -> None:
        self._task, self._make = task, make
        self._sandbox: Sandbox | None = None
        self._chance: tuple[float | None, int | None] = None, None
        self._lock = asyncio.Lock()
        self.database: str | None = None
        """As the last finished call left it. None while it is untouched."""
        self.source = ""
        self.warnings: list[str] = []

    async def begin(self, clock: float | None = None, seed: int | None = None, on: str | None = None) -> None:
        """From the untouched database, or from the one given as JSON."""
        self.database, self._chance = on, (clock, seed)
        try:
            await self._begin()
        except Failed as error:
            raise SetupError(f"{self._task.path}: tools.py and db.json did not load: {error}") from error

    async def _begin(self) -> None:
        folder, seconds = self._task.path, self._task.limits.verifier_seconds
        try:
            if self._sandbox is None:
                self.source = source = read_text(folder / "tools.py")
                files = {
                    file.name: base64.b64encode(file.read_bytes()).decode()
                    for file in data_files(folder, source)
                }
                self._sandbox = sandbox = await self._make()
                await sandbox.start()
                self.warnings = list(sandbox.warnings)
                self._process = await sandbox.spawn_python(_PACKAGE, [FENCE.hex()])
                await self._load(source, files, seconds)
            database = self.database or read_text(folder / "db.json")
            await self._exchange(_NOTHING, seconds, "begin", database, *self._chance)
        except BaseException:
            await self.close()
            raise

    async def _load(self, source: str, files: dict[str, str], seconds: float) -> None:
        try:
            await self._exchange(_NOTHING, seconds, "load", source, files)
        except (Raised, Hung):
            raise
        except Failed as error:  # None of the task's code has run yet.
            last = "".join(self._process.take_output().strip().splitlines()[-1:])
            raise InputError(
                f"Python did not start in the image {PYTHON_IMAGE} ({last or error}); "
                f"give --image {PYTHON_IMAGE}=REF, where REF has python3 (3.11 or later) and pydantic 2"
            ) from error

    async def ask(self, kind: TypeAdapter[Any], seconds: float, name: str, *arguments: Any) -> Any:
        """Calls that method of general_agent.world.World."""
        if self._sandbox is None:
            await self._begin()
        return await self._exchange(kind, seconds, name, *arguments)

    async def _exchange(self, kind: TypeAdapter[Any], seconds: float, name: str, *arguments: Any) -> Any:
        request = json.dumps([name, arguments]).encode()
        try:
            async with asyncio.timeout(seconds):
                reply = _Reply.model_validate_json(await self._reply_to(request))
            if reply.error is None:
                return kind.validate_python(reply.value)
        except BaseException as error:
            await self.close()  # Also when cancelled: the work must not go on.
            if isinstance(error, TimeoutError):
                raise Hung(f"it did not end within {seconds:g} s") from None
            if isinstance(error, ValueError):
                raise Failed("its reply was garbled") from None
            raise
        raise Raised(reply.error)

    async def _reply_to(self, request: bytes) -> bytearray:
        assert self._sandbox
        reply = bytearray()
        self._process.send(request + b"\n")
        while (page := await self._process.receive()) is not None:
            reply += page[1:]
            if not page.startswith(b"+"):
                return reply
            if len(reply) > _MAX_REPLY_BYTES:
                raise Failed(f"the database has grown past {_MAX_REPLY_BYTES >> 20} MiB")
            self._process.send(b"\n")
        await self._sandbox.exec(":", timeout=_CALL_SECONDS)  # It raises if the host is at fault.
        raise Failed(f"its process ended with status {await self._process.wait()}")

    async def call(self, name: str, arguments: Mapping[str, Any], seconds: float | None = None) -> Result:
        try:
            plain = json.loads(json.dumps(dict(arguments)))
        except (TypeError, ValueError, RecursionError):
            return Result(output="The arguments must be a JSON object.", exit_code=1)
        async with self._lock:
            try:
                called = await self.ask(_CALLED, seconds or _CALL_SECONDS, "call", name, plain)
            except Failed as error:
                await self.close()
                output = f"The call failed: {error}. The database is as it was before the call."
                return Result(output=output, exit_code=1, timed_out=isinstance(error, Hung))
            self.database = called.database or self.database
        return Result(output=called.output, exit_code=int(called.failed))

    async def close(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            await sandbox.close()
