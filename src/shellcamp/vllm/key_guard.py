"""Middleware that makes every route of a vLLM server ask for its API key.

vLLM itself asks only under /v1 and the like, so anyone who reached the port could replace the weights or
call into the workers. A copy of this file runs inside vLLM's Python, so it imports nothing of ours.
"""

import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

_OPEN_ROUTES = ("/health", "/metrics")


class KeyGuard:
    """Wraps an ASGI app, and refuses each request that lacks the key in $VLLM_API_KEY."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        needs_key = scope["type"] != "lifespan" and scope["path"] not in _OPEN_ROUTES
        if not needs_key or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"Unauthorized"})
