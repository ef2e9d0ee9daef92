"""A program: it runs its arguments, and ends all that they started when they end or its stdin closes.

A process group would miss daemons, so on Linux it adopts every orphan below it. It imports nothing of ours.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _reap(statuses: dict[int, int]) -> bool:
    """Is any child left?"""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses.setdefault(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def main() -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{sys.argv[1]}: {error.strerror}")
        return 127
    statuses: dict[int, int] = {}
    while _reap(statuses) and child.pid not in statuses:
        if 0 in select.select([0, woken], [], [])[0] or set(os.read(woken, 512)) != {signal.SIGCHLD}:
            break
    group = [] if sys.platform == "linux" else [-child.pid]
    _signal(group + _descendants(), signal.SIGTERM)
    began = time.monotonic()
    # One that sudo started cannot be killed.
    while _reap(statuses) and (waited := time.monotonic() - began) < 5 * _GRACE_SECONDS:
        if waited > _GRACE_SECONDS:
            _signal(group + _descendants(), signal.SIGKILL)
        time.sleep(0.01)
    _signal(group, signal.SIGKILL)
    status = statuses.get(child.pid, -signal.SIGKILL)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
