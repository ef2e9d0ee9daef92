"""Keep several vLLM servers alive, and on one set of weights.

A server is *serving* once the current weights are installed on it, and only then does it get requests.
Whoever sees it fail reports it as *lost*. Its supervisor task then restarts it, or waits for a user's server
to come back, and installs the latest weights again. A server that keeps failing is given up.

A server is either *ours*, which means that we started it, or the *user's*, from `vllm.urls`. Its
*incarnation* is a count that rises each time it is lost.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shellcamp.core import clock
from shellcamp.core.errors import ModelError, ShellcampError
from shellcamp.vllm.server import POLL_SECONDS, ConnectionFailed, VllmServer

logger = logging.getLogger(__name__)

LABEL_PREFIX = "shellcamp-"
"""The start of each update's label. It shows that a server holds the weights of a training run."""
_MOST_RESTARTS = 3
"""How often one server is restored before it is given up."""
_STABLE_SECONDS = 3600
"""The time in service that clears a server's count of failures."""


@dataclass(eq=False)
class WeightUpdate:
    """One set of weights for the servers, with the function that installs it."""

    version: int
    """The policy version. Its numbers repeat, as when a new stage starts from 0."""
    install: Callable[["WeightUpdate", Sequence[VllmServer]], Awaitable[None]]
    """Puts the weights on some servers. It runs under the fleet's lock, and calls them through `run_on`."""
    adapter: bool = False
    """Whether the weights are an adapter, which is served beside earlier ones under its label."""
    in_place: bool = False
    """Whether the weights replace the server's whole model, under the requests in flight."""
    folder: Path | None = None
    """Where the files are, for as long as there are any."""
    label: str = field(default_factory=lambda: LABEL_PREFIX + secrets.token_hex(8))
    """A name that never repeats, unlike the version. It names the adapter and salts the prefix cache."""
    in_flight: int = 0
    """The number of unfinished requests that started on these weights."""

    def model_name(self, server: VllmServer) -> str:
        """Return the model that a request to this server must name in order to get these weights."""
        return self.label if self.adapter else server.model


