"""Start an outside agent's program in a sandbox, and hand its HTTP requests to the caller one by one.

An outside agent is a program that someone else wrote, and that expects a model's HTTP API. Its `kit` is a
Python with its packages, which is mounted into the sandbox.

The program talks to a relay, a small HTTP server of ours on the sandbox's loopback, and the relay talks to
the host through its pipes. The agent can reach the relay, so nothing that comes from it is trusted.

The program is driven through `Environment.call`, so that it may be on another machine than the model:

    call(PROGRAM, {"command": ..., "kit": ..., "files": ..., "env": ...})    start it
    call(PROGRAM, {"status": ..., "kind": ..., "body": ...})                 answer the `request` of a result

Each call returns with the program's next HTTP request, or at its end.
"""

import asyncio
import functools
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Base64Bytes, ValidationError

from shellcamp.core.protocols import Process, Sandbox
from shellcamp.core.records import Result, ToolCall
from shellcamp.core.task import Record
from shellcamp.models.endpoint import MAX_REQUEST_BYTES
from shellcamp.sandbox.images.kit import Kit
from shellcamp.sandbox.pipes import FENCE

PROGRAM = "agent-program"
"""The tool name under which an agent runs its program. It is no identifier, so no task's tool has it."""
_STOP_SECONDS = 5
# The relay's source comes in a variable, where an agent's `pkill -f` cannot match it. If the kit has no
# packages and the sandbox cannot see it, the image's own Python runs the relay.
_START_SCRIPT = """
p={programs}/python
[ -x $p ] || p=$({fallback}) || {{ echo "{lacking}"; exit 127; }}
export SHELLCAMP_PYTHON=$p
exec "$p" -I -c 'import os; exec(os.environ.pop("_RELAY"))' {fence} "$BASH"
"""
_NO_KIT = "this back end cannot show the host's Python to the sandbox"
# These make bash find the kit's programs. They leave PATH alone, since the agent's commands would inherit it.
_USE_KIT_PROGRAMS = 'for _p in "${SHELLCAMP_PYTHON%/*}"/*; do hash -p "$_p" "${_p##*/}"; done; '
_USE_KIT_PYTHON = 'for _p in python python3; do hash $_p 2>&- || hash -p "$SHELLCAMP_PYTHON" $_p; done; '


class _RequestPart(Record):
    """A piece of an HTTP request, as the relay sends it."""

    data: Base64Bytes
    method: str = ""
    """The HTTP method. Only the last part of a request has it."""
    path: str = ""


@functools.cache
def _relay_source() -> str:
    return (Path(__file__).with_name("inside") / "relay.py").read_text()


class AgentProgram:
    """The program of an outside agent, while one rollout works on one step (instruction) of its task."""

    def __init__(self, sandbox: Sandbox, user: str | None, instruction: str) -> None:
        self._sandbox = sandbox
        self._user = user
        self._instruction = instruction
        self._process: Process | None = None

    async def call(self, arguments: Mapping[str, Any]) -> Result:
        """Start the program or answer its request, and then wait for its next request or its end.

        The module's docstring shows both forms of `arguments`. A request comes back as `result.request`, a
        `ToolCall` whose name is the HTTP method and whose arguments are the URL's `path` and the `body`.
        """
        try:
            if isinstance(arguments.get("kit"), Kit):  # No model or remote client can send such an object.
                await self._start(arguments)
            elif self._process:
                self._send(arguments)
            else:
                return Result(output="no program is running", exit_code=2)
            return await self._next_request()
        except (Exception, asyncio.CancelledError):
            await self.stop()
            raise

    def _send(self, message: Mapping[str, Any]) -> None:
        assert self._process
        self._process.send(json.dumps(message).encode() + b"\n")

    async def _start(self, arguments: Mapping[str, Any]) -> None:
        await self.stop()
        kit: Kit = arguments["kit"]
        script = _START_SCRIPT.format(
            programs=kit.programs,
            fallback="command -v python3" if kit.is_bare else "false",
            lacking=_NO_KIT + (", and the image has no python3" if kit.is_bare else "; use native or docker"),
            fence=FENCE.hex(),
        )
        self._process = await self._sandbox.spawn(
            ["bash", "-c", script], env={"_RELAY": _relay_source()}, user=self._user
        )
        prelude = _USE_KIT_PYTHON if kit.is_bare else _USE_KIT_PROGRAMS
        launch = {
            "command": prelude + arguments["command"],
            "files": arguments["files"],
            "env": arguments["env"],
            "instruction": self._instruction,
            "max_request_bytes": MAX_REQUEST_BYTES,
        }
        self._send(launch)

    async def _next_request(self) -> Result:
        """Return the program's next request, or its output and exit code if it ends first."""
        process = self._process
        assert process
        body = bytearray()
        while (record := await process.receive()) is not None:
            try:
                part = _RequestPart.model_validate_json(record)
            except ValidationError:
                part = None
            if part is None or len(body) > MAX_REQUEST_BYTES:
                await self.stop()
                return Result(
                    output="the program was stopped after a write to its relay's channel", exit_code=1
                )
            body += part.data
            if part.method:
                request = {"path": part.path, "body": bytes(body)}
                return Result(output="", request=ToolCall(id="", name=part.method, arguments=request))
            self._send({})  # This asks for the next part.
        if code := await process.wait():
            await self.stop()  # It may be the relay that has died, and not the program.
            # This raises SandboxError if the host has lost the sandbox.
            await self._sandbox.exec(":", timeout=_STOP_SECONDS, user=self._user)
        self._process = None
        return Result(output=process.take_output(), exit_code=code)

    async def stop(self) -> None:
        """End the program and the command that it is running. Its services live on, as a shell's do."""
        process, self._process = self._process, None
        if process:
            process.send(b"\n")  # An empty line tells the relay to stop.
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            await process.kill(jobs=False)
