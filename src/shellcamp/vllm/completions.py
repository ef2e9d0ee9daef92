"""The requests to /v1/completions, and what their replies must hold."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

from shellcamp.core.errors import ModelError
from shellcamp.recipe import SamplingSettings
from shellcamp.vllm.server import VllmServer

ROUTE = "/v1/completions"
_MISSING = -9999  # What vLLM gives for a log-prob that it does not have.
_SLOWEST_TOKENS_PER_SECOND = 4


async def complete(
    server: VllmServer,
    model: str,
    prompt: Sequence[int],
    settings: SamplingSettings,
    *,
    salt: str,
    stop: Sequence[int] = (),
    seed: int = 0,
    **more: Any,
) -> dict[str, Any]:
    """The reply's one choice. Whatever is left out of a request, the server would take from its defaults."""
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
        "cache_salt": f"{salt}-{server.life}",  # After a restart, the base may have used the plain one.
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,
    }
    timeout = server.timeout + settings.max_tokens / _SLOWEST_TOKENS_PER_SECOND
    match await server.call(ROUTE, body | more, timeout=timeout):
        case {"choices": [dict(choice)]}:
            return choice
    raise ModelError(f"vLLM at {server.url}: the reply is not a completion")


def drawn(server: VllmServer, choice: dict[str, Any]) -> tuple[tuple[int, ...], tuple[float, ...]]:
    match choice:
        case {"finish_reason": reason} if reason not in ("stop", "length"):
            raise ModelError(f"vLLM at {server.url}: the request ended by {reason!r}")
        case {"token_ids": list(ids)} if ids and all(isinstance(token, int) for token in ids):
            logprobs = (choice.get("logprobs") or {}).get("token_logprobs") or ()
            return tuple(ids), _checked(server, logprobs, len(ids))
    raise ModelError(f"vLLM at {server.url}: the reply has no token ids; use vLLM 0.32 or later")


async def score(server: VllmServer, model: str, ids: Sequence[int], salt: str) -> tuple[float, ...]:
    """The log-prob of each token after the first, at temperature 1.

    By one request each, which takes the path of sampling. `prompt_logprobs` does not, and crashes a
    CPU server that has adapters and other requests.
    """

    async def one(index: int) -> Any:
        settings, wanted = SamplingSettings(max_tokens=1), [ids[index]]
        choice = await complete(server, model, ids[:index], settings, salt=salt, logprob_token_ids=wanted)
        (top,) = (choice.get("logprobs") or {}).get("top_logprobs") or [None]
        return (top or {}).get(f"token_id:{ids[index]}")

    logprobs = await asyncio.gather(*map(one, range(1, len(ids))), return_exceptions=True)
    for each in logprobs:
        if isinstance(each, BaseException):
            raise each
    return _checked(server, logprobs, len(ids) - 1)


def _checked(server: VllmServer, logprobs: Sequence[Any], count: int) -> tuple[float, ...]:
    usable = (isinstance(each, int | float) and math.isfinite(each) and each > _MISSING for each in logprobs)
    if len(logprobs) != count or not all(usable):
        raise ModelError(f"vLLM at {server.url}: a token came without a usable log-prob")
    return tuple(map(float, logprobs))
