"""The host's end of one kernel. The agent's code shares that process, so no report is trusted."""

import asyncio
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, ValidationError

from shellcamp.core.protocols import Process, Sandbox
from shellcamp.core.task import Record
from shellcamp.sandbox.images.python import FIXED_HASH_SEED
from shellcamp.sandbox.pipes import FENCE

# The source goes in a variable, out of sight of `pkill -f`.
_BOOT = "import os,sys;sys.path[:]=filter(None,sys.path);exec(os.environ.pop('_KERNEL'))"
_SIGNAL_SECONDS = 10


class Report(Record):
    """Its size is bounded by the pipe that it comes through."""

    token: str
    kind: Literal["call", "load", "done"]
    name: str = ""
    args: list[JsonValue] = []
    kwargs: dict[str, JsonValue] = {}
    shown: str = ""
    failed: bool = False
    pid: Annotated[int, Field(gt=1, lt=1 << 31)] | None = None
    living: frozenset[int] = frozenset()


class Broken(Exception):
    """The kernel is of no more use. The message says why."""


@functools.cache
def source(name: str) -> str:
    return (Path(__file__).with_name("inside") / f"{name}.py").read_text()


class Channel:
    def __init__(self, sandbox: Sandbox, process: Process, user: str | None) -> None:
        self._sandbox, self.process, self._user = sandbox, process, user
        self._token = ""
        self._pid: int | None = None
        self._earlier: frozenset[int] = frozenset()

    @classmethod
    async def open(cls, sandbox: Sandbox, user: str | None) -> "Channel":
        argv = ["python3", "-u", "-c", _BOOT, FENCE.hex()]
        # A program of its own, and no fork of a warm Python, whose memory the agent could then read.
        process = await sandbox.spawn(argv, env=FIXED_HASH_SEED | {"_KERNEL": source("kernel")}, user=user)
        return cls(sandbox, process, user)

    def send(self, order: Mapping[str, Any]) -> None:
        # Last in the line, and not to be guessed: orders cannot pile up for a kernel that reads none.
        self._token = os.urandom(8).hex()
        self.process.send(json.dumps({**order, "token": self._token}).encode() + b"\n")

    async def receive(self, deadline: float | None) -> Report | None:
        """None if the deadline, on the loop's clock, comes first."""
        if deadline is not None and deadline <= asyncio.get_running_loop().time():
            return None
        try:
            async with asyncio.timeout_at(deadline):
                record = await self.process.receive()
        except TimeoutError:
            return None
        if record is None:
            raise Broken(f"Python ended with code {await self.process.wait()}")
        try:
            report = Report.model_validate_json(record)
        except ValidationError:
            report = None
        if report is None or report.token != self._token:
            raise Broken("Python was stopped after a write to its channel")
        if report.kind == "done":
            self._pid, self._earlier = self._pid or report.pid, report.living
        return report

    async def interrupt(self, *, children: bool) -> None:
        """Not SIGINT at first, since `os.system` would drop that, and earlier cells' programs may live on."""
        command = f"kill -INT -- -{self._pid}" if children else f"kill -USR1 {self._pid}"
        await self._sandbox.exec(command, timeout=_SIGNAL_SECONDS, user=self._user)

    async def check_sandbox(self) -> None:
        """Raises if the host has lost it."""
        await self._sandbox.exec(":", timeout=_SIGNAL_SECONDS, user=self._user)

    async def kill(self) -> None:
        await self.process.kill(self._earlier)
