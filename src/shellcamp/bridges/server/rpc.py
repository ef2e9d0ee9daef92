"""OpenEnv's /mcp: JSON-RPC, with sessions of its own kind. `shellcamp mcp` speaks the standard."""

from typing import Literal

from pydantic import BaseModel

from shellcamp.bridges.server.messages import Json, Refusal, ToolAction, decode, parse
from shellcamp.bridges.server.sessions import Session, Sessions

_CODES = {"INVALID_JSON": -32700, "UNKNOWN_TYPE": -32601, "VALIDATION_ERROR": -32602}
_INVALID_REQUEST, _SERVER_ERROR = -32600, -32000
_METHODS = ("openenv/session/create", "openenv/session/close", "tools/list", "tools/call")


class _Request(BaseModel):
    jsonrpc: Literal["2.0"]
    method: str
    params: Json = {}
    id: str | int | None = None


def failure(refusal: Refusal, number: str | int | None = None, code: int | None = None) -> Json:
    error = {"code": code or _CODES.get(refusal.code, _SERVER_ERROR), "message": str(refusal)}
    return {"jsonrpc": "2.0", "id": number, "error": error | {"data": refusal.details or None}}


async def answer(sessions: Sessions, message: object, own: Session | None = None) -> Json:
    """`own` is the session of the WebSocket that it came through, whose task this runs in."""
    try:
        request = parse(_Request, decode(message) if isinstance(message, str | bytes) else message)
    except Refusal as refusal:
        return failure(refusal, code=None if refusal.code == "INVALID_JSON" else _INVALID_REQUEST)
    try:
        if request.method not in _METHODS:
            raise Refusal("UNKNOWN_TYPE", f"There is no such method; choose from {', '.join(_METHODS)}.")
        result = await (_in_session(own, request) if own else _over_http(sessions, request))
    except Refusal as refusal:
        return failure(refusal, request.id)
    return {"jsonrpc": "2.0", "id": request.id, "result": result}


async def _over_http(sessions: Sessions, request: _Request) -> Json:
    named = request.params.get("session_id")
    if request.method == "openenv/session/close":
        await sessions.find(named).close()
        return {"session_id": named, "closed": True}
    if named and request.method != "openenv/session/create":
        session = sessions.find(named)
        return await session.do(lambda: _in_session(session, request))
    if request.method == "tools/call":
        raise Refusal(
            "VALIDATION_ERROR", "tools/call needs the session_id that openenv/session/create gives."
        )
    session, kept = await sessions.create(), False
    try:
        result = await session.do(lambda: _in_session(session, request))
        kept = request.method == "openenv/session/create"
        return result
    finally:
        if not kept:
            await session.close()


async def _in_session(session: Session, request: _Request) -> Json:
    """Its parameters may choose the task, as those of a reset do."""
    params = request.params
    if request.method == "openenv/session/close":
        raise Refusal("VALIDATION_ERROR", "To end the session of a WebSocket, close that.")
    if request.method == "openenv/session/create":
        if params:
            await session.reset(params)
        return {"session_id": session.id}
    if not session.started:
        await session.reset(params)
    if request.method == "tools/list":
        return {"tools": [tool | {"inputSchema": tool["input_schema"]} for tool in session.player.tools()]}
    given = {"type": "call_tool", "tool_name": params.get("name"), "arguments": params.get("arguments") or {}}
    action = parse(ToolAction, given)
    reply = await session.player.call(action.tool_name, action.arguments)
    seen = reply.pop("observation")
    if seen["error"] and not reply["done"]:
        unknown = seen["error"]["error_type"] == "tool_not_found"
        raise Refusal("VALIDATION_ERROR" if unknown else "EXECUTION_ERROR", seen["error"]["message"])
    result: Json = seen["result"] | reply | {"info": session.player.verdict()}
    return result
