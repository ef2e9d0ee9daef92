"""Kill a command in a sandbox, with all that it started, and yet spare the agent's services.

Linux puts every process in a session, which a child inherits. Each program that a back end starts gets a new
session, and a daemon leaves that session with `setsid`. So a command's processes are found among the members
of its session. Of those, the background jobs (`&`) are recognised by ignoring SIGINT, since a bash without a
terminal starts them that way.
"""

import asyncio
import signal
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

EXIT_TIMED_OUT = 124
"""The exit code of a command that ran out of time, as the program `timeout` gives it."""
EXIT_CANNOT_RUN = 126
"""The exit code of a command that could not be started, as a shell gives it."""
EXIT_KILLED = 128 + 9
"""The exit code of a command that SIGKILL ended, as a shell gives it."""
INIT_PID = 1
"""The pid of a sandbox's first process, which belongs to the back end."""

_SESSION_STARTERS = (b"su", b"runuser", b"sudo", b"script")
"""These programs give their command a session of its own, and yet wait for it."""
# These are positions among the fields that follow the name in /proc/PID/stat. See `man 5 proc`.
_STATE, _PARENT, _SESSION, _THREADS, _IGNORED_SIGNALS = 0, 1, 3, 17, 30
_MAX_STOP_ROUNDS = 100
_MAX_KILL_ROUNDS = 200


class ProcessInfo(NamedTuple):
    """What /proc/PID/stat says about one process."""

    name: bytes
    parent: int
    session: int
    ignored_signals: int
    """A bit mask, whose lowest bit stands for signal 1."""

    def ignores(self, signal_number: int) -> bool:
        """Tell whether the process ignores a signal."""
        return bool((self.ignored_signals >> (signal_number - 1)) & 1)


class ProcessControl(Protocol):
    """The abilities of a sandbox that `kill_command` needs."""

    async def processes(self) -> Mapping[int, ProcessInfo]:
        """Return the living processes, by their pids inside the sandbox."""

    async def signal(self, pids: Collection[int], name: str) -> None:
        """Send processes a signal, such as `KILL`."""


def parse_process_table(stats: Iterable[bytes]) -> dict[int, ProcessInfo]:
    """Read the contents of /proc/PID/stat files into a table of the living processes, in order of pid."""
    table = {}
    for stat in stats:
        # The text is "PID (NAME) FIELDS", and the name may hold spaces and brackets.
        head, _, rest = stat.rpartition(b") ")
        pid, _, name = head.partition(b" (")
        fields = rest.split()
        with suppress(ValueError, IndexError):
            # A zombie has ended. But a process also looks like one when only its first thread has ended.
            has_ended = fields[_STATE] == b"Z" and fields[_THREADS] == b"1"
            if not has_ended:
                table[int(pid)] = ProcessInfo(
                    name, int(fields[_PARENT]), int(fields[_SESSION]), int(fields[_IGNORED_SIGNALS])
                )
    return dict(sorted(table.items()))


def _processes_to_kill(
    table: Mapping[int, ProcessInfo], leader: int, session: int, spare: Collection[int], jobs: bool
) -> set[int]:
    """Choose the pids that belong to a command. The arguments are those of `kill_command`."""
    sessions = {session}
    for process in table.values():  # Parents come first, unless pids have wrapped round.
        parent = table.get(process.parent)
        if parent and parent.session in sessions and parent.name in _SESSION_STARTERS:
            sessions.add(process.session)
    members = {pid: process for pid, process in table.items() if process.session in sessions}
    # A foreground program also ignores SIGINT while it waits in system(). It is told from a background job by
    # its child, which does not ignore SIGINT.
    foreground_parents = {
        process.parent for process in members.values() if not process.ignores(signal.SIGINT)
    }

    def is_background_job(pid: int) -> bool:
        return members[pid].ignores(signal.SIGINT) and pid not in foreground_parents

    def should_kill(pid: int) -> bool:
        while pid != leader:  # Walk up through the process's ancestors.
            if pid not in members:
                return jobs  # Nothing waits for an orphan, so it counts as a background job.
            if pid in spare or (not jobs and is_background_job(pid)):
                return False
            pid = members[pid].parent
        return True

    return {pid for pid in members if should_kill(pid)}


async def kill_command(
    control: ProcessControl,
    leader: int,
    session: int,
    spare: Collection[int],
    jobs: bool,
    helpers: Collection[int] = (),
) -> None:
    """Kill the program `leader` and the other processes of its `session`.

    The pids in `spare` live on with all their descendants, and so do background jobs unless `jobs` is set.
    `helpers` are the back end's own processes in the session. They live on, but their descendants do not.

    All processes are stopped before any is killed, so that none can fork, or go on when its child dies.
    """
    stopped: set[int] = set()
    for _ in range(_MAX_STOP_ROUNDS):
        found = _processes_to_kill(await control.processes(), leader, session, spare, jobs)
        running = found.difference(stopped, helpers)
        if not running:
            break
        await control.signal(running, "STOP")
        stopped |= running
    for _ in range(_MAX_KILL_ROUNDS):
        await control.signal(stopped, "KILL")
        living = await control.processes()
        stopped = stopped & living.keys()
        if not stopped:
            return
        await asyncio.sleep(0.01)
