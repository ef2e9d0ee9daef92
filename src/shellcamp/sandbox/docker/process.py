"""A program in a container, under a wrapper that reports its pid and its exit."""

import asyncio
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress

from shellcamp.core.errors import SandboxError
from shellcamp.sandbox.docker import client
from shellcamp.sandbox.pipes import PRINT_FENCE, Pipes
from shellcamp.sandbox.processes import ProcessControl, kill_command

# `docker exec` closes the streams when its program ends, and a service that then printed would die.
# So the wrapper stays for as long as anything holds its relay's pipe.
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
_CONTROL = re.compile(rb"(.*)\x1f(start|exit) ([\d ]+)", re.S)
_KILL_SECONDS = 30


def wrapped(container: str, bash: str, workdir: str, anywhere: bool, argv: Sequence[str]) -> list[str]:
    """The end of a `docker exec`. The script goes in a variable, out of sight of `pgrep -f`."""
    script = shlex.join(["set", "--", workdir, "anywhere" * anywhere, *argv]) + _WRAPPER
    return [f"--env=_RUN={script}", container, bash, "-c", 'eval "$_RUN"']


class DockerProcess(Pipes):
    def __init__(
        self, control: ProcessControl, wreck: Callable[[], Awaitable[None]], streams: set[Pipes]
    ) -> None:
        super().__init__(streams.discard)
        self._control, self._wreck = control, wreck
        self.pids: list[int] = []
        streams.add(self)

    async def start(self, arguments: Sequence[str]) -> "asyncio.Task[None]":
        """Returns the task that waits for the docker command, which may outlive the program."""
        with self.handing_over() as (stdin, stdout, stderr):
            command = await asyncio.create_subprocess_exec(
                client.program(),
                *arguments,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

        async def follow() -> None:
            try:
                self.ended(await command.wait())
            finally:
                if command.returncode is None:
                    command.kill()
                    await command.wait()

        return asyncio.create_task(follow())

    def _deliver(self, record: bytes) -> None:
        if not (hit := _CONTROL.fullmatch(record)):
            super()._deliver(record)
        elif hit[2] == b"exit":
            self.ended(int(hit[3].split()[0]), hit[1].decode(errors="replace"))
        elif not self.pids:
            self.pids = list(map(int, hit[3].split()))

    async def kill(self, spare: Collection[int] = (), *, jobs: bool = True) -> None:
        try:
            async with asyncio.timeout(_KILL_SECONDS):
                while not self.pids and self.exit_code is None:
                    await self._change()
                if self.pids:
                    wrapper, relay, leader = self.pids
                    await kill_command(self._control, leader, wrapper, spare, jobs, keep={wrapper, relay})
        except (OSError, TimeoutError):
            await self._wreck()  # It must not run on while it is graded.
        except SandboxError:
            pass
        with suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), 2)
        self.ended(137)
