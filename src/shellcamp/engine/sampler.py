"""The local sampler, which batches continuously: requests join and leave one running batch between tokens.

Unlike an inference server, it has no weights of its own. It follows the network that a learner in the same
process trains. The weights may change in the middle of a request, which then records the policy version that
drew each token.

Two threads take part. The event loop queues requests and receives their results. The compute thread admits
them, steps the decoder and draws the tokens, and it alone touches the running requests and the decoder.

A policy version is the number of optimizer steps behind the weights. A step here is one forward pass.
"""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shellcamp.core import clock
from shellcamp.core.errors import ModelError
from shellcamp.core.records import Sample
from shellcamp.engine.attention import without_cudnn
from shellcamp.engine.decoders import Decoder, FlatDecoder, TreeDecoder
from shellcamp.engine.drawing import draw
from shellcamp.engine.loading import LocalModel, Use, load_model, takes_trees
from shellcamp.engine.memory import IDLE_CACHE_BYTES, cache_bytes_per_token, default_cache_tokens
from shellcamp.engine.threads import compute, other_work_is_waiting, sharing_cores
from shellcamp.models.tokens import TokenResponder
from shellcamp.recipe import ModelSettings, SamplingSettings

_TOKENS_PER_STOP_CHECK = 4


@dataclass(eq=False)
class _SamplingRequest:
    """One call of `LocalSampler.sample`, with the tokens that have been drawn for it so far."""

    prompt: Sequence[int]
    settings: SamplingSettings
    stop: Sequence[int]
    rng: random.Random
    result: "asyncio.Future[Sample]"
    enough: Callable[[Sequence[int]], bool] | None = None
    """The caller's test of whether the sampled ids may end here, before any stop token."""
    has_enough: bool = False
    sequence: Any = None
    """The decoder's handle for this request, once it has been admitted."""
    versions: dict[int, int] = field(default_factory=dict)
    """Each policy version that took part, with the index of its first token."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def to_sample(self) -> Sample:
        versions = list(self.versions)
        return Sample(
            ids=tuple(self.ids),
            logprobs=tuple(self.logprobs),
            versions=(versions[0], versions[-1]),
            switches=tuple((self.versions[version], version) for version in versions[1:]),
        )

    def ask_if_enough(self) -> None:
        """Every few tokens, have the event loop call `enough`. Sampling goes on meanwhile.

        The test may need the tokenizer, which only the loop's thread uses.
        """

        def ask() -> None:
            if self.enough and not self.has_enough:
                self.has_enough = self.enough(self.ids.copy())

        if self.enough and len(self.ids) % _TOKENS_PER_STOP_CHECK == 0 and not self.result.done():
            self.result.get_loop().call_soon_threadsafe(ask)

    def finish(self, outcome: Sample | Exception) -> None:
        """Hand the outcome to the caller, unless the caller has given up. Any thread may call this."""

        def deliver() -> None:
            if self.result.done():
                return
            if isinstance(outcome, Sample):
                self.result.set_result(outcome)
            else:
                self.result.set_exception(outcome)

        if not self.result.done():
            self.result.get_loop().call_soon_threadsafe(deliver)


class LocalSampler:
    """A `Sampler` on a network in this process, with a cache of `capacity` tokens.

    Finished requests fill the cache only up to `idle_capacity` tokens, if that is given. For `is_mapped`,
    see `LocalModel`.

    A learner, which must be made first, may train the network. Call `refresh` after each change.
    """

    def __init__(
        self, network: Any, capacity: int, idle_capacity: int | None = None, *, is_mapped: bool = False
    ) -> None:
        self._capacity = capacity
        self._vocabulary = len(network.get_input_embeddings().weight)
        self._decoder: Decoder[Any]
        if takes_trees(network):
            self._decoder = TreeDecoder(network, capacity, idle_capacity or capacity, is_mapped=is_mapped)
        else:
            self._decoder = FlatDecoder(network, capacity)
        self._waiting: deque[_SamplingRequest] = deque()
        self._running: list[_SamplingRequest] = []
        self._driver: asyncio.Task[None] | None = None
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._deadlines: dict[_SamplingRequest, asyncio.Timeout | None] = {}
        """For each open request, the time limit of the agent that made it."""
        self.version = 0
        """The policy version of the present weights."""

    @property
    def computed_tokens(self) -> int:
        """The number of tokens that the model has been run on. A hit in the cache does not count."""
        return self._decoder.computed

    async def refresh(self, version: int) -> None:
        """Take up the network's present weights, between two steps of any running requests."""

        @torch.no_grad()
        def take_up() -> None:
            self._decoder.refresh()
            self.version = version

        await compute(take_up)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Stop sampling while the weights change.

        Requests keep their place, and the pause does not count against their agents' time limits.
        """
        self._unpaused.clear()
        try:
            with ExitStack() as clocks:
                for request, deadline in self._deadlines.items():
                    if not request.result.done():
                        clocks.enter_context(clock.stopped(deadline))
                yield
        finally:
            self._unpaused.set()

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
        """Queue a request, and wait until the running batch has finished it.

        Sampling ends at a token id in `stop`, at `settings.max_tokens`, or soon after `enough` returns true
        for the ids so far. `seed` decides the draws. `rollout` is unused, since only a sampler with several
        servers needs it.
        """
        if not prompt or len(prompt) + settings.max_tokens > self._capacity:
            raise ModelError(f"{len(prompt)} + {settings.max_tokens} tokens do not fit model.cache_tokens")
        # On a GPU the lookup would fail an assertion, after which the process cannot use the GPU at all.
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise ModelError(f"the prompt has a token outside the model's vocabulary of {self._vocabulary}")
        while not self._unpaused.is_set():
            with clock.stopped():
                await self._unpaused.wait()
        result = asyncio.get_running_loop().create_future()
        request = _SamplingRequest(prompt, settings, stop, random.Random(seed), result, enough)
        self._waiting.append(request)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        self._deadlines[request] = clock.current()
        try:
            sample: Sample = await result
        finally:
            del self._deadlines[request]
        return sample

    async def _drive(self) -> None:
        """Keep the compute thread stepping for as long as there are requests."""
        while self._waiting or self._running:
            await self._unpaused.wait()
            await compute(self._run_steps)

    # The methods below run on the compute thread.

    @torch.no_grad()
    def _run_steps(self) -> None:
        """Step until no request is left, the sampler is paused, or other work needs the thread."""
        with sharing_cores() as fit_threads, without_cudnn():
            while (self._waiting or self._running) and self._unpaused.is_set():
                try:
                    self._admit()
                    if self._running:
                        logits, rows = self._decoder.step([request.sequence for request in self._running])
                        # Drawing wakes the event loop for a moment, which would then look like a busy core.
                        fit_threads()
                        self._draw(logits, rows)
                except Exception as error:
                    self._fail_requests(error)
                if other_work_is_waiting():
                    return

    def _admit(self) -> None:
        """Drop cancelled requests, and start waiting ones in their order until the cache is full."""
        cancelled = [request for request in self._running if request.result.cancelled()]
        for request in cancelled:
            self._retire(request)
        while self._waiting:
            request = self._waiting[0]
            if not request.result.cancelled():
                max_length = len(request.prompt) + request.settings.max_tokens
                request.sequence = self._decoder.open(request.prompt, max_length)
                if request.sequence is None:
                    break
                request.versions[self.version] = 0
                self._running.append(request)
            self._waiting.popleft()

    def _draw(self, logits: Tensor, rows: Sequence[int | None]) -> None:
        """Draw a token for each running request whose prompt has been fed, and so has a row of `logits`."""
        by_settings = defaultdict(list)
        for request, row in zip(self._running, rows, strict=True):
            if row is not None:
                by_settings[request.settings.temperature, request.settings.top_p].append((request, row))
        for (temperature, top_p), ready in by_settings.items():
            uniforms = [1 - request.rng.random() for request, _ in ready]  # These lie in (0, 1].
            tokens, logprobs = draw(logits, [row for _, row in ready], uniforms, temperature, top_p)
            for (request, _), token, logprob in zip(ready, tokens, logprobs, strict=True):
                self._add_token(request, token, logprob)

    def _add_token(self, request: _SamplingRequest, token: int, logprob: float) -> None:
        request.versions.setdefault(self.version, len(request.ids))
        request.ids.append(token)
        request.logprobs.append(logprob)
        if token in request.stop or request.has_enough or len(request.ids) == request.settings.max_tokens:
            self._retire(request)
            request.finish(request.to_sample())
        else:
            self._decoder.grow(request.sequence, token)
            request.ask_if_enough()

    def _retire(self, request: _SamplingRequest) -> None:
        self._running.remove(request)
        self._decoder.close(request.sequence)

    def _fail_requests(self, error: Exception) -> None:
        """Fail the whole running batch. If there is none, fail the request that was being admitted."""
        failed = list(self._running) if self._running else [self._waiting.popleft()]
        for request in failed:
            if request in self._running:
                self._retire(request)
            request.finish(ModelError(f"sampling failed: {error!r}"))


class LocalPolicy:
    """A local model with its sampler, and the responder through which it answers an agent."""

    def __init__(self, model: LocalModel, cache_tokens: int | None) -> None:
        """Without `cache_tokens`, the cache is sized from the free memory. It always holds one episode."""
        self.model = model
        network = model.network
        capacity = max(cache_tokens or default_cache_tokens(network), model.chat.context)
        idle_capacity = None
        if not cache_tokens and network.device.type == "cpu":
            idle_capacity = IDLE_CACHE_BYTES // cache_bytes_per_token(network)
        self.sampler = LocalSampler(network, capacity, idle_capacity, is_mapped=model.is_mapped)
        self.responder = TokenResponder(model.chat.renderer, self.sampler, model.chat.context)

    @classmethod
    async def load(cls, settings: ModelSettings, use: Use = "sampling") -> "LocalPolicy":
        """Load a model on the compute thread, and make it ready to answer."""
        return await compute(lambda: cls(load_model(settings, use), settings.cache_tokens))
