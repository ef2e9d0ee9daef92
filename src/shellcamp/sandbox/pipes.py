"""A host process with bounded output, whose end is its exit and not the closing of its pipes.

asyncio's subprocesses wait for the pipes, which a daemon started by the agent holds for ever.
"""

import asyncio
import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from shellcamp.core.errors import SandboxError

KEPT_BYTES = 1 << 19
"""Of each end of a command's output."""


class PipedProcess:
    def __init__(self, argv: Sequence[str], pass_fds: Sequence[int] = ()) -> None:
        self._loop = asyncio.get_running_loop()
        self._head, self._tail, self._dropped = bytearray(), bytearray(), False
        self._records, self._unsent = bytearray(), bytearray()
        self._changed = asyncio.Event()
        self.exit_code: int | None = None
        try:
            # A socket, unlike a pipe, cannot be opened again through /proc to keep it from ending.
            self._stdin, theirs = socket.socketpair()
            with theirs:
                self._child = subprocess.Popen(
                    argv,
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=pass_fds,
                    env={},
                    cwd="/",
                    umask=0o022,
                    start_new_session=True,
                )
            self._pidfd = os.pidfd_open(self._child.pid)
        except OSError as error:
            raise SandboxError(f"cannot start {argv[0]}: {error}") from error
        assert self._child.stdout and self._child.stderr
        self.pid = self._child.pid
        self._pipes = (self._child.stdout, self._child.stderr)
        self._stdin.setblocking(False)
        for pipe in self._pipes:
            os.set_blocking(pipe.fileno(), False)
            self._loop.add_reader(pipe.fileno(), self._read, pipe.fileno())
        self._loop.add_reader(self._pidfd, self._reap)

    def _read(self, fd: int) -> None:
        """One read empties a pipe, so this also serves to collect what is still on its way."""
        try:
            data = os.read(fd, KEPT_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(fd)
        elif fd == self._pipes[1].fileno():
            self._records += data
            del self._records[: -2 * KEPT_BYTES]
            self._changed.set()
        else:
            room = KEPT_BYTES - len(self._head)
            self._head += data[:room]
            self._tail += data[room:]
            self._dropped |= len(self._tail) > KEPT_BYTES
            del self._tail[:-KEPT_BYTES]

    def _reap(self) -> None:
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)
        self._read(self._pipes[1].fileno())
        self.exit_code = self._child.wait()
        self._changed.set()

    def _flush(self) -> None:
        try:
            del self._unsent[: self._stdin.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()  # The process has ended, which `receive` reports.
        if self._unsent:
            self._loop.add_writer(self._stdin, self._flush)
        else:
            self._loop.remove_writer(self._stdin)

    def send(self, data: bytes) -> None:
        self._unsent += data
        self._flush()

    def end_input(self) -> None:
        with suppress(OSError):
            self._stdin.shutdown(socket.SHUT_WR)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def receive(self) -> bytes | None:
        while (end := self._records.find(0)) < 0:
            if self.exit_code is not None:
                return None
            await self._change()
        record = bytes(self._records[:end])
        del self._records[: end + 1]
        return record

    async def wait(self) -> int:
        while self.exit_code is None:
            await self._change()
        return self.exit_code

    def take_output(self) -> str:
        self._read(self._pipes[0].fileno())
        data = self._head + (b"\n[... output cut ...]\n" if self._dropped else b"") + self._tail
        self._head, self._tail, self._dropped = bytearray(), bytearray(), False
        if self.exit_code is not None and 0 not in self._records:
            data += self._records  # No record, so a plain complaint from the program or its launcher.
            self._records.clear()
        return data.decode(errors="replace")

    def close(self) -> None:
        """Give back the descriptors, once the process has ended."""
        self._loop.remove_writer(self._stdin)
        self._stdin.close()
        for pipe in self._pipes:
            self._loop.remove_reader(pipe.fileno())
            pipe.close()
