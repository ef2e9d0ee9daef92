"""Shares a server's few seats among many rollouts."""

import asyncio
from contextlib import suppress
from typing import Any

from shellcamp.core.errors import InputError, ServiceError
from shellcamp.core.openenv import Remote
from shellcamp.environments.openenv.client import (
    AnswerTimeout,
    MessageRejected,
    OpenEnvConnection,
    ServerFull,
    action_schema,
)

SLOW_SECONDS = 600
"""For a reset or a closing action, which may start a browser or run tests."""
LINGER_SECONDS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5


class ConnectionPool:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._schema: dict[str, Any] | None = None
        self._asking, self._queue, self._freed = asyncio.Lock(), asyncio.Lock(), asyncio.Event()
        self._idle: dict[OpenEnvConnection, asyncio.Task[None]] = {}
        self._held = 0
        self._shut_out: float | None = None
        """Since when it has been full with none of our episodes. Shared, so each does not wait anew."""

    async def schema(self, remote: Remote) -> dict[str, Any]:
        async with self._asking:
            if self._schema is None:
                self._schema = await asyncio.to_thread(action_schema, remote)
            return self._schema

    async def begin(self, remote: Remote) -> tuple[OpenEnvConnection, dict[str, Any]]:
        """A connection, to hand to `release`, and the answer to its reset."""
        refused, pause = False, _FIRST_PAUSE
        while True:
            with suppress(ServerFull):
                if refused or self._queue.locked():
                    connection, used = await self._in_turn(remote)
                else:
                    connection, used = await self._connection(remote)
                if answer := await self._reset(connection, remote, used):
                    return connection, answer
                continue
            if refused:  # This server tells only at a reset that it is full.
                pause = await self._pause(remote, pause)
            refused = True

    async def _reset(
        self, connection: OpenEnvConnection, remote: Remote, used: bool
    ) -> dict[str, Any] | None:
        """None if a used connection has gone stale, which costs no episode."""
        self._held += 1
        try:
            answer = await connection.ask("reset", remote.reset, remote.timeout or SLOW_SECONDS)
        except BaseException as error:
            self._held -= 1
            await connection.close()
            if not isinstance(error, ServerFull):
                self._shut_out = None
                self._freed.set()
            if used and isinstance(error, ServiceError) and not isinstance(error, AnswerTimeout):
                return None
            if isinstance(error, MessageRejected):
                failure = InputError if error.invalid else ServiceError
                raise failure(f"{remote.url}: reset failed: {str(error)[:500]}") from None
            raise
        return answer or {"observation": {}}

    async def _connection(self, remote: Remote) -> tuple[OpenEnvConnection, bool]:
        """And whether it was used before."""
        if remote.reuse and self._idle:
            connection, closer = self._idle.popitem()
            closer.cancel()
            return connection, True
        return await OpenEnvConnection.open(remote), False

    async def _in_turn(self, remote: Remote) -> tuple[OpenEnvConnection, bool]:
        """Only the first in line knocks, so a long line costs the server nothing."""
        async with self._queue:
            pause = _FIRST_PAUSE
            while True:
                self._freed.clear()
                with suppress(ServerFull):
                    connection, used = await self._connection(remote)
                    try:
                        if not used:
                            with suppress(MessageRejected):  # It may have no state yet, but it has let us in.
                                await connection.ask("state", None, remote.timeout or SLOW_SECONDS)
                    except BaseException:
                        await connection.close()
                        raise
                    return connection, used
                pause = await self._pause(remote, pause)

    async def _pause(self, remote: Remote, seconds: float) -> float:
        """Returns the next pause. Waiting for our own episodes has no limit: they have theirs."""
        if not self._held:
            self._shut_out = self._shut_out or self.loop.time()
            if (left := self._shut_out + remote.wait - self.loop.time()) <= 0:
                raise ServiceError(
                    f"{remote.url}: was full for {remote.wait:g} s, with none of our episodes on it; "
                    "raise its capacity, end its other clients, or raise tasks.openenv.wait"
                )
            seconds = min(seconds, left)
        try:
            await asyncio.wait_for(self._freed.wait(), seconds)
        except TimeoutError:
            return min(2 * seconds, _LONGEST_PAUSE)
        self._freed.clear()
        return _FIRST_PAUSE

    async def release(self, connection: OpenEnvConnection, *, reuse: bool) -> None:
        try:
            if reuse and connection.sound:
                self._idle[connection] = closer = asyncio.create_task(asyncio.sleep(LINGER_SECONDS))
                closer.add_done_callback(lambda _: self._expire(connection, closer))
            else:
                await connection.close()
        finally:
            self._held, self._shut_out = self._held - 1, None
            self._freed.set()

    def _expire(self, connection: OpenEnvConnection, closer: asyncio.Task[None]) -> None:
        """Also when the event loop ends, which cancels `closer`."""
        if self._idle.get(connection) is closer:
            del self._idle[connection]
            connection.drop()


class ConnectionPools:
    def __init__(self) -> None:
        self._known: dict[str, ConnectionPool] = {}

    def at(self, url: str) -> ConnectionPool:
        if url not in self._known or self._known[url].loop is not asyncio.get_running_loop():
            self._known[url] = ConnectionPool()
        return self._known[url]
