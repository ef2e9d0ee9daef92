"""Each client's session with `shellcamp serve`.

A session holds one episode at a time, which is one attempt at a task. The episode is closed however the
client leaves, so that no sandbox is left running.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from shellcamp.bridges.client_episode import ClientEpisode
from shellcamp.bridges.server.catalog import TaskCatalog
from shellcamp.bridges.server.messages import Json, RequestRefused, Reset, State, parse
from shellcamp.bridges.server.served_episode import ServedEpisode
from shellcamp.core.protocols import EnvironmentFactory
from shellcamp.recipe import AgentSettings

logger = logging.getLogger(__name__)
T = TypeVar("T")
_QueuedJob = Callable[[], Awaitable[None]]
_MAX_QUEUED = 8
"""The most messages that a client may send ahead of the answers."""


class SessionPool:
    """The server's open sessions, and what they share."""

    def __init__(
        self,
        catalog: TaskCatalog,
        make: EnvironmentFactory,
        agent: AgentSettings,
        capacity: int,
        idle_seconds: float,
    ) -> None:
        """Make a pool of at most `capacity` sessions.

        `make` makes a task's environment. `agent` holds the agent's settings, whose time limits apply to the
        clients.
        """
        self.catalog = catalog
        self.make = make
        self.agent = agent
        self.capacity = capacity
        self.idle_seconds = idle_seconds
        """A session ends when its client has been silent for this long."""
        self._open: dict[str, ClientSession] = {}
        self._warned: set[str] = set()
        self._stopping = False

    async def create(self) -> "ClientSession":
        """Open a new session, or refuse because the server is full or is stopping."""
        # A session that has ended keeps its place while its episode closes. Wait for that before refusing.
        while len(self._open) >= self.capacity:
            ending = [session.worker for session in self._open.values() if session.end_reason]
            if not ending:
                break
            await asyncio.wait(ending, return_when=asyncio.FIRST_COMPLETED)
        if self._stopping:
            raise RequestRefused("SESSION_ERROR", "The server is stopping.")
        if len(self._open) >= self.capacity:
            message = f"The server is full, with {self.capacity} sessions. Try again later."
            raise RequestRefused(
                "CAPACITY_REACHED", message, active_sessions=self.capacity, max_sessions=self.capacity
            )
        session = ClientSession(self)
        self._open[session.id] = session
        return session

    def find(self, session_id: object) -> "ClientSession":
        """Return the open session that a client names, or refuse."""
        session = self._open.get(session_id) if isinstance(session_id, str) else None
        if session is None or session.end_reason:
            raise RequestRefused("SESSION_ERROR", "There is no such session_id. Its session may have ended.")
        return session

    def forget(self, session: "ClientSession") -> None:
        """Free the place of a session whose worker has finished."""
        self._open.pop(session.id, None)

    def warn_once(self, text: str) -> None:
        """Log a warning, unless some session has logged it before."""
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    async def close(self) -> None:
        """Close all sessions, and refuse new ones."""
        self._stopping = True
        sessions = list(self._open.values())
        await asyncio.gather(*(session.close("The server is stopping.") for session in sessions))


