"""The host's end of an agent program. The agent can reach its relay, so no record is trusted.

It is used through `Environment.call`, so that it may lie on another machine than the model:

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
"""Not an identifier, so no task has a tool of this name."""
_STOP_SECONDS = 5
# The source goes in a variable, out of sight of `pkill -f`. Without a kit, the image's Python may do.
_START = """
p={programs}/python
[ -x $p ] || p=$({fallback}) || {{ echo "{lacking}"; exit 127; }}
export SHELLCAMP_PYTHON=$p
exec "$p" -I -c 'import os; exec(os.environ.pop("_RELAY"))' {fence} "$BASH"
"""
_NO_KIT = "this back end cannot show the host's Python to the sandbox"
# Not through PATH, which the commands that the agent runs would inherit.
_FIND_OWN = 'for _p in "${SHELLCAMP_PYTHON%/*}"/*; do hash -p "$_p" "${_p##*/}"; done; '
_FIND_PYTHON = 'for _p in python python3; do hash $_p 2>&- || hash -p "$SHELLCAMP_PYTHON" $_p; done; '


class _Part(Record):
    data: Base64Bytes
    method: str = ""
    """Set on the last part of a request."""
    path: str = ""


@functools.cache
def _relay() -> str:
    return (Path(__file__).with_name("inside") / "relay.py").read_text()


class Program:
    def __init__(self, sandbox: Sandbox, user: str | None, instruction: str) -> None:
        self._sandbox, self._user, self._instruction = sandbox, user, instruction
        self._process: Process | None = None

    async def call(self, arguments: Mapping[str, Any]) -> Result:
        try:
            if isinstance(arguments.get("kit"), Kit):  # Which no model or remote client can spell.
                await self._start(arguments)
            elif self._process:
                self._send(arguments)
            else:
                return Result(output="no program is running", exit_code=2)
            return await self._follow()
        except (Exception, asyncio.CancelledError):
            await self.stop()
            raise

    def _send(self, order: Mapping[str, Any]) -> None:
        assert self._process
        self._process.send(json.dumps(order).encode() + b"\n")

    async def _start(self, arguments: Mapping[str, Any]) -> None:
        await self.stop()
        kit: Kit = arguments["kit"]
        script = _START.format(
            programs=kit.programs,
            fallback="command -v python3" if kit.is_bare else "false",
            lacking=_NO_KIT + (", and the image has no python3" if kit.is_bare else "; use native or docker"),
            fence=FENCE.hex(),
        )
        self._process = await self._sandbox.spawn(
            ["bash", "-c", script], env={"_RELAY": _relay()}, user=self._user
        )
        command = (_FIND_PYTHON if kit.is_bare else _FIND_OWN) + arguments["command"]
        given = {key: arguments[key] for key in ("files", "env")}
        self._send(given | {"command": command, "instruction": self._instruction, "most": MAX_REQUEST_BYTES})

    async def _follow(self) -> Result:
        process, body = self._process, bytearray()
        assert process
        while (record := await process.receive()) is not None:
            try:
                part = _Part.model_validate_json(record)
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
            self._send({})
        if code := await process.wait():
            await self.stop()  # It may be the relay that has died, and not the program.
            # Raises if the host has lost the sandbox.
            await self._sandbox.exec(":", timeout=_STOP_SECONDS, user=self._user)
        self._process = None
        return Result(output=process.take_output(), exit_code=code)

    async def stop(self) -> None:
        """End it and the command that it runs. Its services live on, as those of a shell do."""
        process, self._process = self._process, None
        if process:
            process.send(b"\n")
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            await process.kill(jobs=False)
