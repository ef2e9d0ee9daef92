"""The local sampler: requests join and leave one running batch, a token at a time."""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shellcamp.core.errors import ModelError
from shellcamp.core.records import Sample
from shellcamp.core.settings import SamplingSettings
from shellcamp.engine.attention import without_cudnn
from shellcamp.engine.decoders import Decoder, FlatDecoder, TreeDecoder
from shellcamp.engine.drawing import draw
from shellcamp.engine.loading import takes_trees
from shellcamp.engine.threads import compute, sharing_cores


@dataclass(eq=False)
class _Request:
    prompt: Sequence[int]
    settings: SamplingSettings
    stop: Sequence[int]
    rng: random.Random
    result: "asyncio.Future[Sample]"
    sequence: Any = None
    version: int = 0
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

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
        self._refreshes = 0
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

        self._refreshes += 1
        try:
            await compute(take_up)
        finally:
            self._refreshes -= 1

    async def sample(
        self,
        prompt: Sequence[int],
        settings: SamplingSettings,
        *,
        stop: Sequence[int],
        seed: int,
        rollout: int = 0,
    ) -> Sample:
        if not prompt or len(prompt) + settings.max_tokens > self._capacity:
            raise ModelError(f"{len(prompt)} + {settings.max_tokens} tokens do not fit model.cache_tokens")
        # On a GPU the lookup would fail an assertion, after which the process cannot use the GPU at all.
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise ModelError(f"the prompt has a token outside the model's vocabulary of {self._vocabulary}")
        result = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(prompt, settings, stop, random.Random(seed), result))
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        sample: Sample = await result
        return sample

    async def _drive(self) -> None:
        while self._waiting or self._running:
            await compute(self._work)

    @torch.no_grad()
    def _work(self) -> None:
        """Runs on the compute thread, which alone touches the running requests and the decoder."""
        with sharing_cores() as fit_threads, without_cudnn():
            while self._waiting or self._running:
                try:
                    self._admit()
                    if self._running:
                        fit_threads()
                        self._step()
                except Exception as error:
                    self._abandon(error)
                if self._refreshes:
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
                request.version = self.version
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
        request.ids.append(token)
        request.logprobs.append(logprob)
        if token in request.stop or len(request.ids) == request.settings.max_tokens:
            self._retire(request)
            versions = (request.version, self.version)
            request.finish(
                Sample(ids=tuple(request.ids), logprobs=tuple(request.logprobs), versions=versions)
            )
        else:
            self._decoder.grow(request.sequence, token)

    def _retire(self, request: _Request) -> None:
        self._running.remove(request)
        self._decoder.close(request.sequence)

    def _abandon(self, error: Exception) -> None:
        failed = list(self._running) or [self._waiting.popleft()]
        for request in failed:
            if request in self._running:
                self._retire(request)
            request.finish(ModelError(f"sampling failed: {error!r}"))
