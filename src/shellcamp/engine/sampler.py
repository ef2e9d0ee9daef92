"""The local sampler: requests join and leave one running batch, a token at a time."""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from shellcamp.core import clock
from shellcamp.core.errors import ModelError
from shellcamp.core.records import Sample
from shellcamp.engine.attention import without_cudnn
from shellcamp.engine.decoders import Decoder, FlatDecoder, TreeDecoder
from shellcamp.engine.drawing import draw
from shellcamp.engine.loading import LocalModel, load_model, takes_trees
from shellcamp.engine.threads import compute, others_wait, sharing_cores
from shellcamp.models.tokens import TokenResponder
from shellcamp.recipe import ModelSettings, SamplingSettings

_TOKENS_PER_LOOK = 4


@dataclass(eq=False)
class _Request:
    prompt: Sequence[int]
    settings: SamplingSettings
    stop: Sequence[int]
    rng: random.Random
    result: "asyncio.Future[Sample]"
    enough: Callable[[Sequence[int]], bool] | None = None
    satisfied: bool = False
    sequence: Any = None
    versions: dict[int, int] = field(default_factory=dict)
    """Each policy version that took part, with the index of its first token."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def sample(self) -> Sample:
        versions = list(self.versions)
        return Sample(
            ids=tuple(self.ids),
            logprobs=tuple(self.logprobs),
            versions=(versions[0], versions[-1]),
            switches=tuple((self.versions[version], version) for version in versions[1:]),
        )

    def ask_if_enough(self) -> None:
        """On the loop's thread, which alone uses the tokenizer. Sampling goes on meanwhile."""

        def ask() -> None:
            self.satisfied = self.satisfied or bool(self.enough and self.enough(self.ids[:]))

        if self.enough and len(self.ids) % _TOKENS_PER_LOOK == 0 and not self.result.done():
            self.result.get_loop().call_soon_threadsafe(ask)

    def finish(self, outcome: Sample | Exception) -> None:
        """From any thread."""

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
    """Follows `network`, which a learner may adapt and train. Call `refresh` after each change."""

    def __init__(self, network: Any, capacity: int) -> None:
        self._capacity, self._vocabulary = capacity, len(network.get_input_embeddings().weight)
        self._decoder: Decoder[Any] = (TreeDecoder if takes_trees(network) else FlatDecoder)(
            network, capacity
        )
        self._waiting: deque[_Request] = deque()
        self._running: list[_Request] = []
        self._driver: asyncio.Task[None] | None = None
        self._awake = asyncio.Event()
        self._awake.set()
        self._deadlines: dict[_Request, asyncio.Timeout | None] = {}
        self.version = 0

    @property
    def computed_tokens(self) -> int:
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
        """While the weights change. Requests keep their place, and the wait costs their agents no time."""
        self._awake.clear()
        try:
            with ExitStack() as clocks:
                for request, deadline in self._deadlines.items():
                    if not request.result.done():
                        clocks.enter_context(clock.stopped(deadline))
                yield
        finally:
            self._awake.set()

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
        if not prompt or len(prompt) + settings.max_tokens > self._capacity:
            raise ModelError(f"{len(prompt)} + {settings.max_tokens} tokens do not fit model.cache_tokens")
        # On a GPU the lookup would fail an assertion, after which the process cannot use the GPU at all.
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise ModelError(f"the prompt has a token outside the model's vocabulary of {self._vocabulary}")
        while not self._awake.is_set():
            with clock.stopped():
                await self._awake.wait()
        result = asyncio.get_running_loop().create_future()
        request = _Request(prompt, settings, stop, random.Random(seed), result, enough)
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
        while self._waiting or self._running:
            await self._awake.wait()
            await compute(self._work)

    @torch.no_grad()
    def _work(self) -> None:
        """Runs on the compute thread, which alone touches the running requests and the decoder."""
        with sharing_cores() as fit_threads, without_cudnn():
            while (self._waiting or self._running) and self._awake.is_set():
                try:
                    self._admit()
                    if self._running:
                        fit_threads()
                        self._step()
                except Exception as error:
                    self._abandon(error)
                if others_wait():
                    return

    def _admit(self) -> None:
        for request in [request for request in self._running if request.result.cancelled()]:
            self._retire(request)
        while self._waiting:
            request = self._waiting[0]
            if not request.result.cancelled():
                longest = len(request.prompt) + request.settings.max_tokens
                request.sequence = self._decoder.open(request.prompt, longest)
                if request.sequence is None:
                    break
                request.versions[self.version] = 0
                self._running.append(request)
            self._waiting.popleft()

    def _step(self) -> None:
        logits, rows = self._decoder.step([request.sequence for request in self._running])
        alike = defaultdict(list)
        for request, row in zip(self._running, rows, strict=True):
            if row is not None:
                alike[request.settings.temperature, request.settings.top_p].append((request, row))
        for shape, ready in alike.items():
            uniforms = [1 - request.rng.random() for request, _ in ready]
            drawn = draw(logits, [row for _, row in ready], uniforms, *shape)
            for (request, _), token, logprob in zip(ready, *drawn, strict=True):
                self._add(request, token, logprob)

    def _add(self, request: _Request, token: int, logprob: float) -> None:
        request.versions.setdefault(self.version, len(request.ids))
        request.ids.append(token)
        request.logprobs.append(logprob)
        if token in request.stop or request.satisfied or len(request.ids) == request.settings.max_tokens:
            self._retire(request)
            request.finish(request.sample())
        else:
            self._decoder.grow(request.sequence, token)
            request.ask_if_enough()

    def _retire(self, request: _Request) -> None:
        self._running.remove(request)
        self._decoder.close(request.sequence)

    def _abandon(self, error: Exception) -> None:
        failed = list(self._running) or [self._waiting.popleft()]
        for request in failed:
            if request in self._running:
                self._retire(request)
            request.finish(ModelError(f"sampling failed: {error!r}"))


class LocalPolicy:
    def __init__(self, model: LocalModel, cache_tokens: int) -> None:
        self.model = model
        self.sampler = LocalSampler(model.network, max(cache_tokens, model.chat.context))
        self.responder = TokenResponder(model.chat.renderer, self.sampler, model.chat.context)

    @classmethod
    async def load(cls, settings: ModelSettings) -> "LocalPolicy":
        return await compute(lambda: cls(load_model(settings), settings.cache_tokens))
