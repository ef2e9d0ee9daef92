"""Keep several servers alive, and on one set of weights."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shellcamp.core.clock import stopped
from shellcamp.core.errors import ModelError, ShellcampError
from shellcamp.vllm.server import POLL_SECONDS, Cut, VllmServer

logger = logging.getLogger(__name__)
RESTARTS = 3
"""Of one server. An hour of service clears its count."""
LABEL = "shellcamp-"


@dataclass(eq=False)
class WeightUpdate:
    """One update. Version numbers repeat, so the label alone names an adapter or salts a cache."""

    version: int
    install: Callable[["WeightUpdate", Sequence[VllmServer]], Awaitable[None]]
    """Runs under the fleet's lock, and reports a server that fails with `Fleet.each`."""
    adapter: bool = False
    in_place: bool = False
    """It replaces the server's whole model, under the requests in flight."""
    folder: Path | None = None
    label: str = field(default_factory=lambda: LABEL + secrets.token_hex(8))
    users: int = 0

    def name(self, server: VllmServer) -> str:
        return self.label if self.adapter else server.model


class Fleet:
    def __init__(self, servers: Sequence[VllmServer]) -> None:
        self.servers = servers
        self.lock = asyncio.Lock()
        """Held while weights, or the use of a shared GPU, change."""
        self.serving: dict[VllmServer, WeightUpdate] = {}
        """Only these may be asked. The others are down, or not yet up to date."""
        self.history: list[WeightUpdate] = []
        self.updating = False
        self.clocks: list[asyncio.Timeout | None] = []
        """Of the agents whose requests are in flight."""
        self.before_waking: Callable[[], Awaitable[None]] | None = None
        """Set while the servers sleep."""
        self.shared = False
        self.fault: ShellcampError | None = None
        self.absent: dict[VllmServer, str] = {}
        """Not worth waiting for, and why."""
        self.restarts = 0
        self._changed = asyncio.Event()
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        async def reach(server: VllmServer) -> None:
            await (server.start() if server.launch else server.call("/health"))

        starts = [asyncio.create_task(reach(server)) for server in self.servers]
        try:
            await asyncio.gather(*starts)
        finally:
            await _cancel(starts)

    async def leave(self) -> None:
        """Stop looking after them. Those that are not ours must not be left asleep."""
        await _cancel(self._keepers)
        if not self.servers[0].launch:
            with suppress(ShellcampError):
                await self.wake()

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self.servers))

    async def changed(self) -> None:
        await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def lose(self, server: VllmServer, life: int, reason: object) -> None:
        """`life` is the server's when the trouble began, so that late news of an old death does no harm."""
        if server.life == life:
            logger.warning("a server is out of use until it has the current weights: %s", reason)
            server.life += 1
            self.serving.pop(server, None)
            self._notify()

    async def each(
        self, servers: Iterable[VllmServer], work: Callable[[VllmServer], Awaitable[Any]]
    ) -> list[VllmServer]:
        """Returns those that did it. One that died is lost; a refusal by a living one is raised."""

        async def attempt(server: VllmServer) -> bool:
            life = server.life
            try:
                await work(server)
            except ModelError as error:
                if server.life == life and not isinstance(error, Cut) and await server.healthy():
                    raise
                self.lose(server, life, error)
            return server.life == life

        servers = list(servers)
        results = await asyncio.gather(*map(attempt, servers), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return [server for server, done in zip(servers, results, strict=True) if done]

    async def publish(self, weights: WeightUpdate) -> None:
        """Under the lock. Afterwards no new request gets other weights."""
        if self.fault:
            raise self.fault
        await self.wake()
        self.history.append(weights)
        self.updating = weights.in_place
        try:
            with ExitStack() as paused:
                for clock in filter(None, self.clocks if weights.in_place else ()):
                    paused.enter_context(stopped(clock))
                await self._install(self._up())
        finally:
            self.updating = False
            self._notify()
        self._keepers = self._keepers or [asyncio.create_task(self._keep(each)) for each in self.servers]

    def _up(self) -> list[VllmServer]:
        return list(self.serving) if self._keepers else [each for each in self.servers if not each.life]

    async def _install(self, servers: list[VllmServer]) -> None:
        weights, lives = self.history[-1], {server: server.life for server in servers}
        try:
            await weights.install(weights, servers)
        except ShellcampError as error:
            self.fault = error
            raise
        self.serving |= {server: weights for server in servers if server.life == lives[server]}

    async def sleep(self, before_waking: Callable[[], Awaitable[None]]) -> None:
        """Under the lock. Requests in flight finish first."""
        self.before_waking = before_waking
        while any(weights.users for weights in self.history):
            await asyncio.sleep(0.01)
        await self.each(self._up(), lambda server: server.call("/sleep?level=1", {}))

    async def wake(self) -> None:
        """Under the lock."""
        if self.before_waking:
            await self.before_waking()
            await self.each(self._up(), lambda server: server.call("/wake_up", {}))
            self.before_waking = None
            self._notify()

    async def _keep(self, server: VllmServer) -> None:
        failures = 0
        while not self.fault:
            failures = (0 if await self._watch(server) > 3600 else failures) + 1
            if failures > RESTARTS:
                self.absent[server] = f"vLLM at {server.url} failed {failures} times.{server.last_words()}"
                logger.warning("%s", self.absent[server])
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
        """Until it is lost. Returns how long it served."""
        since = time.monotonic()
        while server in self.serving:
            life = server.life
            if not await server.healthy():
                self.lose(server, life, f"vLLM at {server.url} does not answer")
            await asyncio.sleep(POLL_SECONDS)
        return time.monotonic() - since

    async def _restore(self, server: VllmServer) -> None:
        if not server.launch:
            await self._await_return(server)
        elif not self.shared:
            await server.start()
        async with self.lock:
            await self.wake()
            if server.launch and self.shared:  # It needs the GPU to itself to start.
                await server.start()
            await self._install([server])

    async def _await_return(self, server: VllmServer) -> None:
        deadline = time.monotonic() + server.timeout
        while not await server.healthy():
            if time.monotonic() > deadline and server not in self.absent:
                self.absent[server] = f"vLLM at {server.url} has not come back within model.timeout"
                self._notify()
            await asyncio.sleep(POLL_SECONDS)
        self.absent.pop(server, None)


async def _cancel(tasks: Sequence["asyncio.Task[None]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
