"""The WebSockets /ws and /mcp. Each holds a session, which ends with it."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qs

from starlette.types import Receive, Scope, Send

from shellcamp.bridges.server import rpc
from shellcamp.bridges.server.messages import Json, Refusal, decode
from shellcamp.bridges.server.sessions import Session, Sessions

_LEFT = "The client left."
_FAREWELL_SECONDS = 5


class Connection:
    def __init__(self, sessions: Sessions, scope: Scope, receive: Receive, send: Send) -> None:
        self._sessions, self._receive, self._send = sessions, receive, send
        self._is_rpc = scope["path"].rstrip("/") == "/mcp"
        self._wanted = parse_qs(scope["query_string"].decode("latin-1")).get("session_id")

    async def run(self) -> None:
        await self._receive()
        await self._send({"type": "websocket.accept"})
        try:
            session = await self._session()
        except Refusal as refusal:
            await self._leave(refusal)
            return
        # It reads on while a step runs, or a dropped connection would go unnoticed until the step's end.
        reading = asyncio.create_task(self._read(session))
        try:
            await asyncio.wait([session.life])
        finally:
            reading.cancel()
            session.end(_LEFT)
        await self._leave(None if session.ended == _LEFT else Refusal("SESSION_ERROR", session.ended))

    async def _session(self) -> Session:
        session = self._sessions.find(self._wanted[0]) if self._wanted else await self._sessions.create()
        if session.attached:
            raise Refusal("SESSION_ERROR", "That session has a WebSocket already.")
        session.attached = True
        return session

    async def _read(self, session: Session) -> None:
        while (event := await self._receive())["type"] == "websocket.receive":
            await session.submit(partial(self._serve, session, event.get("text") or event.get("bytes") or ""))
        session.end(_LEFT)

    async def _serve(self, session: Session, text: str | bytes) -> None:
        try:
            reply = await (
                rpc.answer(self._sessions, text, session) if self._is_rpc else self._answer(session, text)
            )
        except Refusal as refusal:
            reply = self._error(refusal)
        try:
            if reply:
                async with asyncio.timeout(self._sessions.idle_seconds):  # It may have stopped reading.
                    await self._say(reply)
                return
        except OSError:
            pass
        session.ended = session.ended or _LEFT

    async def _answer(self, session: Session, text: str | bytes) -> Json | None:
        message = decode(text)
        match message.get("type"):
            case "step":
                return {"type": "observation", "data": await session.player.step(message.get("data"))}
            case "reset":
                data = message.get("data")
                return {"type": "observation", "data": await session.reset({} if data is None else data)}
            case "state":
                return {"type": "state", "data": session.state}
            case "mcp":
                return {"type": "mcp", "data": await rpc.answer(self._sessions, message.get("data"), session)}
            case "close":
                return None
        raise Refusal("UNKNOWN_TYPE", "A message's type is reset, step, state, mcp or close.")

    def _error(self, refusal: Refusal) -> Json:
        if self._is_rpc:
            return rpc.failure(refusal)
        return {"type": "error", "data": {"message": str(refusal), "code": refusal.code, **refusal.details}}

    async def _say(self, message: Json) -> None:
        await self._send({"type": "websocket.send", "text": json.dumps(message)})

    async def _leave(self, refusal: Refusal | None) -> None:
        with suppress(OSError, RuntimeError):  # The client has gone.
            async with asyncio.timeout(_FAREWELL_SECONDS):
                if refusal:
                    await self._say(self._error(refusal))
                await self._send({"type": "websocket.close", "code": 1000})