class ClientSession:
    """One client's episodes, played one after another.

    A single asyncio task, the `worker`, does all of a session's work from a queue of jobs. So no two requests
    overlap, and one cancellation ends the session.
    """

    def __init__(self, pool: SessionPool) -> None:
        self.id = secrets.token_urlsafe(16)
        self._pool = pool
        self.attached = False
        """Whether a WebSocket holds the session."""
        self.end_reason = ""
        """Why the session has ended, in words for the client. It is empty until then."""
        self._served: ServedEpisode | None = None
        self._jobs: asyncio.Queue[_QueuedJob] = asyncio.Queue()
        self._queue_slots = asyncio.Semaphore(_MAX_QUEUED)
        self.worker = asyncio.create_task(self._work())
        self.worker.add_done_callback(self._on_worker_done)

    # The worker.

    async def _work(self) -> None:
        """Run jobs until the session ends, and then close its episode."""
        try:
            while not self.end_reason:
                job = await self._next_job()
                if job is None:
                    self.end_after_job(f"The session was idle for {self._pool.idle_seconds:g} s.")
                else:
                    self._queue_slots.release()
                    await job()
        except Exception as error:
            logger.warning("a session failed: %r", error)
        finally:
            self.end_after_job("The session failed. The server's log says why.")
            if self._served:
                await self._served.episode.close()

    def _on_worker_done(self, _: object) -> None:
        self._pool.forget(self)
        self._queue_slots.release()  # This wakes a caller of `submit` that waits for a slot.

    async def _next_job(self) -> _QueuedJob | None:
        """Wait for the next job, or return None once the client has been silent for too long.

        If the episode's time runs out meanwhile, its work is handed in at once. Otherwise a command in the
        background would get more time than the task allows.
        """
        while True:
            idle = self._pool.idle_seconds
            left = self._served.seconds_left if self._served else None
            try:
                async with asyncio.timeout(idle if left is None else min(idle, left)):
                    return await self._jobs.get()
            except TimeoutError:
                if left is None or idle <= left:
                    return None if self._jobs.empty() else self._jobs.get_nowait()
            assert self._served
            await self._served.episode.hand_in()

    # Giving the worker jobs, and ending it.

    async def submit(self, job: _QueuedJob) -> None:
        """Queue a job for the worker, and wait while the queue is full. An ended session drops the job."""
        await self._queue_slots.acquire()
        if self.end_reason:
            self._queue_slots.release()  # This wakes the next caller that waits.
        else:
            self._jobs.put_nowait(job)

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Have the worker do `work`, and return its result. Refuse if the session ends before that."""
        answer: asyncio.Future[T | RequestRefused] = asyncio.get_running_loop().create_future()

        async def job() -> None:
            try:
                answer.set_result(await work())
            except RequestRefused as refusal:
                answer.set_result(refusal)

        await self.submit(job)
        either: list[asyncio.Future[Any]] = [answer, self.worker]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise RequestRefused("SESSION_ERROR", self.end_reason)
        result = answer.result()
        if isinstance(result, RequestRefused):
            raise result
        return result

    def end_after_job(self, reason: str) -> None:
        """End the session from within its worker, which needs no cancelling. The first reason is kept."""
        self.end_reason = self.end_reason or reason

    def end(self, reason: str) -> None:
        """End the session now, and cancel the job that is running."""
        if not self.end_reason:
            self.end_reason = reason
            self.worker.cancel()

    async def close(self, reason: str = "The session was closed.") -> None:
        """End the session, and wait until its episode is closed."""
        self.end(reason)
        await asyncio.wait([self.worker])

    # The episode, which only jobs may touch.

    async def reset(self, data: object) -> Json:
        """Close any episode, start one of the task that `data` chooses, and return the first observation."""
        pool = self._pool
        reset = parse(Reset, data)
        task = pool.catalog.choose(reset)
        if self._served:
            await self._served.episode.close()
        self._served = served = ServedEpisode(ClientEpisode(task, pool.make, pool.agent), reset.episode_id)
        try:
            reply = await served.start()
        except RequestRefused:
            self._served = None
            raise
        for warning in served.episode.environment.warnings:
            pool.warn_once(warning)
        return reply

    @property
    def started(self) -> bool:
        """Whether the session has an episode."""
        return self._served is not None

    @property
    def served(self) -> ServedEpisode:
        """The session's episode. Without one, the client's request is refused."""
        if self._served is None:
            raise RequestRefused("EXECUTION_ERROR", "There is no episode yet; send reset first.")
        return self._served

    @property
    def state(self) -> Json:
        """The answer to a client's message `state`, which asks for the progress of its episode."""
        return (self._served.state if self._served else State()).model_dump()
