"""End a command without ending the agent's services."""

import asyncio
import signal
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

_NEW_SESSIONS = (b"su", b"runuser", b"sudo", b"script")
"""These give their command a session of its own, and yet wait for it."""


class ProcessInfo(NamedTuple):
    name: bytes
    parent: int
    session: int
    ignored: int

    def ignores(self, number: int) -> bool:
        return bool(self.ignored >> (number - 1) & 1)


class ProcessControl(Protocol):
    async def processes(self) -> Mapping[int, ProcessInfo]:
        """The living ones, by their pids inside the sandbox."""

    async def signal(self, pids: Collection[int], name: str) -> None: ...


def parse_table(stats: Iterable[bytes]) -> dict[int, ProcessInfo]:
    """From the contents of /proc/PID/stat."""
    table = {}
    for text in stats:
        head, _, rest = text.rpartition(b") ")
        pid, _, name = head.partition(b" (")
        fields = rest.split()
        with suppress(ValueError, IndexError):
            if fields[0] != b"Z" or fields[17] != b"1":  # A dead first thread may have living others.
                table[int(pid)] = ProcessInfo(name, int(fields[1]), int(fields[3]), int(fields[30]))
    return dict(sorted(table.items()))


def victims(
    table: Mapping[int, ProcessInfo], leader: int, session: int, spare: Collection[int], jobs: bool
) -> set[int]:
    sessions = {session}
    for entry in table.values():  # Parents come first, unless pids have wrapped round.
        if (
            (parent := table.get(entry.parent))
            and parent.session in sessions
            and parent.name in _NEW_SESSIONS
        ):
            sessions.add(entry.session)
    members = {pid: entry for pid, entry in table.items() if entry.session in sessions}
    # Bash starts background jobs deaf to Ctrl-C. So is a caller of system(), but not its child.
    calling = {entry.parent for entry in members.values() if not entry.ignores(signal.SIGINT)}

    def doomed(pid: int) -> bool:
        while pid != leader:
            if pid not in members:
                return jobs  # An orphan, which nothing waits for.
            if pid in spare or (not jobs and members[pid].ignores(signal.SIGINT) and pid not in calling):
                return False
            pid = members[pid].parent
        return True

    return set(filter(doomed, members))


async def kill_command(
    control: ProcessControl,
    leader: int,
    session: int,
    spare: Collection[int],
    jobs: bool,
    keep: Collection[int] = (),
) -> None:
    """All are stopped before any is killed: none can then fork, or go on when its child dies."""
    stopped: set[int] = set()
    for _ in range(100):
        if not (
            found := victims(await control.processes(), leader, session, spare, jobs).difference(
                stopped, keep
            )
        ):
            break
        await control.signal(found, "STOP")
        stopped |= found
    for _ in range(200):
        await control.signal(stopped, "KILL")
        if not (stopped := stopped & (await control.processes()).keys()):
            return
        await asyncio.sleep(0.01)
