"""A live bash in a sandbox, which keeps its state from one command to the next."""

import asyncio
import shlex

from shellcamp.core.protocols import Process, Sandbox
from shellcamp.core.records import Result

# Descriptor 253 takes over stderr as the channel for records, and commands never see it.
_SETUP = b"exec 253>&2 2>&1\n"
# One record: the exit code, then a script that brings a new shell to this one's state.
_REPORT = (
    rb"""{ builtin printf '%s\n' "$?"; builtin declare -px; builtin declare -f; builtin umask -p; """
    rb"""builtin printf 'cd -- %q\0' "${PWD-}"; } >&253 2>/dev/null"""
)


class Shell:
    """After a timeout or an `exit`, a new bash gets the directory, exports and functions of the old."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._process: Process | None = None
        self._state = b""
        self._code = 0

    async def run(self, command: str, timeout: float | None = None) -> Result:
        if "\0" in command:
            return Result(output="bash: a command cannot hold a NUL byte\n", exit_code=2)
        process = self._process or await self._start()
        self._process = None
        # Through eval, so that an unclosed quote is a syntax error and not a wait for more input.
        quoted = shlex.quote(command).encode(errors="replace")
        status = b"(exit %d) && :; " % self._code if self._code else b""  # What `$?` should say.
        process.send(status + b"builtin eval -- " + quoted + b" </dev/null 253>&-; " + _REPORT + b"\n")
        try:
            async with asyncio.timeout(timeout):
                record = await process.receive()
        except TimeoutError:
            await process.kill()
            return Result(output=process.take_output(), exit_code=124, timed_out=True, restarted=True)
        except asyncio.CancelledError:
            await process.kill()
            raise
        if record is None:
            return Result(exit_code=await process.wait(), output=process.take_output(), restarted=True)
        code, _, state = record.partition(b"\n")
        if not code.isdigit():  # The command wrote to the channel, so nothing on it can be trusted.
            await process.kill()
            return Result(output=process.take_output(), exit_code=1, restarted=True)
        self._process, self._state, self._code = process, state, int(code)
        process.spare_running()
        return Result(output=process.take_output(), exit_code=self._code)

    async def _start(self) -> Process:
        process = await self._sandbox.spawn(["bash", "--noprofile", "--norc"])
        process.send(_SETUP)
        if self._state:
            state = shlex.quote(self._state.decode(errors="surrogateescape"))
            process.send(f"eval {state} 2>/dev/null\n".encode(errors="surrogateescape"))
        return process
