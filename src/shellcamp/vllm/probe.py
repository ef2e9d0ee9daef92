"""Check that a server computes what the learner does.

vLLM can accept an update and then ignore some or all of it, without any error. So after each update the
server and the learner both score one short text, and their log-probs must agree.

That check is the *probe*. A second check loads *canaries*, which are test adapters with loud noise in one
kind of layer each, to find the layers that a server ignores.
"""

import asyncio
import secrets
import shutil
from collections.abc import Sequence
from functools import partial
from statistics import fmean

from shellcamp.core.errors import ShellcampError
from shellcamp.engine.adapters import write_canaries
from shellcamp.engine.chat import Chat
from shellcamp.engine.devices import choose_dtype
from shellcamp.recipe import ModelSettings, SamplingSettings, VllmSettings
from shellcamp.vllm.completions import complete, sampled_tokens, score
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.server import VllmServer
from shellcamp.vllm.updates import load_adapter, unload_adapter

TOLERANCE = {"float32": 0.005, "bfloat16": 0.15}
"""By dtype, the largest mean absolute gap between the two sides' log-probs, in nats."""
_TOKENS = 32
_CANARY_TOKENS = 8
"""Few tokens are enough, since a canary's effect is large. The cost grows with the square of their number."""
_TEXT = """Find the largest files under /var/log.

```bash
du -ah /var/log | sort -rh | head -n 5
```

The command ended with exit code 0, so the task is done."""


class ParityProbe:
    """Compares a server's log-probs of the text in `ids` with the learner's, and explains a mismatch."""

    def __init__(self, vllm: VllmSettings, model: ModelSettings, chat: Chat) -> None:
        self.ids = chat.tokenizer.encode(_TEXT)[: min(_TOKENS, chat.context - 1)]
        self._tolerance = vllm.tolerance or TOLERANCE[choose_dtype(model)]
        self._previous: Sequence[float] = ()
        """The learner's log-probs at the last update that passed. It is empty before the first."""
        self._canaries_passed = False

    async def compare(self, server: VllmServer, weights: WeightUpdate, expected: Sequence[float]) -> float:
        """Return the gap between the server's log-probs and `expected`, or raise if it is too wide.

        `expected` has the learner's log-probs of the text under `weights`. The gap is their mean absolute
        difference.
        """
        served = await score(server, weights.model_name(server), self.ids, weights.label)
        gap = _gap(served, expected)
        if not gap <= self._tolerance:  # Written this way, it also refuses NaN.
            raise ShellcampError(
                f"vLLM at {server.url} and the learner differ by {gap:.3g} nats a token at version "
                f"{weights.version}, and the tolerance is {self._tolerance:g}. "
                f"Likely cause: {await self._likely_cause(server, weights, served, gap)}"
            )
        return gap

    def remember(self, expected: Sequence[float]) -> None:
        """Keep the log-probs of an update that passed, to recognise a server that is later stuck on it."""
        self._previous = expected

    async def _likely_cause(
        self, server: VllmServer, weights: WeightUpdate, served: Sequence[float], gap: float
    ) -> str:
        if self._previous and _gap(served, self._previous) < gap / 2:
            return "the update had no effect there. Its log may name weights that it did not load."
        if weights.adapter and self._previous:
            base = await score(server, server.model, self.ids, weights.label)
            if _gap(served, base) < gap / 2:
                return "the adapter loads but does nothing there; train with learner.lora_rank = 0."
        if gap < TOLERANCE["bfloat16"] * 2:
            return "another dtype, or quantization. Match model.dtype, or raise vllm.tolerance."
        if self._previous:
            return "only a part of the update arrived. Its log may name weights that it did not load."
        return "it serves another model or revision than model.name, or a quantized one."

    async def check_temperature(self, server: VllmServer) -> None:
        """Refuse a server whose log-probs come from before the sampling settings are applied.

        The request allows only one token, so a log-prob that follows the settings is 0.
        """
        settings = SamplingSettings(max_tokens=1)
        choice = await complete(
            server, server.model, self.ids, settings, salt="one", allowed_token_ids=self.ids[-1:]
        )
        _, logprobs = sampled_tokens(server, choice)
        if abs(logprobs[0]) > 1e-4:
            raise ShellcampError(
                f"vLLM at {server.url} gives log-probs from before the temperature; "
                "start it with --logprobs-mode processed_logprobs"
            )

    async def check_adapters(
        self, fleet: Fleet, weights: WeightUpdate, servers: Sequence[VllmServer]
    ) -> None:
        """Refuse a server that ignores some kind of layer in an adapter.

        A briefly trained adapter moves the log-probs by less than the tolerance, so `compare` would not
        notice. Canary adapters with loud noise are tried in its place.
        """
        for server in servers:
            if server.launch and self._canaries_passed:
                continue  # The servers that we start are all alike.
            if await fleet.run_on([server], partial(self._try_canaries, weights)):
                self._canaries_passed = True

    async def _try_canaries(self, weights: WeightUpdate, server: VllmServer) -> None:
        assert weights.folder
        folder = weights.folder / secrets.token_hex(4)
        ids = self.ids[:_CANARY_TOKENS]
        canaries = write_canaries(weights.folder, folder)
        scores = {}
        while canary := await asyncio.to_thread(next, canaries, None):  # Each is written on another thread.
            kind, path = canary
            name = f"{weights.label}-{folder.name}-{path.name}"
            await load_adapter(server, name, path)
            scores[kind] = await score(server, name, ids, name)
            if not kind:  # The adapter of zeros is scored twice, which shows the server's own noise.
                noise = _gap(scores[kind], await score(server, name, ids, f"{name}-again"))
            await unload_adapter(server, name)
            shutil.rmtree(path)
        baseline = scores.pop("")
        ignored = [kind for kind, logprobs in scores.items() if _gap(logprobs, baseline) <= 2 * noise + 1e-6]
        if ignored:
            raise ShellcampError(
                f"vLLM at {server.url} loads adapters but ignores their {', '.join(ignored)} layers. Likely "
                "cause: it names them otherwise, or cannot adapt them. Train with learner.lora_rank = 0."
            )


def _gap(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the mean absolute difference between two rows of log-probs."""
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))
