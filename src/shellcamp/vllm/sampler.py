"""Ids in, ids and log-probs out, from whichever server a rollout is pinned to."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from shellcamp.core.clock import current, stopped
from shellcamp.core.errors import ModelError
from shellcamp.core.records import Sample
from shellcamp.recipe import SamplingSettings
from shellcamp.vllm.completions import complete, drawn
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.server import Refused, Unreached, VllmServer
from shellcamp.vllm.updates import weight_label

_PINS = 1 << 16  # Nothing tells of a rollout's end, so the least recent pin is dropped.
_SILENT_SECONDS = 30


class _Forgot(ModelError):
    """The server has restarted unnoticed, and lacks its weights."""


class VllmSampler:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._pins: dict[int, VllmServer] = {}
        self._busy: Counter[VllmServer] = Counter()
        self._pinned: Counter[VllmServer] = Counter()

    async def sample(
        self,
        prompt: Sequence[int],
        settings: SamplingSettings,
        *,
        stop: Sequence[int],
        seed: int,
        rollout: int = 0,
        enough: Callable[[Sequence[int]], bool] | None = None,
    ) -> Sample:
        """Cancelling it closes the connection, at which vLLM aborts the request."""
        fleet = self._fleet
        while True:  # Each round loses a server, which can happen only so often.
            server = await self._server_for(rollout)
            weights, life = fleet.serving[server], server.life
            weights.users += 1
            self._busy[server] += 1
            fleet.clocks.append(clock := current())
            try:
                return await self._ask(server, weights, prompt, settings, stop, seed)
            except (Unreached, _Forgot) as error:
                fleet.lose(server, life, error)
            except ModelError as error:
                # Or the rollout's retries would all go to the same dead engine.
                with stopped():
                    if not await server.healthy():
                        fleet.lose(server, life, error)
                raise
            except asyncio.CancelledError:
                if clock and clock.expired():
                    await self._check_not_silent(server, life)
                raise
            finally:
                weights.users -= 1
                self._busy[server] -= 1
                fleet.clocks.remove(clock)

    async def _check_not_silent(self, server: VllmServer, life: int) -> None:
        """For when the agent's time is up: time lost to a dead server must not be graded."""
        if server.life != life or not await server.healthy(_SILENT_SECONDS):
            error = ModelError(f"the agent's time ran out while vLLM at {server.url} did not answer")
            self._fleet.lose(server, life, error)
            raise error

    async def _server_for(self, rollout: int) -> VllmServer:
        fleet = self._fleet
        while fleet.fault or fleet.updating or fleet.before_waking or not fleet.serving:
            if fleet.fault:
                raise ModelError(str(fleet.fault))
            if len(fleet.absent) == len(fleet.servers):
                raise ModelError(fleet.absent[fleet.servers[0]])
            with stopped():
                await (asyncio.shield(self._wake()) if fleet.before_waking else fleet.changed())
        server = self._pins.pop(rollout, None)
        if server is None or server not in fleet.serving:
            server = min(fleet.serving, key=lambda each: (self._busy[each], self._pinned[each]))
            self._pinned[server] += 1
        self._pins[rollout] = server
        if len(self._pins) > _PINS:
            del self._pins[next(iter(self._pins))]
        return server

    async def _wake(self) -> None:
        async with self._fleet.lock:
            await self._fleet.wake()

    async def _ask(
        self,
        server: VllmServer,
        weights: WeightUpdate,
        prompt: Sequence[int],
        settings: SamplingSettings,
        stop: Sequence[int],
        seed: int,
    ) -> Sample:
        history, life = self._fleet.history, server.life
        first = len(history) - 1
        try:
            name = weights.name(server)
            choice = await complete(server, name, prompt, settings, salt=weights.label, stop=stop, seed=seed)
        except Refused as error:
            raise _Forgot(str(error)) if error.status == 404 else error from None
        ids, logprobs = drawn(server, choice)
        if not weights.in_place:  # An adapter stays with its request to the end.
            return Sample(ids=ids, logprobs=logprobs, versions=(weights.version, weights.version))
        spans = choice.get("weight_versions")
        labels = [span["version"] for span in spans] if spans else [await weight_label(server)]
        since = {each.label: each.version for each in history[first:]}
        if not set(labels) <= since.keys() or server.life != life:
            raise _Forgot(f"vLLM at {server.url} has restarted, and lost its weights")
        versions, switches = _versions(weights.version, since, spans)
        return Sample(ids=ids, logprobs=logprobs, versions=versions, switches=switches)


def _versions(
    sent: int, since: dict[str, int], spans: list[dict[str, Any]] | None
) -> tuple[tuple[int, int], tuple[tuple[int, int], ...]]:
    if not spans:  # The server cannot tell when the weights changed, so only the oldest is certain.
        return (min(since.values()),) * 2, ()
    took_part = [sent, *(since[span["version"]] for span in spans)]  # `sent` may have filled the cache.
    version, switches = min(took_part), []
    for span in spans:
        if since[span["version"]] != version:
            version = since[span["version"]]
            switches.append((span["start"], version))
    return (min(took_part), max(took_part)), tuple(switches)
