"""Serve an environment's tools over MCP, on stdio or on HTTP. This module needs the `mcp` extra.

MCP is the Model Context Protocol, by which agent programs list and call tools. A client gets the instruction
and the tools. It cannot reach the solution, the grading or an error's text.
"""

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
"""The most bytes that the body of an HTTP request may have."""
FAULT_KEY = "shellcamp/fault"
"""The key of a result's `_meta` that tells whether the environment has failed, so that no call can work."""


class ServedEnvironment(Protocol):
    """The part of an Environment that a client reaches."""

    @property
    def instruction(self) -> str:
        """What the client is asked to do."""

    @property
    def tools(self) -> Sequence[Tool]:
        """The tools that the client may call."""

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """Use one of the tools."""


@dataclass(frozen=True)
class Endpoint:
    """The address of an MCP server on HTTP, and the bearer token that it demands."""

    url: str
    token: str = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        """The headers that a client must send with each request."""
        return {"Authorization": f"Bearer {self.token}"}


class _ToolHandlers:
    """Answers a client's requests to list and call tools."""

    def __init__(self, environment: ServedEnvironment, timeout: float | None) -> None:
        self._environment = environment
        self._timeout = timeout
        self._lock = asyncio.Lock()  # Clients may call in parallel, which no environment expects.
        self._running: set[asyncio.Task[Result]] = set()
        self.fault: Exception | None = None
        """The exception that the environment raised. Every later call fails without reaching it."""

    async def list_tools(self, context: object, params: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=tool.name,
                description=tool.description,
                input_schema=tool.parameters | {"type": "object"},
            )
            for tool in self._environment.tools
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(self, context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        # The call runs in an asyncio task of its own, because the library cancels again at each await,
        # which would cut the environment's clean-up short.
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
        async with self._lock:
            names = [tool.name for tool in self._environment.tools]
            if name not in names:
                return no_such_tool(name, names)
            try:
                if not self.fault:
                    return await self._environment.call(name, arguments, timeout=self._timeout)
            except Exception as error:  # Its text may name the task's files, so the client is not told.
                self.fault = error
            return FAILED

    async def stop(self) -> None:
        """Cancel the calls that are running, and wait until they have cleaned up."""
        for work in self._running:
            _cancel_once(work)
        await asyncio.gather(*self._running, return_exceptions=True)


def _cancel_once(work: "asyncio.Task[Any]") -> None:
    if not work.cancelling():
        work.cancel()


@asynccontextmanager
async def _server(
    environment: ServedEnvironment, timeout: float | None
) -> AsyncIterator[tuple[Server[Any], _ToolHandlers]]:
    """Make an MCP server for the environment.

    A fault of the environment is raised when the block ends, so that it is never graded as the agent's.
    """
    handlers = _ToolHandlers(environment, timeout)
    server: Server[Any] = Server(
        "shellcamp",
        version=version("shellcamp"),
        instructions=environment.instruction,
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
    )
    server.middleware.clear()  # This turns the library's tracing off.
    try:
        yield server, handlers
    finally:
        await handlers.stop()
        if handlers.fault:
            raise handlers.fault


async def _input_lines() -> AsyncIterator[str]:
    """Yield the lines of stdin, which a thread reads.

    The library's own reader cannot be cancelled, so Ctrl-C would wait for the client's next line.
    """
    loop = asyncio.get_running_loop()
    lines = asyncio.Queue[bytes]()

    def read() -> None:
        with suppress(RuntimeError), open(os.dup(0), "rb") as file:  # The loop may have closed.
            for line in chain(file, [b""]):  # The empty line marks the end.
                loop.call_soon_threadsafe(lines.put_nowait, line)

    threading.Thread(target=read, name="shellcamp-mcp", daemon=True).start()
    while line := await lines.get():
        yield line.decode(errors="replace")


async def serve_stdio(environment: ServedEnvironment) -> None:
    """Serve the tools on stdin and stdout, until the client closes this program's input."""
    lines: Any = _input_lines()
    async with _server(environment, None) as (server, _), stdio_server(lines) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


@asynccontextmanager
async def serve_http(
    environment: ServedEnvironment, *, port: int = 0, timeout: float | None = None
) -> AsyncIterator[Endpoint]:
    """Serve the tools on loopback while the block runs. Port 0 is any free one; `timeout` limits a call."""
    listener = listen("127.0.0.1", port)
    endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", secrets.token_urlsafe(32))
    with listener:
        async with _server(environment, timeout) as (server, handlers):
            closing = asyncio.Event()
            # Without an asyncio task of its own, the library's task group would wrap the caller's exceptions.
            listening = asyncio.create_task(_listen(server, listener, endpoint, closing))
            try:
                yield endpoint
            finally:
                closing.set()
                await handlers.stop()
                await listening


async def _listen(
    server: Server[Any], listener: socket.socket, endpoint: Endpoint, closing: asyncio.Event
) -> None:
    """Pass the requests that carry the token to the MCP server, until `closing` is set."""
    manager = StreamableHTTPSessionManager(
        server, json_response=True, stateless=True, max_request_body_size=MAX_REQUEST
    )
    wanted = endpoint.headers["Authorization"].encode()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if not secrets.compare_digest(dict(scope["headers"]).get(b"authorization", b""), wanted):
            await PlainTextResponse("Send Authorization: Bearer TOKEN.", 401)(scope, receive, send)
        elif scope["path"].rstrip("/") != "/mcp":
            await PlainTextResponse("The only path is /mcp.", 404)(scope, receive, send)
        elif scope["method"] != "POST" or closing.is_set():  # A GET would hold a stream that stays empty.
            await PlainTextResponse("", 405, {"Allow": "POST"})(scope, receive, send)
        else:
            await manager.handle_request(scope, receive, send)

    async with manager.run(), serving(app, listener, ws="none"):
        await closing.wait()
