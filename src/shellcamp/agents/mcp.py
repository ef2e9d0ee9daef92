"""The MCP agent: the tools agent's loop, with each call sent through the official MCP client.

MCP is the Model Context Protocol, by which a server offers tools to a model's client.
"""

import importlib.util
import json
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shellcamp.agents.tools import TOOLS, ToolsAgent
from shellcamp.core.errors import SandboxError
from shellcamp.core.extras import require_extra
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import RESULT_KEY, Result, Tool
from shellcamp.recipe import AgentSettings

if TYPE_CHECKING:
    from shellcamp.environments.mcp_server import Endpoint


def require_mcp() -> None:
    """Raise an error that names the extra to install, unless the `mcp` package is there."""
    require_extra("mcp", "MCP", "mcp")


def serve_mcp(
    environment: Environment, *, port: int = 0, timeout: float | None = None
) -> AbstractAsyncContextManager["Endpoint"]:
    """Serve a started environment's tools on loopback, to whoever has the endpoint's `url` and `token`.

    `timeout` limits each call. Leaving the block ends the calls still running, and raises any fault that
    the environment had in one.
    """
    require_mcp()
    from shellcamp.environments.mcp_server import serve_http

    return serve_http(environment, port=port, timeout=timeout)


class McpAgent(ToolsAgent):
    """An `Agent` that serves each environment over MCP, and then works on it as that server's client."""

    def __init__(self, settings: AgentSettings) -> None:
        require_mcp()
        super().__init__(settings)
        # The server is imported now, so that the time does not go on a rollout's clock.
        importlib.import_module("shellcamp.environments.mcp_server")

    async def run(self, environment: Environment, model: Model) -> str:
        async with serve_mcp(environment, timeout=self._settings.command_timeout) as endpoint:
            try:
                return await self._as_client(endpoint, environment.instruction, model)
            except ExceptionGroup as group:  # The client wraps every exception, even LimitReached.
                error: Exception = group
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                raise error from None

    async def _as_client(self, endpoint: "Endpoint", instruction: str, model: Model) -> str:
        """Connect to the endpoint, and run the loop on the tools that it lists."""
        import httpx2
        from mcp import Client, MCPError, types
        from mcp.client.streamable_http import streamable_http_client

        from shellcamp.environments.mcp_server import FAULT_KEY, MAX_REQUEST

        async def call(name: str, arguments: dict[str, Any]) -> Result:
            try:
                if len(json.dumps(arguments, allow_nan=False)) > MAX_REQUEST // 2:
                    raise ValueError("they are too long")
                answer = await client.call_tool(name, arguments)
            except ValueError as error:
                return Result(output=f"MCP cannot carry these arguments: {error}", exit_code=1)
            except MCPError as error:
                if error.code not in (types.PARSE_ERROR, types.INVALID_PARAMS):
                    raise SandboxError(f"the MCP server failed: {error}") from error
                return Result(output=f"MCP cannot carry these arguments: {error}", exit_code=1)
            text = answer.content[0]
            assert isinstance(text, types.TextContent) and answer.meta
            if answer.meta[FAULT_KEY]:
                # The environment has failed. On leaving its block, `serve_mcp` raises the real fault in place
                # of this.
                raise SandboxError(text.text)
            return Result(output=text.text, **answer.meta[RESULT_KEY])

        # No proxy may see the token. There is no TLS, and loading certificates would take 20 ms a rollout.
        http = httpx2.AsyncClient(headers=endpoint.headers, timeout=None, trust_env=False, verify=False)
        async with http, Client(streamable_http_client(endpoint.url, http_client=http)) as client:
            tools = [
                Tool(name=tool.name, description=tool.description or "", parameters=tool.input_schema)
                for tool in (await client.list_tools()).tools
            ]
            return await self.work(instruction, tools, call, model)


MCP = replace(TOOLS, make=McpAgent)
