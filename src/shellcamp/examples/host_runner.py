"""Run programs on the host under one time limit, with their output in one log of bounded size."""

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
    """Runs programs one after another, such as an installer and then an example, under one deadline."""

    def __init__(self, log: IO[bytes], seconds: float, cwd: Path, env: Mapping[str, str]) -> None:
        """Start the clock: all programs together may take `seconds`.

        They run in the folder `cwd` with the variables `env`, and their output goes to the open file `log`.
        """
        self.cwd = cwd
        self.env = dict(env)
        self.timed_out = False
        """Whether the last program was still running at the deadline."""
        self._log = log
        self._deadline = time.monotonic() + seconds
        self._head_room = KEPT_BYTES
        self._tail = bytearray()
        self._is_cut = False

    def run(self, argv: Sequence[str | Path], env: Mapping[str, str] | None = None) -> int:
        """Run a program, with `env` added to its variables, and return its exit status.

        It runs under `reaper.py`, which ends every process that it started, even if shellcamp is killed.
        """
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
        """Copy a process's output to the log, until the process has ended or the deadline has come."""
        while time.monotonic() < deadline:
            readable, _, _ = select.select([output], [], [], 0.1)
            if not readable:
                # The pipe may never close, if a process that could not be killed holds it.
                if process.poll() is not None:
                    return
            elif data := os.read(output, 1 << 16):
                self.write(data)
            else:
                process.wait()
                return

    def write(self, data: bytes) -> None:
        """Add to the log. The first `KEPT_BYTES` are written at once, and the last ones only by `close`."""
        head = data[: self._head_room]
        self._log.write(head)
        self._log.flush()
        self._head_room -= len(head)
        self._tail += data[len(head) :]
        if len(self._tail) > KEPT_BYTES:
            self._is_cut = True
            del self._tail[:-KEPT_BYTES]

    def close(self) -> None:
        """Write the end of the log, and close it."""
        if self._is_cut:
            self._log.write(b"\n[... output cut ...]\n")
        self._log.write(self._tail)
        self._log.close()
