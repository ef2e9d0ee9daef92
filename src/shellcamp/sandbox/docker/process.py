"""A program in a container, run by `docker exec` under a wrapper script.

`docker exec` tells no pid, and killing it does not end its program. It also closes the streams when its
program ends, and a service that then printed would die. So the wrapper reports the pids and the exit code as
records (see `pipes.py`), and then stays for as long as anything can still print.
"""

import asyncio
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress

from shellcamp.core.errors import SandboxError
from shellcamp.sandbox.docker import client
from shellcamp.sandbox.pipes import PRINT_FENCE, Pipes
from shellcamp.sandbox.processes import EXIT_KILLED, ProcessControl, kill_command

# The wrapper's arguments are the directory, the word "anywhere" if that may be missing, and the program.
# Stdout goes through a `cat`, the relay, which ends only when the last process has closed its pipe. The
# wrapper waits for the relay. Its own records start with the byte 0x1f (\037).
_WRAPPER = rf"""
unset _RUN
exec > >(exec /bin/cat 2>&-); relay=$!
cd -- "$1" 2>/dev/null || [ "$2" = anywhere ] || {{ echo "no directory $1" >&2; exit 126; }}
shift 2
{{
  (printf '\037start %s %s %s\0' $$ $relay $BASHPID >&2; {PRINT_FENCE}; exec "$@") 2>&3 3>&-
}} 3>&2 2>/dev/null
printf '\037exit %s\0' $? >&2; {PRINT_FENCE}; exec >&- <&-; wait $relay
"""
_WRAPPER_RECORD = re.compile(rb"(?P<stderr>.*)\x1f(?P<event>start|exit) (?P<numbers>[\d ]+)", re.DOTALL)
"""A record of the wrapper. Whatever the program last wrote to stderr comes before it."""
_KILL_SECONDS = 30
_EXIT_REPORT_SECONDS = 2


def exec_arguments(
    container: str, bash: str, workdir: str, argv: Sequence[str], *, require_workdir: bool
) -> list[str]:
    """Return the last arguments of a `docker exec` that runs `argv` under the wrapper.

    The script travels in a variable, so that an agent's `pgrep -f` does not match it.

    `bash` is the path of bash in the `container`. If `workdir` is missing, the program fails with
    `require_workdir`, and otherwise runs anyway.
    """
    script = shlex.join(["set", "--", workdir, "" if require_workdir else "anywhere", *argv]) + _WRAPPER
    return [f"--env=_RUN={script}", container, bash, "-c", 'eval "$_RUN"']


class DockerProcess(Pipes):
    """A `Process` in a container. If it cannot be killed, `destroy_sandbox` ends the whole container."""

    def __init__(
        self,
        control: ProcessControl,
        destroy_sandbox: Callable[[], Awaitable[None]],
        open_streams: set[Pipes],
    ) -> None:
        super().__init__(open_streams)
        self._control = control
        self._destroy_sandbox = destroy_sandbox
        self.pids: list[int] = []
        """The pids of the wrapper, its relay and the program, once the wrapper has reported them."""

    async def start(self, arguments: Sequence[str]) -> "asyncio.Task[None]":
        """Start the docker command, and return a task that waits for it. It may outlive the program."""
        with self.child_ends() as (stdin, stdout, stderr):
            command = await asyncio.create_subprocess_exec(
                client.program(),
                *arguments,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

        async def wait_for_command() -> None:
            try:
                self.mark_ended(await command.wait())
            finally:
                if command.returncode is None:
                    command.kill()
                    await command.wait()

        return asyncio.create_task(wait_for_command())

    def _deliver(self, record: bytes) -> None:
        report = _WRAPPER_RECORD.fullmatch(record)
        if not report:
            super()._deliver(record)
        elif report["event"] == b"exit":
            exit_code = int(report["numbers"].split()[0])
            self.mark_ended(exit_code, report["stderr"].decode(errors="replace"))
        elif not self.pids:
            self.pids = [int(pid) for pid in report["numbers"].split()]

    async def kill(self, spare: Collection[int] = (), *, jobs: bool = True) -> None:
        try:
            async with asyncio.timeout(_KILL_SECONDS):
                while not self.pids and self.exit_code is None:
                    await self._wait_for_change()
                if self.pids:
                    wrapper, relay, leader = self.pids
                    await kill_command(self._control, leader, wrapper, spare, jobs, helpers={wrapper, relay})
        except (OSError, TimeoutError):
            await self._destroy_sandbox()  # The program must not run on while its work is graded.
        except SandboxError:
            pass
        with suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), _EXIT_REPORT_SECONDS)
        self.mark_ended(EXIT_KILLED)
