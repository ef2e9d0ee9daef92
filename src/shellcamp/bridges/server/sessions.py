"""Each client's place on the server: one episode at a time, closed however the client leaves."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from shellcamp.bridges.client_episode import ClientEpisode
from shellcamp.bridges.server.catalog import Catalog
from shellcamp.bridges.server.messages import Json, Refusal, Reset, State, parse
from shellcamp.bridges.server.served_episode import Player
from shellcamp.core.protocols import EnvironmentFactory
from shellcamp.recipe import AgentSettings

logger = logging.getLogger(__name__)
T = TypeVar("T")
_WAITING = 8
"""Messages that a client may send ahead."""


class Sessions:
    def __init__(
        self, catalog: Catalog, make: EnvironmentFactory, agent: AgentSettings, most: int, idle_seconds: float
    ) -> None:
        self.catalog, self.make, self.agent = catalog, make, agent
        self.most, self.idle_seconds = most, idle_seconds
        self._open: dict[str, Session] = {}
        self._warned: set[str] = set()
        self._stopping = False

    async def create(self) -> "Session":
        # A client that has just left must not keep the next one out.
        while len(self._open) >= self.most and (ending := [s.life for s in self._open.values() if s.ended]):
            await asyncio.wait(ending, return_when=asyncio.FIRST_COMPLETED)
        if self._stopping:
            raise Refusal("SESSION_ERROR", "The server is stopping.")
        if len(self._open) >= self.most:
            message = f"The server is full, with {self.most} sessions. Try again later."
            raise Refusal("CAPACITY_REACHED", message, active_sessions=self.most, max_sessions=self.most)
        session = Session(self)
        self._open[session.id] = session
        return session

    def find(self, session_id: object) -> "Session":
        if (
            not isinstance(session_id, str)
            or (session := self._open.get(session_id)) is None
            or session.ended
        ):
            raise Refusal("SESSION_ERROR", "There is no such session_id. Its session may have ended.")
        return session

    def forget(self, session: "Session") -> None:
        self._open.pop(session.id, None)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    async def close(self) -> None:
        self._stopping = True
        await asyncio.gather(*(each.close("The server is stopping.") for each in list(self._open.values())))


class Session:
    """All its work is done by one task, `life`, so that nothing overlaps and one cancellation ends it."""

    def __init__(self, sessions: Sessions) -> None:
        self.id, self._sessions = secrets.token_urlsafe(16), sessions
        self.attached = False
        self.ended = ""
        """Why, once it has."""
        self._player: Player | None = None
        self._jobs: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._room = asyncio.Semaphore(_WAITING)
        self.life = asyncio.create_task(self._live())
        self.life.add_done_callback(self._ended)

    async def _live(self) -> None:
        try:
            while not self.ended and (job := await self._next()):
                self._room.release()
                await job()
            self.ended = self.ended or f"The session was idle for {self._sessions.idle_seconds:g} s."
        except Exception as error:
            logger.warning("a session failed: %r", error)
        finally:
            self.ended = self.ended or "The session failed. The server's log says why."
            if self._player:
                await self._player.episode.close()

    def _ended(self, _: object) -> None:
        self._sessions.forget(self)
        self._room.release()

    async def _next(self) -> Callable[[], Awaitable[None]] | None:
        """None after too long a silence."""
        until = time.monotonic() + self._sessions.idle_seconds
        while True:
            idle, left = until - time.monotonic(), self._player.seconds_left if self._player else None
            try:
                async with asyncio.timeout(idle if left is None else min(idle, left)):
                    return await self._jobs.get()
            except TimeoutError:
                if left is None or idle <= left:
                    return None if self._jobs.empty() else self._jobs.get_nowait()
            assert self._player
            await self._player.episode.hand_in()  # Now, or what runs in the background would get more time.
            until = time.monotonic() + self._sessions.idle_seconds

    async def submit(self, job: Callable[[], Awaitable[None]]) -> None:
        await self._room.acquire()
        if self.ended:
            self._room.release()  # For the next that waits.
        else:
            self._jobs.put_nowait(job)

    async def do(self, work: Callable[[], Awaitable[T]]) -> T:
        answer: asyncio.Future[T | Refusal] = asyncio.get_running_loop().create_future()

        async def job() -> None:
            try:
                answer.set_result(await work())
            except Refusal as refusal:
                answer.set_result(refusal)

        await self.submit(job)
        either: list[asyncio.Future[Any]] = [answer, self.life]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if isinstance(
            result := answer.result() if answer.done() else Refusal("SESSION_ERROR", self.ended), Refusal
        ):
            raise result
        return result

    def end(self, reason: str) -> None:
        if not self.ended:
            self.ended = reason
            self.life.cancel()

    async def close(self, reason: str = "The session was closed.") -> None:
        self.end(reason)
        await asyncio.wait([self.life])

    async def reset(self, data: object) -> Json:
        sessions, reset = self._sessions, parse(Reset, data)
        task = sessions.catalog.choose(reset)
        if self._player:
            await self._player.episode.close()
        self._player = player = Player(ClientEpisode(task, sessions.make, sessions.agent), reset.episode_id)
        try:
            reply = await player.start()
        except Refusal:
            self._player = None
            raise
        for warning in player.episode.environment.warnings:
            sessions.warn(warning)
        return reply

    @property
    def started(self) -> bool:
        return self._player is not None

    @property
    def player(self) -> Player:
        if self._player is None:
            raise Refusal("EXECUTION_ERROR", "There is no episode yet; send reset first.")
        return self._player

    @property
    def state(self) -> Json:
        return (self._player.state if self._player else State()).model_dump()
