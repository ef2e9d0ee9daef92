"""Send a request to a chat server until it is answered.

Time that is lost to the server's faults does not count against the agent's time limit (see `core/clock.py`).
"""

import asyncio
import os
import random
import time
from contextlib import aclosing
from typing import Any

import httpx
from pydantic_core import to_json

from shellcamp.core import clock
from shellcamp.core.addresses import public_url
from shellcamp.core.errors import InputError, ModelError
from shellcamp.core.proxies import proxy_for
from shellcamp.models.chat_failures import Cause, ChatFailure, read_response
from shellcamp.recipe import ModelSettings

FIRST_WAIT_SECONDS = 0.5
"""The wait before the first retry. It doubles with each further one, up to `MAX_WAIT_SECONDS`."""
MAX_WAIT_SECONDS = 60
MAX_RETRY_AFTER_SECONDS = 900
"""If a server asks for a longer wait than this, the request fails instead."""
LEAST_PATIENCE_SECONDS = 10.0
"""Until its pace is known, a server that takes this long to answer is not thought to hang."""
_SHORT_REPLY_TOKENS = 64


class _ConnectionStack(httpx.AsyncBaseTransport):
    """A transport that gives each request an idle connection, or else a new one, and reads the whole reply.

    httpx's own pool compares all its connections with each other at every request. With 128 rollouts at once,
    that takes far longer than the rest of a turn.
    """

    def __init__(self, proxy: str | None, *, verify: bool) -> None:
        self._proxy = proxy
        self._ssl_context = httpx.create_ssl_context(verify=verify)
        self._all: list[httpx.AsyncHTTPTransport] = []
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._add_connection()

    def _add_connection(self) -> None:
        self._all.append(httpx.AsyncHTTPTransport(proxy=self._proxy, verify=self._ssl_context))
        self._idle.append(self._all[-1])

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if not self._idle:
            self._add_connection()
        connection = self._idle.pop()
        try:
            async with aclosing(await connection.handle_async_request(request)) as response:
                await response.aread()
            return response
        finally:
            self._idle.append(connection)

    async def aclose(self) -> None:
        for connection in self._all:
            await connection.aclose()


