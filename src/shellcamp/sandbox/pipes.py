"""The host's ends of a program's streams. Output is bounded, and the program's end is its exit.

asyncio's subprocesses wait for the pipes to close, which a daemon started by the agent never lets happen.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

KEPT_BYTES = 1 << 19
"""Of each end of a command's output."""
_NONCE = os.urandom(8).hex()
FENCE = b"\x1e" + _NONCE.encode()
PRINT_FENCE = rf"builtin printf '\036{_NONCE}'"
"""Goes to stdout with each record. Docker keeps no order between the streams, and this restores it."""


class Pipes:
    def __init__(self, on_close: Callable[["Pipes"], object]) -> None:
        self._loop, self._on_close = asyncio.get_running_loop(), on_close
        self._head, self._tail, self._dropped = bytearray(), bytearray(), False
        self._records, self._unsent = bytearray(), bytearray()
        self._fences, self._held = 0, b""
        self._ready: deque[bytes] = deque(maxlen=16)
        self._changed = asyncio.Event()
        self.exit_code: int | None = None
        # Not a socket, at which `bash -c` would take itself for a remote shell and read ~/.bashrc.
        stdin, ours = os.pipe()
        self._stdin = open(ours, "wb", 0)  # noqa: SIM115
        os.set_blocking(ours, False)
        (self._out, stdout), (self._err, stderr) = os.pipe(), os.pipe()
        self._theirs = [stdin, stdout, stderr]
        self._open = {self._out, self._err}
        for fd in self._open:
            os.fchmod(fd, 0o666)  # So that /dev/stdout opens for every user inside.
            os.set_blocking(fd, False)
            self._loop.add_reader(fd, self._read, fd)

    @contextmanager
    def handing_over(self) -> Iterator[list[int]]:
        """Yields the program's stdin, stdout and stderr."""
        try:
            yield self._theirs
        finally:
            for fd in self._theirs:
                os.close(fd)

    def _read(self, fd: int) -> None:
        """One read empties a pipe, so this also serves to collect what is still on its way."""
        if fd not in self._open:
            return
        try:
            data = os.read(fd, KEPT_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._shut(fd)
        elif fd == self._err:
            self._records += data
            del self._records[: -2 * KEPT_BYTES]
        else:
            self._keep(self._without_fences(self._held + data))
        while self._fences and (end := self._records.find(0)) >= 0:
            record, self._fences = bytes(self._records[:end]), self._fences - 1
            del self._records[: end + 1]
            self._deliver(record)
        self._changed.set()

    def _deliver(self, record: bytes) -> None:
        self._ready.append(record)

    def _without_fences(self, data: bytes) -> bytes:
        self._fences += data.count(FENCE)
        data = data.replace(FENCE, b"")
        start = data.rfind(FENCE[:1], -len(FENCE))
        end = start if start >= 0 and FENCE.startswith(data[start:]) else len(data)
        self._held = data[end:]  # It may be the start of one.
        return data[:end]

    def _keep(self, data: bytes) -> None:
        room = KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        self._dropped |= len(self._tail) > KEPT_BYTES
        del self._tail[:-KEPT_BYTES]

    def _shut(self, fd: int) -> None:
        self._open.remove(fd)
        self._loop.remove_reader(fd)
        os.close(fd)
        if not self._open and self.exit_code is not None:
            self._on_close(self)

    def ended(self, code: int, note: str = "") -> None:
        self._read(self._out)
        self._read(self._err)
        if self.exit_code is not None:
            return
        self._keep(self._held + note.encode())
        self.exit_code, self._held = code, b""
        self.end_input()
        self._changed.set()
        if not self._open:
            self._on_close(self)

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._stdin.fileno(), self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()  # The program has ended, which `receive` reports.
        if self._unsent:
            self._loop.add_writer(self._stdin, self._flush)
        else:
            self._loop.remove_writer(self._stdin.fileno())

    def send(self, data: bytes) -> None:
        if not self._stdin.closed:
            self._unsent += data
            self._flush()

    def end_input(self) -> None:
        if self._unsent:
            self._loop.remove_writer(self._stdin)
            self._unsent.clear()
        self._stdin.close()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def receive(self) -> bytes | None:
        while not self._ready and self.exit_code is None:
            await self._change()
        return self._ready.popleft() if self._ready else None

    async def wait(self) -> int:
        while self.exit_code is None:
            await self._change()
        return self.exit_code

    def take_output(self) -> str:
        self._read(self._out)
        data = self._head + (b"\n[... output cut ...]\n" if self._dropped else b"") + self._tail
        self._head, self._tail, self._dropped = bytearray(), bytearray(), False
        if self.exit_code is not None and 0 not in self._records:
            data += self._records  # No record, so a plain complaint from the program or its launcher.
            self._records.clear()
        return data.decode(errors="replace")

    def close(self) -> None:
        """Give back the descriptors, once the sandbox has ended."""
        self.ended(137)
        for fd in list(self._open):
            self._shut(fd)
