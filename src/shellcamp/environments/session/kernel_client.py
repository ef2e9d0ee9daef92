"""The host's connection to one kernel, the Python process that runs cells in the sandbox.

A cell is a piece of the agent's code, as in a notebook. The host sends a message, and the kernel answers with
exactly one. The agent's code shares the kernel's process, so nothing that comes from it is trusted.
`inside/kernel.py` describes the messages.
"""

import asyncio
import base64
import functools
import importlib.util
import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Process, Sandbox
from shellcamp.core.task import Record
from shellcamp.sandbox.images.python import FIXED_HASH_SEED
from shellcamp.sandbox.pipes import FENCE

_BOOT = "import os,sys;sys.path[:]=filter(None,sys.path);exec(os.environ.pop('_KERNEL'))"
"""Takes the working directory off the import path, and runs the kernel. Its source comes in a variable, where
an agent's `pkill -f` cannot match it."""
_SIGNAL_SECONDS = 10
_LIBRARIES = {"pypdf": ("pypdf",), "openpyxl": ("openpyxl", "et_xmlfile")}
"""The packages of each library that a kernel may load. They are pure Python, so they run in any image."""


class KernelMessage(Record):
    """What a kernel sends to the host. Its size is bounded by the pipe that it comes through."""

    token: str
    """The token of the host's last message."""
    kind: Literal["call", "load", "done"]
    """Whether a cell calls a function, asks for code to load, or has ended."""
    name: str = ""
    """The function to call, or the code to load."""
    args: list[JsonValue] = []
    kwargs: dict[str, JsonValue] = {}
    shown: str = ""
    """The value of an ended cell's last expression, or its error."""
    failed: bool = False
    pid: Annotated[int, Field(gt=1, lt=1 << 31)] | None = None
    living: frozenset[int] = frozenset()
    """The processes that were running in the sandbox when the cell ended."""


class KernelLost(Exception):
    """The kernel can no longer be used. The message says why."""


class KernelClient:
    """Exchanges messages with one kernel, and interrupts or kills it."""

    def __init__(self, sandbox: Sandbox, process: Process, user: str | None) -> None:
        self._sandbox = sandbox
        self.process = process
        self._user = user
        self._token = ""
        self._pid: int | None = None
        self._earlier_processes: frozenset[int] = frozenset()

    @classmethod
    async def start(cls, sandbox: Sandbox, user: str | None) -> "KernelClient":
        """Start a kernel as `user`. Its first message says that it is ready."""
        argv = ["python3", "-u", "-c", _BOOT, FENCE.hex()]
        # `spawn_python` is not used. It may fork a running interpreter, whose memory the agent could then
        # read.
        process = await sandbox.spawn(argv, env=FIXED_HASH_SEED | {"_KERNEL": _source("kernel")}, user=user)
        return cls(sandbox, process, user)

    def send(self, message: Mapping[str, Any]) -> None:
        """Send a message, with a new token that the kernel's answer must repeat."""
        # The token comes last and cannot be guessed, so the kernel must read the whole message before it can
        # answer. Unread messages therefore cannot pile up on the host.
        self._token = os.urandom(8).hex()
        self.process.send(json.dumps({**message, "token": self._token}).encode() + b"\n")

    async def receive(self, deadline: float | None) -> KernelMessage | None:
        """Return the kernel's next message, or None if the deadline on the event loop's clock comes first."""
        if deadline is not None and deadline <= asyncio.get_running_loop().time():
            return None
        try:
            async with asyncio.timeout_at(deadline):
                record = await self.process.receive()
        except TimeoutError:
            return None
        if record is None:
            raise KernelLost(f"Python ended with code {await self.process.wait()}")
        try:
            message = KernelMessage.model_validate_json(record)
        except ValidationError:
            message = None
        if message is None or message.token != self._token:
            raise KernelLost("Python was stopped after a write to its channel")
        if message.kind == "done":
            # Only the first pid is trusted, since it is sent before any of the agent's code has run.
            self._pid = self._pid or message.pid
            self._earlier_processes = message.living
        return message

    async def interrupt(self, *, children: bool) -> None:
        """Interrupt the running cell, and with `children` also the programs that the kernel has started.

        The kernel alone gets SIGUSR1, because `os.system` ignores SIGINT. That also spares the programs of
        earlier cells.
        """
        command = f"kill -INT -- -{self._pid}" if children else f"kill -USR1 {self._pid}"
        await self._sandbox.exec(command, timeout=_SIGNAL_SECONDS, user=self._user)

    async def check_sandbox(self) -> None:
        """Raise SandboxError if the host has lost the sandbox."""
        await self._sandbox.exec(":", timeout=_SIGNAL_SECONDS, user=self._user)

    async def kill(self) -> None:
        """End the kernel and the programs of the running cell. Those of earlier cells live on."""
        await self.process.kill(self._earlier_processes)


async def code_to_load(name: str) -> dict[str, str]:
    """Return the answer to a kernel that asks for code by this name.

    A kernel gets the file readers and their libraries only when a cell needs them, so that it starts fast.
    """
    if name == "readers":
        return {"text": _source("readers")}
    if name in _LIBRARIES:
        return {"text": await asyncio.to_thread(_zipped_library, name)}
    return {"error": f"there is no library {name[:80]!r}"}


@functools.cache
def _source(module: str) -> str:
    return (Path(__file__).with_name("inside") / f"{module}.py").read_text()


@functools.cache
def _zipped_library(library: str) -> str:
    """Return a library's sources as a zip file in base64."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for package in _LIBRARIES[library]:
            spec = importlib.util.find_spec(package)
            if spec is None or spec.origin is None:
                raise InputError(
                    f"read_file needs {package}, which is missing; install shellcamp with its dependencies"
                )
            folder = Path(spec.origin).parent
            for path in sorted(folder.rglob("*.py")):
                archive.writestr(str(path.relative_to(folder.parent)), path.read_bytes())
    return base64.b64encode(packed.getvalue()).decode()
