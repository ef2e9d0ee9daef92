"""A live bash in a sandbox, which keeps its state from one command to the next.

Each command is written to the stdin of bash, followed by `_REPORT`. That makes bash send a record (see
`pipes.py`), from which the host learns that the command has finished, and how.
"""

import asyncio
import re
import shlex

from shellcamp.core.protocols import Process, Sandbox
from shellcamp.core.records import Result
from shellcamp.sandbox.pipes import PRINT_FENCE
from shellcamp.sandbox.processes import EXIT_TIMED_OUT

# Descriptor 59 takes over stderr as the channel for records, and stderr joins stdout. Descriptor 58 keeps the
# original stdout for the fence (the marker that ends a command's output), even if a command redirects stdout.
# Commands see neither descriptor.
_SETUP = b"exec 59>&2 2>&1 58>&1\n"
# The report has a line with the exit code and the running processes as /proc/PID, and then a script that
# brings a new shell to this one's state. `builtin` passes over any functions that the agent has defined.
# Bash reads its input one byte at a time, and writes each line by itself, so both are kept short.
_REPORT = (
    rb"""{ builtin echo "$?" /proc/[0-9]*;builtin declare -px;builtin declare -f;builtin umask -p;"""
    rb"""builtin printf 'cd -- %q\0' "${PWD-}";""" + PRINT_FENCE.encode() + b">&58;}>&59 2>/dev/null"
)


class Shell:
    """A bash that runs an agent's commands one after another.

    After a timeout or an `exit`, a new bash gets the directory, exports and functions of the old one.
    """

    def __init__(self, sandbox: Sandbox, user: str | None = None) -> None:
        self._sandbox = sandbox
        self._user = user
        self._process: Process | None = None
        """The bash that waits for the next command, if there is one."""
        self._earlier_pids: set[int] = set()
        """The processes that ran before the current command, and that are spared when it is killed."""
        self._restore_script = b""
        self._last_exit_code = 0

    async def run(self, command: str, timeout: float | None = None) -> Result:
        """Run a command. If it times out, it is killed together with its bash, and earlier jobs live on."""
        if "\0" in command:
            return Result(output="bash: a command cannot hold a NUL byte\n", exit_code=2)
        process = self._process or await self._start()
        self._process = None  # The bash is used again only if it reports back.
        process.send(self._input_for(command))
        try:
            async with asyncio.timeout(timeout):
                report = await process.receive()
        except TimeoutError:
            await process.kill(self._earlier_pids)
            output = process.take_output()
            return Result(output=output, exit_code=EXIT_TIMED_OUT, timed_out=True, restarted=True)
        except asyncio.CancelledError:
            await process.kill(self._earlier_pids, jobs=False)
            raise
        if report is None:  # The command ended the bash.
            return Result(exit_code=await process.wait(), output=process.take_output(), restarted=True)
        first_line, _, restore_script = report.partition(b"\n")
        exit_code, _, running = first_line.partition(b" ")
        if not exit_code.isdigit():  # The command wrote to the channel, so nothing on it can be trusted.
            await process.kill(self._earlier_pids)
            return Result(output=process.take_output(), exit_code=1, restarted=True)
        self._last_exit_code = int(exit_code)
        self._process = process
        self._restore_script = restore_script
        self._earlier_pids = {int(pid) for pid in re.findall(rb"/proc/(\d+)", running)}
        return Result(output=process.take_output(), exit_code=self._last_exit_code)

    def _input_for(self, command: str) -> bytes:
        """Write the lines that make bash run a command, and then report on it."""
        # The previous report has changed `$?`, in which the command expects the previous command's exit code.
        restore_status = b"(exit %d) && :; " % self._last_exit_code if self._last_exit_code else b""
        # With eval, an unclosed quote is a syntax error and not a wait for more input.
        quoted = shlex.quote(command).encode(errors="replace")
        line = restore_status + b"builtin eval -- " + quoted + b" </dev/null 58>&- 59>&-"
        # The report has a line of its own, because some errors make bash drop the rest of their line.
        # The empty line resets the parser of bash after an unclosed quote.
        return line + b"\n\n" + _REPORT + b"\n"

    async def _start(self) -> Process:
        """Start a bash, in the state that the last finished command left."""
        process = await self._sandbox.spawn(["bash", "--noprofile", "--norc"], user=self._user)
        process.send(_SETUP)
        if self._restore_script:
            script = shlex.quote(self._restore_script.decode(errors="surrogateescape"))
            process.send(f"eval {script} 2>/dev/null\n".encode(errors="surrogateescape"))
        return process
