"""The requests to vLLM's /v1/completions, and what their replies must hold. Only ids travel, never text."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

from shellcamp.core.errors import ModelError
from shellcamp.recipe import SamplingSettings
from shellcamp.vllm.server import VllmServer

_MISSING_LOGPROB = -9999
"""What vLLM gives for a log-prob that it does not have."""
_SLOWEST_TOKENS_PER_SECOND = 4
"""A request's timeout grows by the time that its most tokens would take at this rate."""


async def complete(
    server: VllmServer,
    model: str,
    prompt: Sequence[int],
    settings: SamplingSettings,
    *,
    salt: str,
    stop: Sequence[int] = (),
    seed: int = 0,
    **extra_fields: Any,
) -> dict[str, Any]:
    """Ask for one completion of the token ids in `prompt`, and return the reply's only entry of `choices`.

    `model` is the name under which the server has the whole model or an adapter. Sampling ends at an id in
    `stop`. Requests share the server's prefix cache only if they have the same `salt`. `extra_fields` go into
    the request's body as they are.
    """
    # Every sampling setting is spelled out, since the server would take a missing one from its defaults.
    body = {
        "model": model,
        "prompt": list(prompt),
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "seed": seed % 2**63,
        "stop_token_ids": list(stop),
        "ignore_eos": True,  # The renderer alone says what ends a turn.
        # A server that restarted unnoticed may have filled its cache from the base model, under this salt.
        # Its incarnation rises once the restart is noticed, so those entries are never used again.
        "cache_salt": f"{salt}-{server.incarnation}",
        "logprobs": 0,  # This asks for the sampled token's log-prob, and for no others.
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,
    }
    timeout = server.timeout + settings.max_tokens / _SLOWEST_TOKENS_PER_SECOND
    match await server.call("/v1/completions", body | extra_fields, timeout=timeout):
        case {"choices": [dict(choice)]}:
            return choice
    raise ModelError(f"vLLM at {server.url}: the reply is not a completion")


def sampled_tokens(server: VllmServer, choice: dict[str, Any]) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Return the ids and the log-probs of a choice. One that was aborted or lacks either is an error."""
    match choice:
        case {"finish_reason": reason} if reason not in ("stop", "length"):
            raise ModelError(f"vLLM at {server.url}: the request ended by {reason!r}")
        case {"token_ids": list(ids)} if ids and all(isinstance(token, int) for token in ids):
            logprobs = (choice.get("logprobs") or {}).get("token_logprobs") or ()
            return tuple(ids), _checked_logprobs(server, logprobs, len(ids))
    raise ModelError(f"vLLM at {server.url}: the reply has no token ids; use vLLM 0.32 or later")


async def score(server: VllmServer, model: str, ids: Sequence[int], salt: str) -> tuple[float, ...]:
    """Return the server's log-prob of each token after the first, at temperature 1.

    `model` and `salt` are as for `complete`.

    Each token takes a request of its own, which goes the same way through the server as sampling does. The
    usual `prompt_logprobs` goes another way, and crashes a CPU server that has adapters and other requests.
    """

    async def logprob_at(index: int) -> Any:
        token = ids[index]
        settings = SamplingSettings(max_tokens=1)
        choice = await complete(server, model, ids[:index], settings, salt=salt, logprob_token_ids=[token])
        (candidates,) = (choice.get("logprobs") or {}).get("top_logprobs") or [None]
        return candidates.get(f"token_id:{token}") if candidates else None

    results = await asyncio.gather(*map(logprob_at, range(1, len(ids))), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return _checked_logprobs(server, results, len(ids) - 1)


async def score_prompt(server: VllmServer, model: str, ids: Sequence[int], salt: str) -> tuple[float, ...]:
    """Return what `score` does, from one request with `prompt_logprobs`, as a whole rollout needs."""
    choice = await complete(server, model, ids, SamplingSettings(max_tokens=1), salt=salt, prompt_logprobs=0)
    # The first entry is null. Each other one holds at least the prompt's own token, under its id.
    entries = (choice.get("prompt_logprobs") or ())[1:]
    logprobs = [
        (entry or {}).get(str(token), {}).get("logprob")
        for entry, token in zip(entries, ids[1:], strict=False)
    ]
    return _checked_logprobs(server, logprobs, len(ids) - 1)


def _checked_logprobs(server: VllmServer, logprobs: Sequence[Any], count: int) -> tuple[float, ...]:
    if len(logprobs) != count or not all(map(_is_usable, logprobs)):
        raise ModelError(f"vLLM at {server.url}: a token came without a usable log-prob")
    return tuple(map(float, logprobs))


def _is_usable(logprob: object) -> bool:
    return isinstance(logprob, int | float) and math.isfinite(logprob) and logprob > _MISSING_LOGPROB
