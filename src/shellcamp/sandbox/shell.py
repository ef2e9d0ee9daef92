"""A live bash in a sandbox, which keeps its state from one command to the next."""

import asyncio
import re
import shlex

from shellcamp.core.protocols import Process, Sandbox
from shellcamp.core.records import Result
from shellcamp.sandbox.pipes import PRINT_FENCE

# Descriptor 59 takes over stderr as the channel for records, and commands never see it.
# 58 keeps stdout for the fence, wherever a command sends it.
_SETUP = b"exec 59>&2 2>&1 58>&1\n"
# One record: the exit code, the running processes, and a script that brings a new shell to this state.
_REPORT = (
    rb"""{ builtin printf '%s\n' "$?"; builtin printf '%s ' /proc/[0-9]*; builtin echo; """
    rb"""builtin declare -px; builtin declare -f; builtin umask -p; builtin printf 'cd -- %q\0' "${PWD-}"; """
    + PRINT_FENCE.encode()
    + b" >&58; } >&59 2>/dev/null"
)


class Shell:
    """After a timeout or an `exit`, a new bash gets the directory, exports and functions of the old."""

    def __init__(self, sandbox: Sandbox, user: str | None = None) -> None:
        self._sandbox, self._user = sandbox, user
        self._earlier: set[int] = set()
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
        # The report has a line of its own, because some errors make bash drop the rest of theirs.
        # The empty line resets its parser after an unclosed quote.
        status = b"(exit %d) && :; " % self._code if self._code else b""  # What `$?` should say.
        process.send(status + b"builtin eval -- " + quoted + b" </dev/null 58>&- 59>&-\n\n" + _REPORT + b"\n")
        try:
            async with asyncio.timeout(timeout):
                record = await process.receive()
        except TimeoutError:
            await process.kill(self._earlier)
            return Result(output=process.take_output(), exit_code=124, timed_out=True, restarted=True)
        except asyncio.CancelledError:
            await process.kill(self._earlier, jobs=False)
            raise
        if record is None:
            return Result(exit_code=await process.wait(), output=process.take_output(), restarted=True)
        code, running, state, *_ = *record.split(b"\n", 2), b"", b""
        if not code.isdigit():  # The command wrote to the channel, so nothing on it can be trusted.
            await process.kill(self._earlier)
            return Result(output=process.take_output(), exit_code=1, restarted=True)
        self._process, self._state, self._code = process, state, int(code)
        self._earlier = set(map(int, re.findall(rb"/proc/(\d+)", running)))
        return Result(output=process.take_output(), exit_code=self._code)

    async def _start(self) -> Process:
        process = await self._sandbox.spawn(["bash", "--noprofile", "--norc"], user=self._user)
        process.send(_SETUP)
        if self._state:
            state = shlex.quote(self._state.decode(errors="surrogateescape"))
            process.send(f"eval {state} 2>/dev/null\n".encode(errors="surrogateescape"))
        return process
