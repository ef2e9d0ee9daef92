"""The server's routes."""

import json
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

from shellcamp.bridges.server import access, messages, rpc
from shellcamp.bridges.server.catalog import NAME, SPLIT, Catalog
from shellcamp.bridges.server.messages import MAX_MESSAGE, Json, Refusal, decode, parse
from shellcamp.bridges.server.sessions import Sessions
from shellcamp.bridges.server.sockets import Connection
from shellcamp.environments.kind import offers

_STATUSES = {"INVALID_JSON": 400, "VALIDATION_ERROR": 422, "CAPACITY_REACHED": 503, "SESSION_ERROR": 503}
_NO_EPISODES = "HTTP keeps no episode from one request to the next; use the WebSocket /ws, or /mcp."


class _Reply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # In ASCII, which can spell half of a surrogate pair.


class _Query(BaseModel):
    split: str = SPLIT
    index: int = -1
    start: int | None = None
    stop: int | None = None


def make_app(sessions: Sessions, token: str) -> ASGIApp:
    http = FastAPI(title=NAME, version="1.0.0", docs_url=None, redoc_url=None, default_response_class=_Reply)
    _add_episodes(http, sessions)
    _add_descriptions(http, sessions.catalog)
    _add_discovery(http, sessions.catalog)

    @http.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return _Reply({"detail": str(refusal), "code": refusal.code}, _STATUSES.get(refusal.code, 500))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path, is_http = scope["path"].rstrip("/"), scope["type"] == "http"
        obstacle = None if is_http and path == "/health" else access.obstacle(scope, token)
        if is_http:
            await (_Reply({"detail": obstacle[1]}, obstacle[0]) if obstacle else http)(scope, receive, send)
        elif obstacle or path not in ("/ws", "/mcp"):
            await send({"type": "websocket.close"})
        else:
            await Connection(sessions, scope, receive, send).run()

    return app


async def _body(request: Request) -> bytes:
    body, more = bytearray(), True
    while more:
        event = await request.receive()
        body += event.get("body", b"")
        more = event.get("more_body", False)
        if len(body) > MAX_MESSAGE:
            raise HTTPException(413, f"A request holds at most {MAX_MESSAGE >> 20} MiB.")
    return bytes(body)


def _add_episodes(http: FastAPI, sessions: Sessions) -> None:
    @http.post("/reset", response_model=None)
    async def reset(request: Request) -> Json:
        """The first observation of an episode, which is closed at once."""
        data, session = decode(await _body(request) or "{}"), await sessions.create()
        try:
            return await session.do(lambda: session.reset(data))
        finally:
            await session.close()

    @http.post("/step")
    async def step() -> None:
        """Refused: on a new environment each time, work would be lost and then graded as a zero."""
        raise HTTPException(400, _NO_EPISODES)

    @http.get("/state")
    async def state() -> messages.State:
        return messages.State()

    @http.post("/mcp", response_model=None)
    async def mcp(request: Request) -> Json:
        return await rpc.answer(sessions, await _body(request))


def _add_descriptions(http: FastAPI, catalog: Catalog) -> None:
    terminal = any(offers(task, "shell") for task in catalog.tasks)

    @http.get("/health")
    async def health() -> Json:
        return {"status": "healthy"}

    @http.get("/metadata")
    async def metadata() -> Json:
        description = f"Tasks served by shellcamp: {len(catalog.tasks)}. Choose one with reset's task_id."
        return {"name": NAME, "description": description, "version": version("shellcamp")}

    @http.get("/schema")
    async def schema() -> Json:
        parts: dict[str, type[BaseModel]] = {
            "action": messages.Action if terminal else messages.ToolAction,
            "observation": messages.Observation if terminal else messages.ToolObservation,
            "reset_observation": messages.Observation,
            "state": messages.State,
        }
        return {name: part.model_json_schema() for name, part in parts.items()}


def _add_discovery(http: FastAPI, catalog: Catalog) -> None:
    async def asked(name: str, request: Request) -> _Query:
        if name.lower() != NAME:
            raise HTTPException(404, f"The only environment is {NAME!r}.")
        if (query := parse(_Query, decode(await _body(request) or "{}"))).split != SPLIT:
            raise HTTPException(400, f"The only split is {SPLIT!r}.")
        return query

    @http.get("/list_environments")
    async def list_environments() -> list[str]:
        return [NAME]

    @http.get("/{name}/splits")
    async def splits(name: str, request: Request) -> list[Json]:
        await asked(name, request)
        return [{"name": SPLIT, "type": "validation"}]

    @http.post("/{name}/tasks", response_model=None)
    async def tasks(name: str, request: Request) -> Response:
        await asked(name, request)
        return _Reply({"tasks": catalog.rows, "env_name": NAME})

    @http.post("/{name}/num_tasks")
    async def num_tasks(name: str, request: Request) -> Json:
        await asked(name, request)
        return {"num_tasks": len(catalog.rows)}

    @http.post("/{name}/task", response_model=None)
    async def task(name: str, request: Request) -> Json:
        return {"task": catalog.rows[catalog.checked((await asked(name, request)).index)]}

    @http.post("/{name}/task_range", response_model=None)
    async def task_range(name: str, request: Request) -> Response:
        query = await asked(name, request)
        return _Reply({"tasks": catalog.rows[query.start : query.stop]})
