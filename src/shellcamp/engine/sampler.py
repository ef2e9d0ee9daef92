"""The local sampler: requests join and leave one running batch, a token at a time."""

import asyncio
import copy
import random
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shellcamp.core.errors import ModelError
from shellcamp.core.records import Sample
from shellcamp.core.settings import SamplingSettings
from shellcamp.engine.decoders import Decoder, FlatDecoder, TreeDecoder
from shellcamp.engine.linear import SamplingLinear
from shellcamp.engine.loading import takes_trees

T = TypeVar("T")
# One thread for all tensor work: the event loop stays free for sandboxes, and PyTorch keeps one
# team of workers instead of one for each calling thread.
_COMPUTE = ThreadPoolExecutor(1, "shellcamp-compute")


async def compute(work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_COMPUTE, work, *arguments)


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


class LocalSampler:
    """Follows `network`, which a learner may adapt and train, as of the last `refresh`."""

    def __init__(self, network: Any, capacity: int) -> None:
        self._source, self._capacity = network, capacity
        # The copy shares its tensors with the source; only linear layers get weights of their own.
        shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
        self._network = copy.deepcopy(network, shared)
        self._layers: dict[str, SamplingLinear] = {}
        self._decoder: Decoder[Any] = FlatDecoder(network, capacity)
        if takes_trees(network):
            for name, module in list(self._network.named_modules()):
                if isinstance(module, nn.Linear):
                    self._layers[name] = SamplingLinear(module.weight.detach(), module.bias)
                    self._network.set_submodule(name, self._layers[name])
            self._decoder = TreeDecoder(self._network, capacity)
        self._waiting: deque[_Request] = deque()
        self._running: list[_Request] = []
        self._driver: asyncio.Task[None] | None = None
        self.version = 0

    @property
    def computed_tokens(self) -> int:
        return self._decoder.computed

    async def refresh(self, version: int) -> None:
        """Take up the source's present weights, with any adapter merged in."""
        await compute(self._refresh, version)

    @torch.no_grad()
    def _refresh(self, version: int) -> None:
        for name, layer in self._layers.items():
            source = self._source.get_submodule(name)
            if hasattr(source, "lora_A"):
                up, down = source.lora_B["default"].weight, source.lora_A["default"].weight
                merged = torch.addmm(source.weight.to(up.dtype), up, down, alpha=source.scaling["default"])
                layer.assign(merged.to(source.weight.dtype))
            elif source.weight.requires_grad:
                layer.assign(source.weight.detach())
        self._decoder.invalidate()
        self.version = version

    async def sample(
        self, prompt: Sequence[int], settings: SamplingSettings, *, stop: Sequence[int], seed: int
    ) -> Sample:
        if not prompt or len(prompt) + settings.max_tokens > self._capacity:
            raise ModelError(f"{len(prompt)} + {settings.max_tokens} tokens do not fit model.cache_tokens")
        request = _Request(
            prompt, settings, stop, random.Random(seed), asyncio.get_running_loop().create_future()
        )
        self._waiting.append(request)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await request.result

    async def _drive(self) -> None:
        while self._waiting or self._running:
            try:
                finished = await compute(self._advance)
            except Exception as error:
                failed = await compute(self._abandon)
                for request in failed:
                    if not request.result.done():
                        request.result.set_exception(ModelError(f"sampling failed: {error!r}"))
                continue
            for request, sample in finished:
                if not request.result.done():
                    request.result.set_result(sample)

    def _abandon(self) -> list[_Request]:
        failed, self._running = self._running, []
        for request in failed:
            self._decoder.close(request.sequence)
        self._decoder.invalidate()
        return failed or [self._waiting.popleft()]

    @torch.no_grad()
    def _advance(self) -> list[tuple[_Request, Sample]]:
        """Run steps until some request ends, which spares a trip to the event loop for each token."""
        finished: list[tuple[_Request, Sample]] = []
        while not finished:
            self._admit()
            if not self._running:
                break
            logits, rows = self._decoder.step([request.sequence for request in self._running])
            ready = [(each, row) for each, row in zip(self._running, rows, strict=True) if row is not None]
            for request in _draw(logits, ready):
                if request.ids[-1] in request.stop or len(request.ids) == request.settings.max_tokens:
                    self._retire(request)
                    ids, logprobs = tuple(request.ids), tuple(request.logprobs)
                    finished.append(
                        (
                            request,
                            Sample(ids=ids, logprobs=logprobs, versions=(request.version, self.version)),
                        )
                    )
                else:
                    self._decoder.grow(request.sequence, request.ids[-1])
        return finished

    def _admit(self) -> None:
        for request in [request for request in self._running if request.result.cancelled()]:
            self._retire(request)
        while self._waiting:
            request = self._waiting[0]
            if not request.result.cancelled():
                request.sequence = self._decoder.open(
                    request.prompt, len(request.prompt) + request.settings.max_tokens
                )
                if request.sequence is None:
                    break
                request.version = self.version
                self._running.append(request)
            self._waiting.popleft()

    def _retire(self, request: _Request) -> None:
        self._running.remove(request)
        self._decoder.close(request.sequence)


def _draw(logits: Tensor, ready: Sequence[tuple[_Request, int]]) -> list[_Request]:
    """Add a token to each request, by inverting the CDF at the request's own random number."""
    for shape in {(request.settings.temperature, request.settings.top_p) for request, _ in ready}:
        logprobs = log_distribution(logits, *shape)
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64).cpu().numpy()
        chosen = [(r, row) for r, row in ready if (r.settings.temperature, r.settings.top_p) == shape]
        if not (cumulative[:, -1] > 0).all():
            raise FloatingPointError("the model's logits are not finite")
        tokens = [
            int(cumulative[row].searchsorted((1 - request.rng.random()) * cumulative[row, -1]))
            for request, row in chosen
        ]
        values = logprobs[[row for _, row in chosen], tokens].tolist()
        for (request, _), token, value in zip(chosen, tokens, values, strict=True):
            request.ids.append(token)
            request.logprobs.append(value)
    return [request for request, _ in ready]


def log_distribution(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """The distribution that is really drawn from, so that recorded log-probs are exact."""
    if temperature == 0:
        return torch.full_like(logits, -torch.inf).scatter_(-1, logits.argmax(-1, keepdim=True), 0.0)
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    if top_p == 1:
        return logprobs
    ranked, order = logprobs.exp().sort(-1, descending=True)
    beyond = ranked.cumsum(-1) - ranked >= top_p
    return logprobs.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf).log_softmax(-1)
