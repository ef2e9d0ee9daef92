"""Serve an environment's tools over MCP, and nothing else of it. Needs the `mcp` extra."""

import asyncio
import os
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import chain
from typing import Any, Protocol

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from shellcamp.core.records import FAILED, RESULT_KEY, Result, Tool, no_such_tool
from shellcamp.environments.web import listen, serving

MAX_REQUEST = 4 << 20
FAULT_KEY = "shellcamp/fault"
"""In a result's `_meta`: whether the environment has failed, so that no further call can work."""


class Served(Protocol):
    """The part of an Environment that a client reaches."""

    @property
    def instruction(self) -> str: ...

    @property
    def tools(self) -> Sequence[Tool]: ...

    async def call(
        self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None
    ) -> Result: ...


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"}


class _Handlers:
    def __init__(self, environment: Served, timeout: float | None) -> None:
        self._environment, self._timeout = environment, timeout
        self._turn = asyncio.Lock()  # Clients may call in parallel, which no environment expects.
        self._running: set[asyncio.Task[Result]] = set()
        self.fault: Exception | None = None

    async def list_tools(self, context: object, params: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=t.name, description=t.description, input_schema=t.parameters | {"type": "object"})
            for t in self._environment.tools
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(self, context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        # In a task of its own: the library cancels again at each await, which would cut a clean-up short.
        work = asyncio.create_task(self._call(params.name, params.arguments or {}))
        self._running.add(work)
        work.add_done_callback(self._running.discard)
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:
            _cancel_once(work)
            raise
        result = Result(output="The server is closing.", exit_code=1) if work.cancelled() else work.result()
        flags = result.model_dump(exclude={"output", "request"})
        texts = [result.output, "[stopped at its time limit]"] if result.timed_out else [result.output]
        return types.CallToolResult(
            content=[types.TextContent(text=text) for text in texts],
            is_error=bool(result.exit_code or result.timed_out),
            _meta={RESULT_KEY: flags, FAULT_KEY: self.fault is not None},
        )

    async def _call(self, name: str, arguments: dict[str, Any]) -> Result:
        async with self._turn:
            if name not in (names := [tool.name for tool in self._environment.tools]):
                return no_such_tool(name, names)
            try:
                if not self.fault:
                    return await self._environment.call(name, arguments, timeout=self._timeout)
            except Exception as error:  # Its text may name the task's files, so the client is not told.
                self.fault = error
            return FAILED

    async def stop(self) -> None:
        for work in self._running:
            _cancel_once(work)
        await asyncio.gather(*self._running, return_exceptions=True)


def _cancel_once(work: "asyncio.Task[Any]") -> None:
    if not work.cancelling():
        work.cancel()


@asynccontextmanager
async def _server(environment: Served, timeout: float | None) -> AsyncIterator[tuple[Server[Any], _Handlers]]:
    """A fault of the environment is raised on the way out, so that it is never graded as the agent's."""
    handlers = _Handlers(environment, timeout)
    server: Server[Any] = Server(
        "shellcamp",
        version=version("shellcamp"),
        instructions=environment.instruction,
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
    )
    server.middleware.clear()  # It holds the library's tracing.
    try:
        yield server, handlers
    finally:
        await handlers.stop()
        if handlers.fault:
            raise handlers.fault


async def _input_lines() -> AsyncIterator[str]:
    """The library's own reader cannot be cancelled, so Ctrl-C would wait for the client's next line."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()

    def read() -> None:
        with suppress(RuntimeError), open(os.dup(0), "rb") as file:  # The loop may have closed.
            for line in chain(file, [b""]):
                loop.call_soon_threadsafe(lines.put_nowait, line)

    threading.Thread(target=read, name="shellcamp-mcp", daemon=True).start()
    while line := await lines.get():
        yield line.decode(errors="replace")


async def serve_stdio(environment: Served) -> None:
    """Until the client closes this program's input."""
    lines: Any = _input_lines()
    async with _server(environment, None) as (server, _), stdio_server(lines) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


@asynccontextmanager
async def serve_http(
    environment: Served, *, port: int = 0, timeout: float | None = None
) -> AsyncIterator[Endpoint]:
    listener = listen("127.0.0.1", port)
    endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", secrets.token_urlsafe(32))
    with listener:
        async with _server(environment, timeout) as (server, handlers):
            # In a task of its own, or the library's task group would wrap the caller's exceptions.
            listening = asyncio.create_task(_listen(server, listener, endpoint, over := asyncio.Event()))
            try:
                yield endpoint
            finally:
                over.set()
                await handlers.stop()
                await listening


async def _listen(
    server: Server[Any], listener: socket.socket, endpoint: Endpoint, over: asyncio.Event
) -> None:
    manager = StreamableHTTPSessionManager(
        server, json_response=True, stateless=True, max_request_body_size=MAX_REQUEST
    )
    wanted = endpoint.headers["Authorization"].encode()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if not secrets.compare_digest(dict(scope["headers"]).get(b"authorization", b""), wanted):
            await PlainTextResponse("Send Authorization: Bearer TOKEN.", 401)(scope, receive, send)
        elif scope["path"].rstrip("/") != "/mcp":
            await PlainTextResponse("The only path is /mcp.", 404)(scope, receive, send)
        elif scope["method"] != "POST" or over.is_set():  # A GET would hold a stream that stays empty.
            await PlainTextResponse("", 405, {"Allow": "POST"})(scope, receive, send)
        else:
            await manager.handle_request(scope, receive, send)

    async with manager.run(), serving(app, listener, ws="none"):
        await over.wait()
