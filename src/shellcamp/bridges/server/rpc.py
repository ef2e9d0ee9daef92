"""The route /mcp of `shellcamp serve`: JSON-RPC calls that list and call a task's tools.

OpenEnv, the protocol for RL environments that the server speaks, has its own dialect of the Model Context
Protocol (MCP). In it, a client creates a session and then names that session in each call. Standard MCP is
spoken by `shellcamp mcp`. A session's worker is the one asyncio task that does all of its work.
"""

from typing import Literal

from pydantic import BaseModel

from shellcamp.bridges.server.messages import Json, RequestRefused, ToolAction, decode, parse
from shellcamp.bridges.server.sessions import ClientSession, SessionPool

_CODES = {"INVALID_JSON": -32700, "UNKNOWN_TYPE": -32601, "VALIDATION_ERROR": -32602}
"""The JSON-RPC error code for each of OpenEnv's error codes."""
_INVALID_REQUEST = -32600
_SERVER_ERROR = -32000
_METHODS = ("openenv/session/create", "openenv/session/close", "tools/list", "tools/call")


class _RpcRequest(BaseModel):
    jsonrpc: Literal["2.0"]
    method: str
    params: Json = {}
    id: str | int | None = None


def failure(refusal: RequestRefused, request_id: str | int | None = None, code: int | None = None) -> Json:
    """Return the JSON-RPC error for a refused request. Without `code`, the refusal's own code decides."""
    error = {"code": code or _CODES.get(refusal.code, _SERVER_ERROR), "message": str(refusal)}
    return {"jsonrpc": "2.0", "id": request_id, "error": error | {"data": refusal.details or None}}


async def answer(sessions: SessionPool, message: object, socket_session: ClientSession | None = None) -> Json:
    """Return the JSON-RPC result or error for a message, which may be text or may be decoded already.

    For a message from a WebSocket, pass that socket's session, and call this from the session's worker.
    """
    try:
        request = parse(_RpcRequest, decode(message) if isinstance(message, str | bytes) else message)
    except RequestRefused as refusal:
        return failure(refusal, code=None if refusal.code == "INVALID_JSON" else _INVALID_REQUEST)
    try:
        if request.method not in _METHODS:
            raise RequestRefused(
                "UNKNOWN_TYPE", f"There is no such method; choose from {', '.join(_METHODS)}."
            )
        if socket_session:
            result = await _in_session(socket_session, request)
        else:
            result = await _over_http(sessions, request)
    except RequestRefused as refusal:
        return failure(refusal, request.id)
    return {"jsonrpc": "2.0", "id": request.id, "result": result}


async def _over_http(sessions: SessionPool, request: _RpcRequest) -> Json:
    """Run a request in the session that it names, or in a new one."""
    session_id = request.params.get("session_id")
    if request.method == "openenv/session/close":
        await sessions.find(session_id).close()
        return {"session_id": session_id, "closed": True}
    if session_id and request.method != "openenv/session/create":
        session = sessions.find(session_id)
        return await session.run(lambda: _in_session(session, request))
    if request.method == "tools/call":
        raise RequestRefused(
            "VALIDATION_ERROR", "tools/call needs the session_id that openenv/session/create gives."
        )
    # The new session stays open only if the client asked for one, and gets its id.
    session = await sessions.create()
    kept = False
    try:
        result = await session.run(lambda: _in_session(session, request))
        kept = request.method == "openenv/session/create"
        return result
    finally:
        if not kept:
            await session.close()


async def _in_session(session: ClientSession, request: _RpcRequest) -> Json:
    """Run a request in a session's worker.

    If no episode has begun, the parameters choose its task, as those of OpenEnv's `reset` do.
    """
    params = request.params
    if request.method == "openenv/session/close":
        raise RequestRefused("VALIDATION_ERROR", "To end the session of a WebSocket, close that.")
    if request.method == "openenv/session/create":
        if params:
            await session.reset(params)
        return {"session_id": session.id}
    if not session.started:
        await session.reset(params)
    if request.method == "tools/list":
        return {"tools": [tool | {"inputSchema": tool["input_schema"]} for tool in session.served.tools()]}
    return await _call_tool(session, params)


async def _call_tool(session: ClientSession, params: Json) -> Json:
    """Call a tool. A call that fails is a JSON-RPC error, unless the episode is done."""
    given = {"type": "call_tool", "tool_name": params.get("name"), "arguments": params.get("arguments") or {}}
    action = parse(ToolAction, given)
    reply = await session.served.call(action.tool_name, action.arguments)
    observation = reply.pop("observation")
    if observation["error"] and not reply["done"]:
        unknown = observation["error"]["error_type"] == "tool_not_found"
        raise RequestRefused(
            "VALIDATION_ERROR" if unknown else "EXECUTION_ERROR", observation["error"]["message"]
        )
    result: Json = observation["result"] | reply | {"info": session.served.verdict()}
    return result
