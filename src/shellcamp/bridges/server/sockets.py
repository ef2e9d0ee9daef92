"""The WebSockets /ws and /mcp of `shellcamp serve`.

Each socket holds one client's session, which ends when the socket closes. /ws speaks OpenEnv, a protocol for
RL environments. A session's worker is the one asyncio task that does all of its work.
"""

import asyncio
import json
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qs

from starlette.types import Receive, Scope, Send

from shellcamp.bridges.server import rpc
from shellcamp.bridges.server.messages import Json, RequestRefused, decode
from shellcamp.bridges.server.sessions import ClientSession, SessionPool

_CLIENT_LEFT = "The client left."
_FAREWELL_SECONDS = 5
"""The time allowed for sending the last error and closing the socket."""
_NORMAL_CLOSURE = 1000


class WebSocketConnection:
    """One client's WebSocket. /ws carries OpenEnv's messages, and /mcp carries JSON-RPC."""

    def __init__(self, sessions: SessionPool, scope: Scope, receive: Receive, send: Send) -> None:
        self._sessions, self._receive, self._send = sessions, receive, send
        self._is_rpc = scope["path"].rstrip("/") == "/mcp"
        self._session_ids = parse_qs(scope["query_string"].decode("latin-1")).get("session_id")

    async def run(self) -> None:
        """Accept the socket, serve it until its session ends, and close it."""
        await self._receive()  # The first event is always the request to connect.
        await self._send({"type": "websocket.accept"})
        try:
            session = await self._attach()
        except RequestRefused as refusal:
            await self._close(refusal)
            return
        # Reading goes on while an action runs, so that a dropped connection is noticed at once.
        reading = asyncio.create_task(self._read(session))
        try:
            await asyncio.wait([session.worker])
        finally:
            reading.cancel()
            session.end(_CLIENT_LEFT)
        if session.end_reason == _CLIENT_LEFT:
            await self._close(None)
        else:
            await self._close(RequestRefused("SESSION_ERROR", session.end_reason))

    async def _attach(self) -> ClientSession:
        """Attach the socket to the session that its address names, or to a new one."""
        if self._session_ids:
            session = self._sessions.find(self._session_ids[0])
        else:
            session = await self._sessions.create()
        if session.attached:
            raise RequestRefused("SESSION_ERROR", "That session has a WebSocket already.")
        session.attached = True
        return session

    async def _read(self, session: ClientSession) -> None:
        """Queue each message for the session's worker, and end the session when the client disconnects."""
        while (event := await self._receive())["type"] == "websocket.receive":
            text = event.get("text") or event.get("bytes") or ""
            await session.submit(partial(self._serve, session, text))
        session.end(_CLIENT_LEFT)

    async def _serve(self, session: ClientSession, text: str | bytes) -> None:
        """Answer one message. The session ends if the client asks for that, or cannot be reached."""
        reply: Json | None
        try:
            if self._is_rpc:
                reply = await rpc.answer(self._sessions, text, session)
            else:
                reply = await self._answer(session, text)
        except RequestRefused as refusal:
            reply = self._error(refusal)
        if reply is None:
            session.end_after_job(_CLIENT_LEFT)
            return
        try:
            async with asyncio.timeout(self._sessions.idle_seconds):  # The client may have stopped reading.
                await self._send_json(reply)
        except OSError:  # This includes the TimeoutError.
            session.end_after_job(_CLIENT_LEFT)

    async def _answer(self, session: ClientSession, text: str | bytes) -> Json | None:
        """Return the reply to one of OpenEnv's messages, or None to the message `close`."""
        message = decode(text)
        match message.get("type"):
            case "step":
                return {"type": "observation", "data": await session.served.step(message.get("data"))}
            case "reset":
                data = message.get("data")
                return {"type": "observation", "data": await session.reset({} if data is None else data)}
            case "state":
                return {"type": "state", "data": session.state}
            case "mcp":
                return {"type": "mcp", "data": await rpc.answer(self._sessions, message.get("data"), session)}
            case "close":
                return None
        raise RequestRefused("UNKNOWN_TYPE", "A message's type is reset, step, state, mcp or close.")

    def _error(self, refusal: RequestRefused) -> Json:
        if self._is_rpc:
            return rpc.failure(refusal)
        return {"type": "error", "data": {"message": str(refusal), "code": refusal.code, **refusal.details}}

    async def _send_json(self, message: Json) -> None:
        await self._send({"type": "websocket.send", "text": json.dumps(message)})

    async def _close(self, refusal: RequestRefused | None) -> None:
        """Close the socket, after telling the client why if there is a refusal."""
        with suppress(OSError, RuntimeError):  # The client has gone.
            async with asyncio.timeout(_FAREWELL_SECONDS):
                if refusal:
                    await self._send_json(self._error(refusal))
                await self._send({"type": "websocket.close", "code": _NORMAL_CLOSURE})
