"""The host's ends of the streams of a program in a sandbox.

A program's stdout is its output, of which only the head and the tail are kept. Its stderr carries records:
messages for the host that end in a NUL byte, such as a shell's report that a command has finished. With each
record the program also prints `FENCE` to stdout. A record is delivered only once its fence has arrived, so
the host then has all the output that came before the record. The fence is needed because Docker keeps no
order between the two streams.

Here a program counts as ended as soon as it exits. asyncio's own subprocesses also wait for the pipes to
close, and would hang if the agent had started a daemon that keeps them open.
"""

import asyncio
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shellcamp.core.text import CUT_MARK
from shellcamp.sandbox.processes import EXIT_KILLED

KEPT_BYTES = 1 << 19
"""How much is kept of the start of a command's output, and how much of its end."""
_NONCE = os.urandom(8).hex()
FENCE = b"\x1e" + _NONCE.encode()
"""The marker that a program prints to stdout with each record. It is removed from the output."""
PRINT_FENCE = rf"builtin printf '\036{_NONCE}'"
"""The bash command that prints `FENCE`."""
_READ_BYTES = 1 << 16
"""The size of one read. Python allocates that much first, which takes system calls for a larger size."""
_MAX_STDERR_BYTES = 2 * KEPT_BYTES
_MAX_WAITING_RECORDS = 16
_RECORD_END = b"\0"


