"""The server's HTTP routes, and the check of access that every request and WebSocket passes first.

The routes are those of OpenEnv, a protocol for RL environments. An episode is one attempt at a task.

FastAPI puts the names and docstrings of the route functions into the served /openapi.json.
"""

import json
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel
from starlette.types import ASGIApp, Receive, Scope, Send

from shellcamp.bridges.server import access, messages, rpc
from shellcamp.bridges.server.catalog import NAME, SPLIT, TaskCatalog
from shellcamp.bridges.server.messages import MAX_MESSAGE_BYTES, Json, RequestRefused, decode, parse
from shellcamp.bridges.server.sessions import SessionPool
from shellcamp.bridges.server.sockets import WebSocketConnection
from shellcamp.environments.kind import offers

_HTTP_STATUSES = {"INVALID_JSON": 400, "VALIDATION_ERROR": 422, "CAPACITY_REACHED": 503, "SESSION_ERROR": 503}
_NO_EPISODES = "HTTP keeps no episode from one request to the next; use the WebSocket /ws, or /mcp."


class _AsciiJsonResponse(Response):
    """A JSON response in ASCII.

    A text may hold half of a surrogate pair. UTF-8 cannot encode that, but JSON's ASCII escapes can.
    """

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


class _TaskQuery(BaseModel):
    """The body of a request to one of the routes that list tasks."""

    split: str = SPLIT
    index: int = -1
    start: int | None = None
    stop: int | None = None


def make_app(sessions: SessionPool, token: str) -> ASGIApp:
    """Make the ASGI application. Only /health is answered without a check of access."""
    http = FastAPI(
        title=NAME, version="1.0.0", docs_url=None, redoc_url=None, default_response_class=_AsciiJsonResponse
    )
    _add_episode_routes(http, sessions)
    _add_description_routes(http, sessions.catalog)
    _add_task_routes(http, sessions.catalog)

    @http.exception_handler(RequestRefused)
    async def refuse(_: Request, refusal: RequestRefused) -> Response:
        return _AsciiJsonResponse(
            {"detail": str(refusal), "code": refusal.code}, _HTTP_STATUSES.get(refusal.code, 500)
        )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].rstrip("/")
        is_http = scope["type"] == "http"
        obstacle = None if is_http and path == "/health" else access.obstacle(scope, token)
        if is_http and obstacle:
            status, reason = obstacle
            await _AsciiJsonResponse({"detail": reason}, status)(scope, receive, send)
        elif is_http:
            await http(scope, receive, send)
        elif obstacle or path not in ("/ws", "/mcp"):
            await send({"type": "websocket.close"})
        else:
            await WebSocketConnection(sessions, scope, receive, send).run()

    return app


async def _read_body(request: Request) -> bytes:
    """Read a request's body, and refuse it as soon as it is too large."""
    body = bytearray()
    more = True
    while more:
        event = await request.receive()
        body += event.get("body", b"")
        more = event.get("more_body", False)
        if len(body) > MAX_MESSAGE_BYTES:
            raise HTTPException(413, f"A request holds at most {MAX_MESSAGE_BYTES >> 20} MiB.")
    return bytes(body)


def _add_episode_routes(http: FastAPI, sessions: SessionPool) -> None:
    """Add the routes that OpenEnv has for playing an episode over HTTP."""

    @http.post("/reset", response_model=None)
    async def reset(request: Request) -> Json:
        """The first observation of an episode, which is closed at once."""
        data = decode(await _read_body(request) or "{}")
        session = await sessions.create()
        try:
            return await session.run(lambda: session.reset(data))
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
        return await rpc.answer(sessions, await _read_body(request))


def _add_description_routes(http: FastAPI, catalog: TaskCatalog) -> None:
    """Add the routes that describe the server and its messages."""
    has_terminal = any(offers(task, "shell") for task in catalog.tasks)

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
            "action": messages.Action if has_terminal else messages.ToolAction,
            "observation": messages.Observation if has_terminal else messages.ToolObservation,
            "reset_observation": messages.Observation,
            "state": messages.State,
        }
        return {name: part.model_json_schema() for name, part in parts.items()}


def _add_task_routes(http: FastAPI, catalog: TaskCatalog) -> None:
    """Add the routes that list the tasks."""

    async def read_query(name: str, request: Request) -> _TaskQuery:
        if name.lower() != NAME:
            raise HTTPException(404, f"The only environment is {NAME!r}.")
        query = parse(_TaskQuery, decode(await _read_body(request) or "{}"))
        if query.split != SPLIT:
            raise HTTPException(400, f"The only split is {SPLIT!r}.")
        return query

    @http.get("/list_environments")
    async def list_environments() -> list[str]:
        return [NAME]

    @http.get("/{name}/splits")
    async def splits(name: str, request: Request) -> list[Json]:
        await read_query(name, request)
        return [{"name": SPLIT, "type": "validation"}]

    @http.post("/{name}/tasks", response_model=None)
    async def tasks(name: str, request: Request) -> Response:
        await read_query(name, request)
        return _AsciiJsonResponse({"tasks": catalog.rows, "env_name": NAME})

    @http.post("/{name}/num_tasks")
    async def num_tasks(name: str, request: Request) -> Json:
        await read_query(name, request)
        return {"num_tasks": len(catalog.rows)}

    @http.post("/{name}/task", response_model=None)
    async def task(name: str, request: Request) -> Json:
        query = await read_query(name, request)
        catalog.check_index(query.index)
        return {"task": catalog.rows[query.index]}

    @http.post("/{name}/task_range", response_model=None)
    async def task_range(name: str, request: Request) -> Response:
        query = await read_query(name, request)
        return _AsciiJsonResponse({"tasks": catalog.rows[query.start : query.stop]})
