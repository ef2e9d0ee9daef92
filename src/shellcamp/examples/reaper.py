"""A program that runs a command, and then ends every process that the command started.

It does so once the command exits, or once this program gets SIGTERM. An example may start daemons, which
leave its process group. On Linux this program adopts every orphan below it, so that they stay in its process
tree.

It runs as `python -IS reaper.py PSUTIL_FOLDER COMMAND...`. With `-IS`, the example's environment variables
cannot change what it imports. Installed packages are then off the path too, so psutil's folder is passed in.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2
GIVE_UP_SECONDS = 10
"""The longest wait for processes to end. It is needed because one that sudo started cannot be killed."""


def _signal_descendants(number: int) -> None:
    import psutil  # psutil is on the path only once `main` has put it there.

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)


def _signal_group(leader: int, number: int) -> None:
    """Send a signal to the process group of `leader`, except on Linux, where orphans are adopted instead."""
    if sys.platform != "linux":
        with suppress(OSError):
            os.killpg(leader, number)


def _reap(statuses: dict[int, int]) -> bool:
    """Enter the exit status of each child that has ended in `statuses`, by pid. Tell whether any is left."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if not pid:
            return True
        statuses.setdefault(pid, os.waitstatus_to_exitcode(status))


def _end_all(leader: int, statuses: dict[int, int]) -> None:
    """Ask all descendants to end, and kill those that are still there after a short grace."""
    _signal_group(leader, signal.SIGTERM)
    if _reap(statuses):
        _signal_descendants(signal.SIGTERM)
    began = time.monotonic()
    while _reap(statuses):
        waited = time.monotonic() - began
        if waited >= GIVE_UP_SECONDS:
            break
        if waited > _GRACE_SECONDS:
            _signal_descendants(signal.SIGKILL)
        time.sleep(0.01)
    _signal_group(leader, signal.SIGKILL)


def main() -> int:
    """Run the command, and return its exit status as a shell would report it."""
    psutil_folder, *command = sys.argv[1:]
    sys.path.append(psutil_folder)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    # Python writes the number of each signal that arrives to this pipe.
    arrived, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        child = subprocess.Popen(command, start_new_session=True)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}")
        return 127
    statuses: dict[int, int] = {}
    while _reap(statuses) and child.pid not in statuses:
        signals = set(os.read(arrived, 512))
        if signals != {signal.SIGCHLD}:  # Any other signal tells this program to stop.
            break
    _end_all(child.pid, statuses)
    status = statuses.get(child.pid, -signal.SIGKILL)
    if status < 0:  # A signal ended the command, and a shell reports that as 128 plus its number.
        return 128 + abs(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
