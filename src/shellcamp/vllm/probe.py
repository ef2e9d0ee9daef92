"""Checks that a server computes what the learner does."""

import asyncio
import secrets
import shutil
from collections.abc import Sequence
from statistics import fmean

from shellcamp.core.errors import ShellcampError
from shellcamp.engine.adapters import canaries
from shellcamp.engine.chat import Chat
from shellcamp.recipe import ModelSettings, SamplingSettings, VllmSettings
from shellcamp.vllm.completions import complete, drawn, score
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.server import VllmServer
from shellcamp.vllm.updates import load_adapter, unload_adapter

TOLERANCE = {"float32": 0.005, "bfloat16": 0.15}
"""Of the mean absolute gap, in nats."""
_TOKENS = 32
_CANARY_TOKENS = 8  # Their effect is large, and the cost grows with the square of this.
_TEXT = """Find the largest files under /var/log.

```bash
du -ah /var/log | sort -rh | head -n 5
```

The command ended with exit code 0, so the task is done."""


class ParityProbe:
    def __init__(self, vllm: VllmSettings, model: ModelSettings, chat: Chat) -> None:
        self.ids = chat.tokenizer.encode(_TEXT)[: min(_TOKENS, chat.context - 1)]
        self._tolerance = vllm.tolerance or TOLERANCE[model.dtype]
        self._before: Sequence[float] = ()
        self._heard = False

    async def compare(self, server: VllmServer, weights: WeightUpdate, expected: Sequence[float]) -> float:
        served = await score(server, weights.name(server), self.ids, weights.label)
        if not (gap := _gap(served, expected)) <= self._tolerance:
            raise ShellcampError(
                f"vLLM at {server.url} and the learner differ by {gap:.3g} nats a token at version "
                f"{weights.version}, and the tolerance is {self._tolerance:g}. "
                f"Likely cause: {await self._cause(server, weights, served, gap)}"
            )
        return gap

    def passed(self, expected: Sequence[float]) -> None:
        self._before = expected

    async def _cause(
        self, server: VllmServer, weights: WeightUpdate, served: Sequence[float], gap: float
    ) -> str:
        if self._before and _gap(served, self._before) < gap / 2:
            return "the update had no effect there. Its log may name weights that it did not load."
        if weights.adapter and self._before:
            base = await score(server, server.model, self.ids, weights.label)
            if _gap(served, base) < gap / 2:
                return "the adapter loads but does nothing there; train with learner.lora_rank = 0."
        if gap < TOLERANCE["bfloat16"] * 2:
            return "another dtype, or quantization. Match model.dtype, or raise vllm.tolerance."
        if self._before:
            return "only a part of the update arrived. Its log may name weights that it did not load."
        return "it serves another model or revision than model.name, or a quantized one."

    async def check_temperature(self, server: VllmServer) -> None:
        """With one token to choose from, a log-prob that follows the sampling settings is 0."""
        settings, only = SamplingSettings(max_tokens=1), self.ids[-1:]
        choice = await complete(server, server.model, self.ids, settings, salt="one", allowed_token_ids=only)
        if abs(drawn(server, choice)[1][0]) > 1e-4:
            raise ShellcampError(
                f"vLLM at {server.url} gives log-probs from before the temperature; "
                "start it with --logprobs-mode processed_logprobs"
            )

    async def check_adapters(
        self, fleet: Fleet, weights: WeightUpdate, servers: Sequence[VllmServer]
    ) -> None:
        """A young adapter moves the log-probs by less than the tolerance, so try loud ones in its place."""
        for server in servers:
            if not (server.launch and self._heard):  # Those that we start are all alike.
                self._heard |= bool(await fleet.each([server], lambda one: self._try_canaries(one, weights)))

    async def _try_canaries(self, server: VllmServer, weights: WeightUpdate) -> None:
        assert weights.folder
        folder = weights.folder / secrets.token_hex(4)
        ids = self.ids[:_CANARY_TOKENS]
        copies, scores = canaries(weights.folder, folder), {}
        while copy := await asyncio.to_thread(next, copies, None):
            kind, path = copy
            name = f"{weights.label}-{folder.name}-{path.name}"
            await load_adapter(server, name, path)
            scores[kind] = await score(server, name, ids, name)
            if not kind:
                noise = _gap(scores[kind], await score(server, name, ids, f"{name}-again"))
            await unload_adapter(server, name)
            shutil.rmtree(path)
        if dead := [kind for kind in scores if kind and _gap(scores[kind], scores[""]) <= 2 * noise + 1e-6]:
            raise ShellcampError(
                f"vLLM at {server.url} loads adapters but ignores their {', '.join(dead)} layers. Likely "
                "cause: it names them otherwise, or cannot adapt them. Train with learner.lora_rank = 0."
            )


def _gap(one: Sequence[float], other: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(one, other, strict=True))
