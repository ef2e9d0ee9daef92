"""Run a web server on the caller's event loop. This module needs uvicorn."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn

from shellcamp.core.errors import InputError

_BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket, or raise InputError. Port 0 is any free one."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).split(" (while")[0]
        raise InputError(f"port {port}: cannot be listened on ({host}: {reason}); pick another") from error
    # Without this, each reply waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@asynccontextmanager
async def serving(app: Any, listener: socket.socket, **options: Any) -> AsyncIterator[None]:
    """Serve an ASGI app on the socket while the block runs. The `options` are uvicorn's."""
    quiet: dict[str, Any] = {"lifespan": "off", "log_config": None, "access_log": False}
    # If headers such as X-Forwarded-For were trusted, a client on loopback could give any address as its own.
    config = uvicorn.Config(
        app, backlog=_BACKLOG, timeout_graceful_shutdown=1, proxy_headers=False, **quiet, **options
    )
    config.load()
    web = uvicorn.Server(config)
    web.lifespan = config.lifespan_class(config)
    await web.startup([listener])  # `serve` would take over the program's signals.
    try:
        yield
    finally:
        await web.shutdown([listener])
