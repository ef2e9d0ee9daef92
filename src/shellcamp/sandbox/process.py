"""A program inside a native sandbox, and how to end it without ending the agent's services."""

import asyncio
import json
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from shellcamp.sandbox.pipes import PipedProcess


class _Member(NamedTuple):
    parent: int
    inner_pid: str


class BubblewrapProcess(PipedProcess):
    """Bubblewrap stays outside the sandbox, and its child leads a session inside."""

    def __init__(
        self, launcher: Sequence[str], arguments: Sequence[str], pass_fds: Sequence[int] = ()
    ) -> None:
        self._info = os.memfd_create("bwrap-info")
        self._spared: set[str] = set()
        try:
            super().__init__([*launcher, "--info-fd", str(self._info), *arguments], [self._info, *pass_fds])
        except BaseException:
            os.close(self._info)
            raise

    @property
    def leader(self) -> int | None:
        """The program's pid on the host, once it has one."""
        with suppress(ValueError):
            return int(json.loads(os.pread(self._info, 4096, 0))["child-pid"])
        return None

    def spare_running(self) -> None:
        with suppress(OSError):
            self._spared = set(os.listdir(f"/proc/{self.leader}/root/proc"))

    async def kill(self) -> None:
        for _ in range(500):  # Children may fork while they are being killed.
            victims = list(self._victims())
            if not victims and self.exit_code is not None:
                return
            for pid in victims:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            await asyncio.sleep(0.005)

    def _victims(self) -> Iterator[int]:
        leader = self.leader
        session = dict(_session(leader)) if leader else {}

        def spared(pid: int) -> bool:
            while pid in session and pid != leader:
                if session[pid].inner_pid in self._spared:
                    return True
                pid = session[pid].parent
            return False

        if leader in session:
            yield leader  # First, or it would go on to its next command when a child dies.
        yield from (pid for pid in session if pid != leader and not spared(pid))

    def close(self) -> None:
        super().close()
        os.close(self._info)


def _session(leader: int) -> Iterator[tuple[int, _Member]]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError, KeyError):  # It ended meanwhile.
            if os.getsid(pid) == leader:
                with open(f"/proc/{pid}/status", errors="replace") as file:
                    status = {key: values for key, *values in map(str.split, file)}
                if status["State:"][0] != "Z":
                    yield pid, _Member(int(status["PPid:"][0]), status["NSpid:"][-1])
