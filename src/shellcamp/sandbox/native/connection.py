"""Requests to a sandbox's init, and its replies. Descriptors that come back are closed with the link."""

import asyncio
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from shellcamp.core.errors import SandboxError
from shellcamp.sandbox.native.launcher import wire

Reply = asyncio.Future[tuple[int | None, Any, list[int]]]


class InitConnection:
    def __init__(self, channel: socket.socket, plan: wire.LaunchPlan, on_end: Callable[[], None]) -> None:
        self._channel, self._loop, self._on_end = channel, asyncio.get_running_loop(), on_end
        self._numbers = itertools.count()
        self._handlers: dict[int, Callable[[int | None, Any, list[int]], object]] = {}
        self._waiting: set[Reply] = set()
        self._handles: list[int] = []
        self._ended = asyncio.Event()
        self.started = self._expect()[1]
        self._loop.add_reader(channel.fileno(), self._read)
        self._send(plan)

    def _send(self, message: Any, fds: Sequence[int] = ()) -> None:
        with suppress(ConnectionError):  # The reader is about to see the end.
            wire.send(self._channel, message, fds)

    def subscribe(self, handler: Callable[[int | None, Any, list[int]], object]) -> int:
        self._handlers[number := next(self._numbers)] = handler
        return number

    def _expect(self) -> tuple[int, Reply]:
        reply: Reply = self._loop.create_future()
        self._waiting.add(reply)

        def deliver(code: int | None, value: Any, fds: list[int]) -> None:
            self._waiting.remove(reply)
            self._handles += fds
            if not reply.cancelled():
                reply.set_result((code, value, fds))

        return self.subscribe(deliver), reply

    def ask(self, name: str, *arguments: Any, fds: Sequence[int] = ()) -> Reply:
        """The request has gone, with its descriptors, when this returns."""
        self.check()
        number, reply = self._expect()
        self._send((number, name, arguments), fds)
        return reply

    @staticmethod
    async def answer(reply: Reply) -> tuple[Any, list[int]]:
        code, value, fds = await reply
        if code is not None:
            raise SandboxError(f"the sandbox failed ({value}); run `shellcamp doctor`")
        return value, fds

    async def call(self, name: str, *arguments: Any) -> Any:
        return (await self.answer(self.ask(name, *arguments)))[0]

    def _read(self) -> None:
        try:
            (number, code, value), fds = wire.receive(self._channel)
        except EOFError:
            self._loop.remove_reader(self._channel.fileno())
            self._channel.close()
            self._ended.set()
            for reply in self._waiting:
                if not reply.done():
                    reply.set_result((0, "it was ended from outside", []))
            self._handlers.clear()
            self._on_end()
            return
        if handler := self._handlers.pop(number, None):
            handler(code, value, fds)

    def check(self) -> None:
        # Nothing inside can end init, so this is never the agent's doing.
        if self._ended.is_set():
            raise SandboxError("the sandbox was ended from outside")

    async def close(self) -> None:
        """Init ends, the kernel kills all the rest, and the monitor clears up."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        try:
            await self._ended.wait()
        finally:
            while self._handles:
                os.close(self._handles.pop())
