"""Share an OpenEnv server's few sessions among many rollouts.

An OpenEnv server hosts an RL environment, and each open WebSocket is a session that plays one episode at a
time. A server does not say how many sessions it allows. It only refuses one too many. So rollouts connect
freely until one is refused, and from then on they queue. Only the first in the queue tries again: at once
when one of our episodes ends, and otherwise after a pause that doubles each time.
"""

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
"""How long a reset, or the action that asks for a verdict, may take by default.

Either can be slow, since it may start a browser or run tests.
"""
IDLE_SECONDS = 10
"""How long a connection is kept for reuse after its episode."""
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5


class ConnectionPool:
    """The connections to one server, on one event loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._schema: dict[str, Any] | None = None
        self._schema_lock = asyncio.Lock()
        self._queue = asyncio.Lock()
        """The rollout that holds this lock is first in the queue."""
        self._session_freed = asyncio.Event()
        self._idle: dict[OpenEnvConnection, asyncio.Task[None]] = {}
        """The connections that wait to be reused, each with the timer that will close it."""
        self._in_use = 0
        self._full_since: float | None = None
        """Since when the server has been full with none of our episodes. All rollouts share this wait."""

    async def schema(self, remote: Remote) -> dict[str, Any]:
        """Return the schema of the server's action, which is fetched only once."""
        async with self._schema_lock:
            if self._schema is None:
                self._schema = await asyncio.to_thread(action_schema, remote)
            return self._schema

    async def acquire(self, remote: Remote) -> tuple[OpenEnvConnection, dict[str, Any]]:
        """Wait for room on the server, and start an episode.

        Return the connection, which must be given to `release`, and the answer to its reset.
        """
        was_refused = False
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                if was_refused or self._queue.locked():
                    connection, reused = await self._connect_in_queue(remote)
                else:
                    connection, reused = await self._connect(remote)
                answer = await self._reset(connection, remote, reused)
            except ServerFull:
                # This server accepts a connection and refuses only its reset, so the pause has to be made
                # here.
                if was_refused:
                    pause = await self._wait_for_room(remote, pause)
                was_refused = True
                continue
            if answer is not None:
                return connection, answer

    async def _reset(
        self, connection: OpenEnvConnection, remote: Remote, reused: bool
    ) -> dict[str, Any] | None:
        """Reset the environment. Return None if a reused connection has gone stale, which is no error."""
        self._in_use += 1
        try:
            answer = await connection.ask("reset", remote.reset, remote.timeout or SLOW_SECONDS)
        except BaseException as error:
            self._in_use -= 1
            await connection.close()
            if not isinstance(error, ServerFull):
                self._announce_room()
            if reused and isinstance(error, ServiceError) and not isinstance(error, AnswerTimeout):
                return None
            if isinstance(error, MessageRejected):
                error_class = InputError if error.invalid else ServiceError
                raise error_class(f"{remote.url}: reset failed: {str(error)[:500]}") from None
            raise
        return answer or {"observation": {}}

    async def _connect(self, remote: Remote) -> tuple[OpenEnvConnection, bool]:
        """Return an idle connection or a new one, and whether it was used before."""
        if remote.reuse and self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            return connection, True
        return await OpenEnvConnection.open(remote), False

    async def _connect_in_queue(self, remote: Remote) -> tuple[OpenEnvConnection, bool]:
        """Wait for our turn, and connect once there is room. A long queue costs the server nothing."""
        async with self._queue:
            pause = _FIRST_PAUSE_SECONDS
            while True:
                self._session_freed.clear()
                with suppress(ServerFull):
                    connection, reused = await self._connect(remote)
                    if not reused:
                        await _check_admitted(connection, remote)
                    return connection, reused
                pause = await self._wait_for_room(remote, pause)

    async def _wait_for_room(self, remote: Remote, seconds: float) -> float:
        """Pause for `seconds`, or until one of our episodes ends. Return the length of the next pause.

        Give up after `remote.wait` if only other clients fill the server. Waiting for our own episodes has no
        limit, because they have limits of their own.
        """
        if not self._in_use:
            self._full_since = self._full_since or self.loop.time()
            seconds_left = self._full_since + remote.wait - self.loop.time()
            if seconds_left <= 0:
                raise ServiceError(
                    f"{remote.url}: was full for {remote.wait:g} s, with none of our episodes on it; "
                    "raise its capacity, end its other clients, or raise tasks.openenv.wait"
                ) from None
            seconds = min(seconds, seconds_left)
        try:
            await asyncio.wait_for(self._session_freed.wait(), seconds)
        except TimeoutError:
            return min(2 * seconds, _LONGEST_PAUSE_SECONDS)
        self._session_freed.clear()
        return _FIRST_PAUSE_SECONDS

    async def release(self, connection: OpenEnvConnection, *, reuse: bool) -> None:
        """End an episode. With `reuse`, its connection is kept for a while in case another one starts."""
        try:
            if reuse and connection.usable:
                timer = asyncio.create_task(asyncio.sleep(IDLE_SECONDS))
                self._idle[connection] = timer
                timer.add_done_callback(lambda _: self._expire(connection, timer))
            else:
                await connection.close()
        finally:
            self._in_use -= 1
            self._announce_room()

    def _announce_room(self) -> None:
        self._full_since = None
        self._session_freed.set()

    def _expire(self, connection: OpenEnvConnection, timer: asyncio.Task[None]) -> None:
        """Close a connection that is still idle. This also runs when the event loop ends and cancels it."""
        if self._idle.get(connection) is timer:
            del self._idle[connection]
            connection.abort()


async def _check_admitted(connection: OpenEnvConnection, remote: Remote) -> None:
    """Send a cheap message, so that a full server raises ServerFull. Any failure closes the connection."""
    try:
        with suppress(MessageRejected):  # The server may have no state yet, but it has let us in.
            await connection.ask("state", None, remote.timeout or SLOW_SECONDS)
    except BaseException:
        await connection.close()
        raise


class ConnectionPools:
    """A `ConnectionPool` for each server of a run."""

    def __init__(self) -> None:
        self._pools: dict[str, ConnectionPool] = {}

    def for_url(self, url: str) -> ConnectionPool:
        """Return a server's pool. Another event loop gets a new pool, since locks belong to one loop."""
        if url not in self._pools or self._pools[url].loop is not asyncio.get_running_loop():
            self._pools[url] = ConnectionPool()
        return self._pools[url]
