"""Sample from a fleet of vLLM servers (see `fleet.py`).

All turns of a rollout are pinned to one server, whose prefix cache then holds the rollout's history. A
request that never reached its server goes to another. Time in which no server can be asked does not count
against the agent's time limit.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from shellcamp.core import clock
from shellcamp.core.errors import ModelError
from shellcamp.core.records import Sample
from shellcamp.recipe import SamplingSettings
from shellcamp.vllm.completions import complete, sampled_tokens, score_prompt
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.server import ConnectionFailed, Refused, Unreachable, VllmServer
from shellcamp.vllm.updates import weight_label

_MOST_PINS = 1 << 16
"""The most rollouts whose server is remembered.

The sampler is not told when a rollout ends, so beyond this number it forgets the least recently used.
"""
_SILENT_SECONDS = 30
"""How long a server may take over a health check before it counts as dead, once an agent's time is up."""
_SCORED_PER_SERVER = 8
"""The most sequences that wait to be scored on one server, so that none times out in its queue."""
_SCORING_RETRIES = 2

T = TypeVar("T")


class _WeightsLost(ModelError):
    """The server has restarted unnoticed, and lacks the weights that it was given."""


class VllmSampler:
    """A `Sampler` that sends each request to the server that its rollout is pinned to."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._pins: dict[int, VllmServer] = {}
        """Each rollout's server, with the most recently used pin last."""
        self._in_flight: Counter[VllmServer] = Counter()
        self._pins_given: Counter[VllmServer] = Counter()
        self._scoring = asyncio.Semaphore(_SCORED_PER_SERVER * len(fleet.servers))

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
        """Sample from a server. Cancelling the call closes its connection, and vLLM aborts the request.

        `rollout` identifies the rollout, so that all its turns go to one server. Sampling ends at a token id
        in `stop`. `enough`, the caller's test for an early end, is not used here.
        """
        ask = partial(self._ask, prompt=prompt, settings=settings, stop=stop, seed=seed)
        return await self._on_a_server(rollout, ask)

    async def score(self, ids: Sequence[int]) -> tuple[float, ...]:
        """Return the log-prob of each token after the first, at temperature 1."""

        async def ask(server: VllmServer, weights: WeightUpdate) -> tuple[float, ...]:
            return await score_prompt(server, weights.model_name(server), ids, weights.label)

        async with self._scoring:
            for _ in range(_SCORING_RETRIES):  # No rollout's retry covers a server that dies under this.
                with suppress(ConnectionFailed):
                    return await self._on_a_server(hash(tuple(ids)), ask)
            return await self._on_a_server(hash(tuple(ids)), ask)

    async def _on_a_server(self, rollout: int, ask: Callable[[VllmServer, WeightUpdate], Awaitable[T]]) -> T:
        """Make a request on the rollout's server, or on another if that one cannot take it."""
        fleet = self._fleet
        while True:  # This ends, since a server that is lost too often is given up.
            server = await self._server_for(rollout)
            weights = fleet.serving[server]
            incarnation = server.incarnation
            deadline = clock.current()
            weights.in_flight += 1
            self._in_flight[server] += 1
            fleet.deadlines.append(deadline)
            try:
                return await ask(server, weights)
            except (Unreachable, _WeightsLost) as error:
                fleet.lose(server, incarnation, error)
            except ModelError as error:
                # Without this check, the rollout's retries could all go to the same dead engine.
                with clock.stopped():
                    if not await server.healthy():
                        fleet.lose(server, incarnation, error)
                raise
            except asyncio.CancelledError:
                if deadline and deadline.expired():
                    await self._check_not_silent(server, incarnation)
                raise
            finally:
                weights.in_flight -= 1
                self._in_flight[server] -= 1
                fleet.deadlines.remove(deadline)

    async def _check_not_silent(self, server: VllmServer, incarnation: int) -> None:
        """Raise an error if the agent's time ran out on a dead server, since that must not be graded."""
        if server.incarnation != incarnation or not await server.healthy(_SILENT_SECONDS):
            error = ModelError(f"the agent's time ran out while vLLM at {server.url} did not answer")
            self._fleet.lose(server, incarnation, error)
            raise error

    async def _server_for(self, rollout: int) -> VllmServer:
        """Wait until the fleet can be asked, and return the rollout's server, or else the least busy one."""
        fleet = self._fleet
        while fleet.fault or fleet.updating or fleet.asleep or not fleet.serving:
            if fleet.fault:
                raise ModelError(str(fleet.fault))
            if len(fleet.given_up) == len(fleet.servers):
                raise ModelError(fleet.given_up[fleet.servers[0]])
            with clock.stopped():
                if fleet.asleep:
                    await asyncio.shield(self._wake())
                else:
                    await fleet.changed()
        server = self._pins.pop(rollout, None)
        if server is None or server not in fleet.serving:
            server = min(
                fleet.serving, key=lambda server: (self._in_flight[server], self._pins_given[server])
            )
            self._pins_given[server] += 1
        self._pins[rollout] = server
        if len(self._pins) > _MOST_PINS:
            stalest = next(iter(self._pins))
            del self._pins[stalest]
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
        """Make one request, and work out which policy versions drew its tokens."""
        history = self._fleet.history
        latest_at_start = len(history) - 1
        incarnation = server.incarnation
        try:
            model = weights.model_name(server)
            choice = await complete(server, model, prompt, settings, salt=weights.label, stop=stop, seed=seed)
        except Refused as error:
            if error.status == 404:  # The server does not know the adapter.
                raise _WeightsLost(str(error)) from None
            raise error from None
        ids, logprobs = sampled_tokens(server, choice)
        if not weights.in_place:  # An adapter stays with its request to the end.
            return Sample(ids=ids, logprobs=logprobs, versions=(weights.version, weights.version))
        # Whole weights may have changed under the request. Each span names the label that drew its tokens.
        spans = choice.get("weight_versions")
        labels = [span["version"] for span in spans] if spans else [await weight_label(server)]
        version_of = {update.label: update.version for update in history[latest_at_start:]}
        if not set(labels) <= version_of.keys() or server.incarnation != incarnation:
            raise _WeightsLost(f"vLLM at {server.url} has restarted, and lost its weights")
        versions, switches = _versions_and_switches(weights.version, version_of, spans)
        return Sample(ids=ids, logprobs=logprobs, versions=versions, switches=switches)


def _versions_and_switches(
    version_at_start: int, version_of: dict[str, int], spans: list[dict[str, Any]] | None
) -> tuple[tuple[int, int], tuple[tuple[int, int], ...]]:
    """Return a `Sample`'s `versions` and `switches`: (oldest, newest), and each (token index, new version).

    `version_of` maps the label of each set of weights in use since the request began to its policy version.
    `spans` is the server's list of `{"version": label, "start": token index}`, if it gave one.
    """
    if not spans:  # The server cannot tell when the weights changed, so only the oldest version is certain.
        oldest = min(version_of.values())
        return (oldest, oldest), ()
    # The version at the start may have filled the cache, even if it drew no token.
    took_part = [version_at_start, *(version_of[span["version"]] for span in spans)]
    version = min(took_part)
    switches = []
    for span in spans:
        if version_of[span["version"]] != version:
            version = version_of[span["version"]]
            switches.append((span["start"], version))
    return (min(took_part), max(took_part)), tuple(switches)
