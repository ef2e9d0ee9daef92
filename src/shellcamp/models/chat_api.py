"""Replies from an OpenAI-compatible chat server."""

import asyncio
import os
import random
import re
from typing import Any

import httpx

from shellcamp.core.errors import InputError, LimitReached, ModelError
from shellcamp.core.records import Turn
from shellcamp.core.settings import ModelSettings
from shellcamp.models.recorder import Request
from shellcamp.models.stops import before_stop
from shellcamp.models.wire import message_to_wire, reply_from_wire, tool_to_wire

_PASSING = {408, 409, 425, 429}
_CONTEXT_FULL = re.compile(r"context[ _](length|window|size)|maximum model length|prompt is too long", re.I)
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 60


class ChatResponder:
    native_tools = True

    def __init__(self, settings: ModelSettings) -> None:
        check_server(settings)
        self._settings, self.context = settings, settings.context
        self._url = settings.base_url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        key = os.environ.get(settings.api_key_env, "").strip()
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=settings.timeout,
            limits=httpx.Limits(max_connections=None),
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def respond(self, request: Request) -> Turn:
        body: dict[str, Any] = {
            "model": self._settings.name,
            "messages": [message_to_wire(message) for message in request.messages],
            "seed": request.seed,
            **request.sampling.model_dump(),
        }
        if request.tools:
            body["tools"] = [tool_to_wire(tool) for tool in request.tools]
        if request.stop:
            body["stop"] = list(request.stop)
        if self._settings.thinking is not None:
            body["chat_template_kwargs"] = {"enable_thinking": self._settings.thinking}
        for tried in range(self._settings.retries + 1):
            wait = FIRST_WAIT_SECONDS * 2**tried * random.uniform(0.5, 1)
            try:
                response = await self._client.post(self._url, json=body)
                if response.is_success:
                    return self._read(response.json(), request)
                problem = self._check_passing(response)
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    wait = float(asked)
            except httpx.HTTPError as error:
                problem = f"{type(error).__name__} {error}"
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                problem = f"a reply that is not a chat completion ({error!r})"
            request.faults.append(problem.strip())
            if tried < self._settings.retries:
                await asyncio.sleep(min(wait, MAX_WAIT_SECONDS))
        raise ModelError(f"{public_url(self._url)}: {problem.strip()}, after {tried + 1} tries")

    def _check_passing(self, response: httpx.Response) -> str:
        """Describe a failure that is worth another try, and raise for the others."""
        problem = f"HTTP {response.status_code} {response.text[:300]}"
        if response.is_server_error or response.status_code in _PASSING:
            return problem
        if _CONTEXT_FULL.search(response.text):
            raise LimitReached("context")
        hint = f"; check ${self._settings.api_key_env}" if response.status_code in (401, 403) else ""
        raise ModelError(f"{public_url(self._url)}: {problem}{hint}")

    def _read(self, completion: dict[str, Any], request: Request) -> Turn:
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        counts = {key: usage.get(key) for key in ("prompt_tokens", "completion_tokens")}
        request.usage.update({key: n for key, n in counts.items() if isinstance(n, int) and n > 0})
        if self._settings.context and (usage.get("prompt_tokens") or 0) >= self._settings.context:
            raise LimitReached("context")
        reply = reply_from_wire(choice["message"])
        # Without a count from the server, about four characters make a token.
        written = reply.content + reply.reasoning + "".join(str(call.arguments) for call in reply.tool_calls)
        # Some servers take no notice of stop sequences, and vLLM names the one that it met.
        content, stopped_at = before_stop(reply.content, request.stop)
        stopped_at = stopped_at or next((s for s in request.stop if s == choice.get("stop_reason")), "")
        return Turn(
            reply=reply.model_copy(update={"content": content}),
            stopped_at=stopped_at,
            tokens=request.usage.get("completion_tokens") or len(written) // 4 + 1,
            truncated=not stopped_at and choice.get("finish_reason") == "length",
        )


def check_server(settings: ModelSettings) -> None:
    try:
        url = httpx.URL(settings.base_url)
        valid = url.scheme in ("http", "https") and url.host and (url.port or 0) < 65536
    except httpx.InvalidURL:
        valid = False
    if not valid:
        raise InputError(f"base URL {public_url(settings.base_url)!r}: write it as http://HOST:PORT/v1")
    key = os.environ.get(settings.api_key_env, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"${settings.api_key_env} holds characters that no key has; set it again")


def public_url(url: str) -> str:
    """Without a user name or password, for messages and stored settings."""
    return re.sub(r"//[^/]*@", "//", url)
