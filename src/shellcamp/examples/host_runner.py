"""Programs that run on the host under one time limit, into one bounded log."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from shellcamp.core.children import TetheredProcess
from shellcamp.examples import reaper

KEPT_BYTES = 1 << 17
"""A log keeps this much of its start, and as much of its end."""


class HostRunner:
    """Runs programs one after another, which share a deadline and a log."""

    def __init__(self, log: IO[bytes], seconds: float, cwd: Path, env: Mapping[str, str]) -> None:
        self.cwd, self.env, self.timed_out = cwd, dict(env), False
        self._log, self._deadline = log, time.monotonic() + seconds
        self._room, self._tail, self._cut = KEPT_BYTES, bytearray(), False

    def run(self, argv: Sequence[str | Path], env: Mapping[str, str] | None = None) -> int:
        """Run a program and return its exit status. No process of it is left, however it or this one ends."""
        import psutil

        with TetheredProcess(
            [sys.executable, "-IS", reaper.__file__, Path(psutil.__file__).parents[1], *argv],
            grace_seconds=2 * reaper.GIVE_UP_SECONDS,
            cwd=self.cwd,
            env=self.env | dict(env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            assert process.stdout
            try:
                self._follow(process, process.stdout.fileno(), self._deadline)
                self.timed_out = process.poll() is None
            finally:
                process.stop()
                self._follow(process, process.stdout.fileno(), float("inf"))
        return process.returncode

    def _follow(self, process: TetheredProcess, output: int, deadline: float) -> None:
        while time.monotonic() < deadline:
            if not select.select([output], [], [], 0.1)[0]:
                if process.poll() is not None:  # What it could not kill may hold the pipe.
                    return
            elif data := os.read(output, 1 << 16):
                self.write(data)
            else:
                process.wait()
                return

    def write(self, data: bytes) -> None:
        """Add to the log. Its start is written at once, so that it can be watched."""
        head = data[: self._room]
        self._log.write(head)
        self._log.flush()
        self._room -= len(head)
        self._tail += data[len(head) :]
        self._cut |= len(self._tail) > KEPT_BYTES
        del self._tail[:-KEPT_BYTES]

    def close(self) -> None:
        """Write the end of the log, and close it."""
        if self._cut:
            self._log.write(b"\n[... output cut ...]\n")
        self._log.write(self._tail)
        self._log.close()