class ChatConnection:
    """The connections to one server, which all rollouts share."""

    def __init__(self, settings: ModelSettings) -> None:
        check_server(settings)
        self._settings = settings
        url = httpx.URL(settings.base_url)
        self._url = url.copy_with(
            path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        )
        self._proxy = proxy_for(settings.base_url)
        try:
            # Certificates are slow to load, and HTTP needs none.
            transport = _ConnectionStack(self._proxy, verify=url.scheme == "https")
        except OSError as error:
            raise InputError(
                f"the certificates cannot be loaded ({error}); correct or unset $SSL_CERT_FILE"
            ) from error
        key = os.environ.get(settings.api_key_env, "").strip()
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        self._client = httpx.AsyncClient(headers=headers, timeout=None, transport=transport)
        self._sent = 0
        self._in_flight = 0
        self._patience = LEAST_PATIENCE_SECONDS
        """The seconds within which a server that works, at the pace seen so far, would answer."""

    async def close(self) -> None:
        """Close all connections."""
        await self._client.aclose()

    def error(self, problem: str) -> ModelError:
        """Make the error for a problem that ends the rollout without a verdict."""
        through = f" (through the proxy {public_url(self._proxy)})" if self._proxy else ""
        if problem.startswith(("HTTP 401", "HTTP 403")):
            problem += f"; check ${self._settings.api_key_env}"
        return ModelError(f"{public_url(str(self._url.copy_with(query=None)))}{through}: {problem}")

    async def send(self, body: dict[str, Any], faults: list[str]) -> dict[str, Any] | ChatFailure:
        """Post the JSON `body`. Return the completion, or a failure that a retry would not mend.

        Any other failure is described in the list `faults` and retried, and the agent gets the lost time
        back. When the retries run out, ModelError is raised.
        """
        retries = self._settings.retries
        outage_seconds = 0.0
        for tried in range(retries + 1):
            began = time.monotonic()
            answer = await self._post_on_agents_clock(body)
            if not isinstance(answer, ChatFailure):
                return answer
            # The model spent this time writing, so the agent does not get it back.
            if answer.cause is Cause.MALFORMED_REPLY:
                return answer
            lost = time.monotonic() - began
            clock.refund(lost)
            if answer.cause in (Cause.CONTEXT_FULL, Cause.REFUSED):
                return answer
            faults.append(answer.description)
            backoff = min(FIRST_WAIT_SECONDS * 2 ** min(tried, 20), MAX_WAIT_SECONDS) * random.uniform(0.5, 1)
            wait = max(backoff, answer.retry_after or 0)
            if wait > MAX_RETRY_AFTER_SECONDS:
                raise self.error(f"{answer.description}; it asks to wait {wait:.0f} s, so resume after that")
            if answer.cause is not Cause.RATE_LIMIT:
                outage_seconds += lost + wait
            if tried == retries or outage_seconds > clock.seconds_left():
                break
            with clock.stopped():
                await asyncio.sleep(wait)
        raise self.error(f"{faults[-1]}, after {tried + 1} tries")

    async def _post_on_agents_clock(self, body: dict[str, Any]) -> dict[str, Any] | ChatFailure:
        """Post once. If the agent's time runs out meanwhile, find out whether the server was working.

        If the model was merely slow, the agent has used up its time and is graded. If the server hung, the
        rollout is an error with no reward. Only a reply tells the two apart, so it is awaited a little
        longer, and then thrown away.
        """
        began = time.monotonic()
        posting = asyncio.create_task(self._post(body))
        try:
            return await asyncio.shield(posting)
        except asyncio.CancelledError:
            deadline = clock.current()
            if deadline and deadline.expired():
                await asyncio.wait([posting], timeout=max(0, began + self._patience - time.monotonic()))
                problem = f"no answer in {time.monotonic() - began:.0f} s"
                if posting.done():
                    answer = posting.result()
                    if not isinstance(answer, ChatFailure) or answer.cause is Cause.MALFORMED_REPLY:
                        raise
                    problem = answer.description
                raise self.error(f"the agent's time ran out while it waited: {problem}") from None
            raise
        finally:
            posting.cancel()

    async def _post(self, body: dict[str, Any]) -> dict[str, Any] | ChatFailure:
        """Post once, within `model.timeout`. Every failure is returned, and none is raised."""
        began = time.monotonic()
        began_alone = self._in_flight == 0
        self._sent += 1
        number = self._sent
        self._in_flight += 1
        try:
            async with asyncio.timeout(self._settings.timeout):
                # A request holds the whole history, and `json.dumps` takes four times as long to write it.
                response = await self._client.post(self._url, content=to_json(body))
        except TimeoutError:
            return ChatFailure(Cause.OUTAGE, f"no answer within model.timeout = {self._settings.timeout:g} s")
        except Exception as error:  # httpx lets some errors through, such as those of a SOCKS proxy.
            return ChatFailure(Cause.OUTAGE, f"{type(error).__name__} {error}".strip())
        finally:
            self._in_flight -= 1
        answer = read_response(response)
        if not isinstance(answer, ChatFailure):
            self._note_pace(time.monotonic() - began, body, answer)
        elif answer.cause is Cause.CACHE_FULL and began_alone and self._sent == number:
            # No other request of ours shared the cache, so this one filled it by itself.
            return ChatFailure(Cause.CONTEXT_FULL, answer.description)
        return answer

    def _note_pace(self, seconds: float, body: dict[str, Any], completion: dict[str, Any]) -> None:
        """Learn from a reply that took `seconds` how long to wait before the server is thought to hang.

        That is twice the time that the reply would have taken, had it run to the limit on tokens.
        """
        match completion:
            case {"usage": {"completion_tokens": int(tokens)}}:
                limit = body.get("max_tokens") or body.get("max_completion_tokens") or 0
                # A short reply's time is mostly overhead, which does not grow with its length.
                seconds *= max(1, limit / max(tokens, _SHORT_REPLY_TOKENS))
        self._patience = max(self._patience, 2 * seconds)


def check_server(settings: ModelSettings) -> None:
    """Refuse a base URL or a key that no request could be made with."""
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
