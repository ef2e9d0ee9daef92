"""Send requests to a sandbox's init, and match its replies to them. `launcher/wire.py` has the format.

Init is process 1 of a native sandbox, and starts all programs in it. The monitor is its parent outside, which
removes the sandbox's files when it ends.
"""

import asyncio
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shellcamp.core.errors import SandboxError
from shellcamp.sandbox.native.launcher import wire


class InitReply(NamedTuple):
    """Init's answer to one request."""

    errno: int | None
    """The number of the error, or None if the request succeeded."""
    value: Any
    """The result, or the text of the error."""
    fds: list[int]
    """The descriptors that came with the reply. They are closed with the connection."""

    def checked(self) -> "InitReply":
        """Return this reply, or raise SandboxError if it reports an error."""
        if self.errno is not None:
            raise SandboxError(f"the sandbox failed ({self.value}); run `shellcamp doctor`")
        return self


class InitConnection:
    """The socket to one sandbox, which lives as long as the socket is open.

    Making the connection sends `plan`, the description of the sandbox, and the future `started` gets the
    reply. `on_end` is called when the sandbox has ended, for whatever reason.
    """

    def __init__(self, channel: socket.socket, plan: wire.LaunchPlan, on_end: Callable[[], None]) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._on_end = on_end
        self._numbers = itertools.count(wire.PLAN_NUMBER)
        self._handlers: dict[int, Callable[[InitReply], object]] = {}
        self._waiting: set[asyncio.Future[InitReply]] = set()
        self._received_fds: list[int] = []
        self._ended = asyncio.Event()
        _, self.started = self._expect_reply()
        self._loop.add_reader(channel.fileno(), self._read)
        channel.setblocking(True)  # `wire` moves whole messages, and uvloop's `add_reader` has undone this.
        self._send(plan)

    def subscribe(self, handler: Callable[[InitReply], object]) -> int:
        """Return a new number for a reply, and call `handler` when the reply with that number comes."""
        number = next(self._numbers)
        self._handlers[number] = handler
        return number

    def request(self, operation: str, *arguments: Any, fds: Sequence[int] = ()) -> asyncio.Future[InitReply]:
        """Send a request, and return the future of its reply. The caller may close `fds` right away."""
        self.check_open()
        number, future = self._expect_reply()
        self._send((number, operation, arguments), fds)
        return future

    async def call(self, operation: str, *arguments: Any, fds: Sequence[int] = ()) -> Any:
        """Send a request, and return its result. Raise SandboxError if it fails."""
        reply = await self.request(operation, *arguments, fds=fds)
        return reply.checked().value

    def check_open(self) -> None:
        """Raise SandboxError if the sandbox has ended.

        An agent cannot end init, so this is the host's fault.
        """
        if self._ended.is_set():
            raise SandboxError("the sandbox was ended from outside")

    async def close(self) -> None:
        """End the sandbox, and wait until its processes are killed and its monitor has cleared up."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        try:
            await self._ended.wait()
        finally:
            while self._received_fds:
                os.close(self._received_fds.pop())

    def _expect_reply(self) -> tuple[int, asyncio.Future[InitReply]]:
        future: asyncio.Future[InitReply] = self._loop.create_future()
        self._waiting.add(future)

        def deliver(reply: InitReply) -> None:
            self._waiting.remove(future)
            self._received_fds += reply.fds
            if not future.cancelled():
                future.set_result(reply)

        return self.subscribe(deliver), future

    def _send(self, message: Any, fds: Sequence[int] = ()) -> None:
        with suppress(ConnectionError):  # `_read` is about to see that the sandbox has ended.
            wire.send(self._channel, message, fds)

    def _read(self) -> None:
        try:
            (number, errno, value), fds = wire.receive(self._channel)
        except EOFError:
            self._handle_end()
            return
        if handler := self._handlers.pop(number, None):
            handler(InitReply(errno, value, fds))

    def _handle_end(self) -> None:
        self._loop.remove_reader(self._channel.fileno())
        self._channel.close()
        self._ended.set()
        for future in self._waiting:
            if not future.done():
                future.set_result(InitReply(0, "it was ended from outside", []))
        self._handlers.clear()
        self._on_end()
