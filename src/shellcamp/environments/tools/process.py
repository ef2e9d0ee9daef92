"""Run a tool task's code in a sandbox of its own. Nothing that comes back from it is trusted."""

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


class ToolCodeFailed(Exception):
    """The task's code raised, hung or crashed."""


class ToolCodeRaised(ToolCodeFailed):
    """The task's code raised an exception, and its process lives on."""


class ToolCodeHung(ToolCodeFailed):
    """The task's code ran out of time, and its sandbox was closed."""


class _ServerReply(BaseModel):
    value: Any = None
    error: str | None = None


class _CallOutcome(BaseModel):
    output: str
    failed: bool
    database: str | None


_CALL_OUTCOME = TypeAdapter(_CallOutcome)
_NOTHING: TypeAdapter[None] = TypeAdapter(None)


class ToolProcess:
    """The process that runs one task's tools.

    It starts when it is first needed. After a hang or a crash it starts again in a new sandbox, with the
    database that the last finished call left.
    """

    def __init__(self, task: Task, make_sandbox: Callable[[], Awaitable[Sandbox]]) -> None:
        self._task = task
        self._make_sandbox = make_sandbox
        self._sandbox: Sandbox | None = None
        self._clock_and_seed: tuple[float | None, int | None] = None, None
        self._lock = asyncio.Lock()
        self.database: str | None = None
        """The database as JSON, as the last finished call left it. It is None while it is untouched."""
        self.source = ""
        """The text of the tools.py that was loaded."""
        self.warnings: list[str] = []

    async def begin(self, clock: float | None = None, seed: int | None = None, on: str | None = None) -> None:
        """Run tools.py anew, on the untouched database or on the JSON in `on`.

        `clock` is the Unix time that the code sees, and `seed` fixes its random numbers.
        """
        self.database = on
        self._clock_and_seed = clock, seed
        try:
            await self._begin()
        except ToolCodeFailed as error:
            raise SetupError(f"{self._task.path}: tools.py and db.json did not load: {error}") from error

    async def _begin(self) -> None:
        """Start the process unless it is running, and give it the present database."""
        folder = self._task.path
        seconds = self._task.limits.verifier_seconds
        try:
            if self._sandbox is None:
                self.source = source = read_text(folder / "tools.py")
                files = {
                    file.name: base64.b64encode(file.read_bytes()).decode()
                    for file in data_files(folder, source)
                }
                self._sandbox = sandbox = await self._make_sandbox()
                await sandbox.start()
                self.warnings = list(sandbox.warnings)
                self._process = await sandbox.spawn_python(_PACKAGE, [FENCE.hex()])
                await self._load(source, files, seconds)
            database = self.database or read_text(folder / "db.json")
            await self._exchange(_NOTHING, seconds, "begin", database, *self._clock_and_seed)
        except BaseException:
            await self.close()
            raise

    async def _load(self, source: str, files: dict[str, str], seconds: float) -> None:
        try:
            await self._exchange(_NOTHING, seconds, "load", source, files)
        except (ToolCodeRaised, ToolCodeHung):
            raise
        except ToolCodeFailed as error:  # None of the task's code has run yet.
            lines = self._process.take_output().strip().splitlines()
            reason = lines[-1] if lines else error
            raise InputError(
                f"Python did not start in the image {PYTHON_IMAGE} ({reason}); "
                f"give --image {PYTHON_IMAGE}=REF, where REF has python3 (3.11 or later) and pydantic 2"
            ) from error

    async def ask(self, reply_type: TypeAdapter[Any], seconds: float, name: str, *arguments: Any) -> Any:
        """Call the method `name` of the `ToolServer` in the sandbox, and return its validated value.

        The method gets `arguments`, and has `seconds` to answer. Its value must fit `reply_type`. Raise
        ToolCodeFailed if the task's code raises, hangs or crashes.
        """
        if self._sandbox is None:
            await self._begin()
        return await self._exchange(reply_type, seconds, name, *arguments)

    async def _exchange(
        self, reply_type: TypeAdapter[Any], seconds: float, name: str, *arguments: Any
    ) -> Any:
        """Make one request. Any failure but an exception in the task's code closes the sandbox."""
        request = json.dumps([name, arguments]).encode()
        try:
            async with asyncio.timeout(seconds):
                reply = _ServerReply.model_validate_json(await self._reply_to(request))
            if reply.error is None:
                return reply_type.validate_python(reply.value)
        except BaseException as error:
            await self.close()  # The work must not go on, even if the caller was only cancelled.
            if isinstance(error, TimeoutError):
                raise ToolCodeHung(f"it did not end within {seconds:g} s") from None
            if isinstance(error, ValueError):
                raise ToolCodeFailed("its reply was garbled") from None
            raise
        raise ToolCodeRaised(reply.error)

    async def _reply_to(self, request: bytes) -> bytearray:
        """Send a request, and join the pages of its reply. A page starts with `+` if another follows."""
        assert self._sandbox
        reply = bytearray()
        self._process.send(request + b"\n")
        while (page := await self._process.receive()) is not None:
            reply += page[1:]
            if not page.startswith(b"+"):
                return reply
            if len(reply) > _MAX_REPLY_BYTES:
                raise ToolCodeFailed(f"the database has grown past {_MAX_REPLY_BYTES >> 20} MiB")
            self._process.send(b"\n")
        # This raises SandboxError if the host is at fault.
        await self._sandbox.exec(":", timeout=_CALL_SECONDS)
        raise ToolCodeFailed(f"its process ended with status {await self._process.wait()}")

    async def call(self, name: str, arguments: Mapping[str, Any], seconds: float | None = None) -> Result:
        """Call a tool for the agent. A hang or a crash is a failed result, and undoes the call."""
        try:
            plain = json.loads(json.dumps(dict(arguments)))
        except (TypeError, ValueError, RecursionError):
            return Result(output="The arguments must be a JSON object.", exit_code=1)
        async with self._lock:
            try:
                outcome = await self.ask(_CALL_OUTCOME, seconds or _CALL_SECONDS, "call", name, plain)
            except ToolCodeFailed as error:
                await self.close()
                output = f"The call failed: {error}. The database is as it was before the call."
                return Result(output=output, exit_code=1, timed_out=isinstance(error, ToolCodeHung))
            self.database = outcome.database or self.database
        return Result(output=outcome.output, exit_code=int(outcome.failed))

    async def close(self) -> None:
        """Close the sandbox. The next request starts another."""
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            await sandbox.close()