class Pipes:
    """The three pipes of one program. This implements the `Process` protocol, except for `kill`.

    A back end's subclass starts the program on the ends that `child_ends` gives, and calls `mark_ended` when
    the program exits. The object is a member of `open_streams` until the program has ended and nothing holds
    its pipes open, so that its sandbox can close those that are left.
    """

    def __init__(self, open_streams: set["Pipes"]) -> None:
        self._loop = asyncio.get_running_loop()
        self._open_streams = open_streams
        self._changed = asyncio.Event()
        self.exit_code: int | None = None

        self._head = bytearray()
        self._tail = bytearray()
        self._was_cut = False
        self._partial_fence = b""
        """The last bytes of stdout, which are held back because they may be the start of a fence."""
        self._unmatched_fences = 0
        self._stderr = bytearray()
        """What has come on stderr, and has not been delivered as a record."""
        self._records: deque[bytes] = deque(maxlen=_MAX_WAITING_RECORDS)
        self._unsent = bytearray()
        self._awaits_room = False
        """Whether the event loop watches stdin for room to write the rest."""

        # Stdin is a pipe. If it were a socket, `bash -c` would take itself for a remote shell and read
        # ~/.bashrc.
        child_stdin, stdin_fd = os.pipe()
        self._stdin = open(stdin_fd, "wb", 0)  # noqa: SIM115
        os.set_blocking(stdin_fd, False)
        self._stdout_fd, child_stdout = os.pipe()
        self._stderr_fd, child_stderr = os.pipe()
        self._child_ends = [child_stdin, child_stdout, child_stderr]
        self._open_fds = {self._stdout_fd, self._stderr_fd}
        for fd in self._open_fds:
            os.fchmod(fd, 0o666)  # This lets every user in the sandbox open /dev/stdout.
            os.set_blocking(fd, False)
            self._loop.add_reader(fd, self._read, fd)
        open_streams.add(self)

    @contextmanager
    def child_ends(self) -> Iterator[list[int]]:
        """Give the program's stdin, stdout and stderr, and close this process's copies of them afterwards."""
        try:
            yield self._child_ends
        finally:
            for fd in self._child_ends:
                os.close(fd)

    # Input.

    def send(self, data: bytes) -> None:
        if not self._stdin.closed:
            self._unsent += data
            self._flush()

    def _flush(self) -> None:
        """Write as much input as the pipe takes, and have the event loop call again for the rest."""
        try:
            written = os.write(self._stdin.fileno(), self._unsent)
            del self._unsent[:written]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()  # The program has ended, which `receive` reports.
        self._watch_stdin()

    def _watch_stdin(self) -> None:
        """Have the event loop watch stdin for as long as some input is unsent."""
        if self._unsent and not self._awaits_room:
            self._loop.add_writer(self._stdin.fileno(), self._flush)
        elif self._awaits_room and not self._unsent:
            self._loop.remove_writer(self._stdin.fileno())
        self._awaits_room = bool(self._unsent)

    def end_input(self) -> None:
        """Close the program's stdin, and drop any input that has not been written yet."""
        self._unsent.clear()
        self._watch_stdin()
        self._stdin.close()

    # Output and records.

    def _read(self, fd: int) -> None:
        """Take in what stdout or stderr holds."""
        if fd not in self._open_fds:
            return
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return
        if len(data) == _READ_BYTES:  # The pipe may be larger than usual, and hold more.
            with suppress(BlockingIOError):
                data += os.read(fd, KEPT_BYTES)
        if not data:
            self._close_fd(fd)
        elif fd == self._stderr_fd:
            self._stderr += data
            del self._stderr[:-_MAX_STDERR_BYTES]
        else:
            self._keep_output(self._remove_fences(self._partial_fence + data))
        while self._unmatched_fences:
            end = self._stderr.find(_RECORD_END)
            if end < 0:
                break
            record = bytes(self._stderr[:end])
            del self._stderr[: end + 1]
            self._unmatched_fences -= 1
            self._deliver(record)
            self._changed.set()

    def _deliver(self, record: bytes) -> None:
        """Queue a record for `receive`. A subclass may keep some records for itself."""
        self._records.append(record)

    def _remove_fences(self, data: bytes) -> bytes:
        """Count the fences in a piece of stdout, and return the output around them."""
        self._unmatched_fences += data.count(FENCE)
        data = data.replace(FENCE, b"")
        # A read may end in the middle of a fence.
        start = data.rfind(FENCE[:1], -len(FENCE))
        end = start if start >= 0 and FENCE.startswith(data[start:]) else len(data)
        self._partial_fence = data[end:]
        return data[:end]

    def _keep_output(self, data: bytes) -> None:
        room = KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if len(self._tail) > KEPT_BYTES:
            self._was_cut = True
            del self._tail[:-KEPT_BYTES]

    def take_output(self) -> str:
        self._read(self._stdout_fd)
        gap = CUT_MARK.encode() if self._was_cut else b""
        output = self._head + gap + self._tail
        self._head = bytearray()
        self._tail = bytearray()
        self._was_cut = False
        if self.exit_code is not None and _RECORD_END not in self._stderr:
            output += self._stderr  # This is no record, but an error from the program or its launcher.
            self._stderr.clear()
        return output.decode(errors="replace")

    async def _wait_for_change(self) -> None:
        """Wait until a record is delivered, or the program ends."""
        self._changed.clear()
        await self._changed.wait()

    async def receive(self) -> bytes | None:
        while not self._records and self.exit_code is None:
            await self._wait_for_change()
        return self._records.popleft() if self._records else None

    # The program's end.

    async def wait(self) -> int:
        while self.exit_code is None:
            await self._wait_for_change()
        return self.exit_code

    def mark_ended(self, exit_code: int, note: str = "") -> None:
        """Record that the program has ended, and add `note` to its output. The first exit code stands."""
        self._read(self._stdout_fd)
        self._read(self._stderr_fd)
        if self.exit_code is not None:
            return
        self._keep_output(self._partial_fence + note.encode())
        self._partial_fence = b""
        self.exit_code = exit_code
        self.end_input()
        self._changed.set()
        if not self._open_fds:
            self._open_streams.discard(self)

    def _close_fd(self, fd: int) -> None:
        self._open_fds.remove(fd)
        self._loop.remove_reader(fd)
        os.close(fd)
        if not self._open_fds and self.exit_code is not None:
            self._open_streams.discard(self)

    def close(self) -> None:
        """Close the pipes, once the sandbox has ended. A program that was still running counts as killed."""
        self.mark_ended(EXIT_KILLED)
        for fd in list(self._open_fds):
            self._close_fd(fd)
