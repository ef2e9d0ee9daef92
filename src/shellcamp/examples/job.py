"""Programs that run on the host under one time limit, into one bounded log."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from shellcamp.examples import keeper

KEPT_BYTES = 1 << 17
"""Of each end of a log."""


class Job:
    def __init__(self, log: IO[bytes], seconds: float, cwd: Path, env: Mapping[str, str]) -> None:
        self.cwd, self.env, self.timed_out = cwd, dict(env), False
        self._log, self._deadline = log, time.monotonic() + seconds
        self._room, self._tail, self._cut = KEPT_BYTES, bytearray(), False

    def run(self, argv: Sequence[str | Path], env: Mapping[str, str] | None = None) -> int:
        """Nothing that it started is left afterwards, however it or this process ends."""
        with subprocess.Popen(
            [sys.executable, "-IS", keeper.__file__, *argv],
            cwd=self.cwd,
            env=self.env | dict(env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            assert process.stdin and process.stdout
            try:
                self._follow(process, process.stdout.fileno(), self._deadline)
                self.timed_out = process.poll() is None
            finally:
                process.stdin.close()
                self._follow(process, process.stdout.fileno(), float("inf"))
        return process.returncode

    def _follow(self, process: "subprocess.Popen[bytes]", output: int, deadline: float) -> None:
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
        """The head is written at once, so that it can be watched."""
        head = data[: self._room]
        self._log.write(head)
        self._log.flush()
        self._room -= len(head)
        self._tail += data[len(head) :]
        self._cut |= len(self._tail) > KEPT_BYTES
        del self._tail[:-KEPT_BYTES]

    def close(self) -> None:
        self._log.write(b"\n[... output cut ...]\n" * self._cut + self._tail)
        self._log.close()