class Fleet:
    """The servers of a run or an evaluation, and the weights that each of them has."""

    def __init__(self, servers: Sequence[VllmServer]) -> None:
        self.servers = servers
        self.lock = asyncio.Lock()
        """It is held while the weights change, or while a shared GPU changes hands."""
        self.serving: dict[VllmServer, WeightUpdate] = {}
        """The servers that may be asked, with their weights. The others are down, or not yet up to date."""
        self.history: list[WeightUpdate] = []
        """All updates so far, with the current one last."""
        self.updating = False
        """Whether whole weights are being replaced, so that new requests must wait."""
        self.deadlines: list[asyncio.Timeout | None] = []
        """The time limits of the agents whose requests are in flight."""
        self.shares_gpu = False
        """Whether the servers take turns on their GPUs with the learner."""
        self.fault: ShellcampError | None = None
        """An error that no restart would mend. Once it is set, every request and update fails."""
        self.given_up: dict[VllmServer, str] = {}
        """The servers that are not worth waiting for, each with the reason."""
        self.restarts = 0
        self._before_waking: Callable[[], Awaitable[None]] | None = None
        self._changed = asyncio.Event()
        self._supervisors: list[asyncio.Task[None]] = []

    # Starting and ending.

    async def start(self) -> None:
        """Start our own servers, or check that the user's servers answer. None serves before `publish`."""

        async def start_or_reach(server: VllmServer) -> None:
            if server.launch:
                await server.start()
            else:
                await server.call("/health")

        starts = [asyncio.create_task(start_or_reach(server)) for server in self.servers]
        try:
            await asyncio.gather(*starts)
        finally:
            await _cancel(starts)

    async def leave(self) -> None:
        """Stop supervising the servers. If they are the user's, make sure that they are not left asleep."""
        await _cancel(self._supervisors)
        if not self.servers[0].launch:
            with suppress(ShellcampError):
                await self.wake()

    async def close(self) -> None:
        """End our own servers, and close all connections."""
        await asyncio.gather(*(server.close() for server in self.servers))

    # Calling the servers.

    async def changed(self) -> None:
        """Wait until a server comes or goes, an update ends, or the servers wake."""
        await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def lose(self, server: VllmServer, incarnation: int, reason: object) -> None:
        """Take a server out of use until its supervisor has restored it. `reason` is logged.

        `incarnation` is the value that the server had when the failed call began. If that has risen since,
        the failure is already known, and nothing happens.
        """
        if server.incarnation == incarnation:
            logger.warning("a server is out of use until it has the current weights: %s", reason)
            server.incarnation += 1
            self.serving.pop(server, None)
            self._notify()

    async def run_on(
        self, servers: Iterable[VllmServer], work: Callable[[VllmServer], Awaitable[Any]]
    ) -> list[VllmServer]:
        """Do `work` on all these servers at once, and return those on which it succeeded.

        A server that dies meanwhile is lost and left out. The error of a server that is alive is raised.
        """

        async def attempt(server: VllmServer) -> bool:
            incarnation = server.incarnation
            try:
                await work(server)
            except ModelError as error:
                may_be_alive = server.incarnation == incarnation and not isinstance(error, ConnectionFailed)
                if may_be_alive and await server.healthy():
                    raise
                self.lose(server, incarnation, error)
            return server.incarnation == incarnation

        servers = list(servers)
        results = await asyncio.gather(*map(attempt, servers), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return [server for server, succeeded in zip(servers, results, strict=True) if succeeded]

    def _live_servers(self) -> list[VllmServer]:
        """Return the serving servers, or, before the first update, all that have not been lost."""
        if self._supervisors:
            return list(self.serving)
        return [server for server in self.servers if server.incarnation == 0]

    # Changing the weights.

    async def publish(self, weights: WeightUpdate) -> None:
        """Install weights on all live servers, so no new request gets others. The caller has the lock."""
        if self.fault:
            raise self.fault
        await self.wake()
        self.history.append(weights)
        self.updating = weights.in_place
        try:
            with ExitStack() as stopped_clocks:
                if weights.in_place:  # The servers pause, which must cost the agents no time.
                    for deadline in self.deadlines:
                        if deadline:
                            stopped_clocks.enter_context(clock.stopped(deadline))
                await self._install_latest(self._live_servers())
        finally:
            self.updating = False
            self._notify()
        if not self._supervisors:
            self._supervisors = [asyncio.create_task(self._supervise(server)) for server in self.servers]

    async def _install_latest(self, servers: list[VllmServer]) -> None:
        """Install the current weights, and put each server into service that was not lost meanwhile."""
        weights = self.history[-1]
        incarnations = {server: server.incarnation for server in servers}
        try:
            await weights.install(weights, servers)
        except ShellcampError as error:
            self.fault = error
            raise
        self.serving |= {server: weights for server in servers if server.incarnation == incarnations[server]}

    # Sharing a GPU.

    @property
    def asleep(self) -> bool:
        """Whether the servers have left their GPUs, or are about to."""
        return self._before_waking is not None

    async def sleep(self, before_waking: Callable[[], Awaitable[None]]) -> None:
        """Let the requests in flight finish, and then free the servers' GPUs. The caller has the lock.

        `before_waking` is called when the servers need their GPUs again.
        """
        self._before_waking = before_waking
        while any(weights.in_flight for weights in self.history):
            await asyncio.sleep(0.01)
        await self.run_on(self._live_servers(), lambda server: server.call("/sleep?level=1", {}))

    async def wake(self) -> None:
        """Bring the servers back onto their GPUs, if they are asleep. The caller has the lock."""
        if self._before_waking:
            await self._before_waking()
            await self.run_on(self._live_servers(), lambda server: server.call("/wake_up", {}))
            self._before_waking = None
            self._notify()

    # Supervising one server.

    async def _supervise(self, server: VllmServer) -> None:
        """Restore a server whenever it is lost, until it has failed too often."""
        failures = 0
        while not self.fault:
            seconds_in_service = await self._watch(server)
            if seconds_in_service > _STABLE_SECONDS:
                failures = 0
            failures += 1
            if failures > _MOST_RESTARTS:
                self.given_up[server] = f"vLLM at {server.url} failed {failures} times.{server.log_excerpt()}"
                logger.warning("%s", self.given_up[server])
                await server.stop()
                break
            self.restarts += 1
            try:
                await self._restore(server)
            except ShellcampError as error:
                logger.warning("%s", error)
            except Exception as error:  # Nobody awaits this task, and requests would wait for ever.
                self.fault = ShellcampError(f"vLLM at {server.url} could not be restored: {error!r}")
            self._notify()
        self._notify()

    async def _watch(self, server: VllmServer) -> float:
        """Check a server's health until it is lost, and return for how many seconds it served."""
        since = time.monotonic()
        while server in self.serving:
            incarnation = server.incarnation
            if not await server.healthy():
                self.lose(server, incarnation, f"vLLM at {server.url} does not answer")
            await asyncio.sleep(POLL_SECONDS)
        return time.monotonic() - since

    async def _restore(self, server: VllmServer) -> None:
        """Restart a server of ours or wait for a user's, and install the current weights on it."""
        if not server.launch:
            await self._wait_for_return(server)
        elif not self.shares_gpu:
            await server.start()
        async with self.lock:
            await self.wake()
            if server.launch and self.shares_gpu:  # It can start only once the learner has left the GPU.
                await server.start()
            await self._install_latest([server])

    async def _wait_for_return(self, server: VllmServer) -> None:
        """Wait until a user's server answers again. After its timeout, requests no longer wait for it."""
        deadline = time.monotonic() + server.timeout
        while not await server.healthy():
            if time.monotonic() > deadline and server not in self.given_up:
                self.given_up[server] = f"vLLM at {server.url} has not come back within model.timeout"
                self._notify()
            await asyncio.sleep(POLL_SECONDS)
        self.given_up.pop(server, None)


async def _cancel(tasks: Sequence["asyncio.Task[None]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
