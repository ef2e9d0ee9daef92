"""OpenAI's chat completions, as a front for one rollout's model. Something else carries the bytes."""

import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from shellcamp.core.records import Turn
from shellcamp.models.endpoint_requests import MAX_REQUEST_BYTES, ChatRequest, read_request
from shellcamp.models.recorder import RecordingModel, Unrenderable
from shellcamp.models.wire import message_to_wire

MODEL_NAME = "shellcamp"
_LISTED = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "shellcamp"}


class Response(NamedTuple):
    status: int
    kind: str
    body: str


def _json(content: object, status: int = 200) -> Response:
    return Response(status, "application/json", json.dumps(content))


def _refusal(status: int, code: str, message: str) -> Response:
    error = {"message": message[:1000], "type": "invalid_request_error", "param": None, "code": code}
    return _json({"error": error}, status)


async def answer(model: RecordingModel, method: str, path: str, body: bytes) -> Response:
    """One request at a time. A spent budget and a failing model are raised, to end the rollout."""
    route = path.partition("?")[0].replace("//", "/").rstrip("/").removeprefix("/v1")
    if method == "GET" and route in ("/models", f"/models/{MODEL_NAME}"):
        return _json({"object": "list", "data": [_LISTED]} if route == "/models" else _LISTED)
    if (method, route) != ("POST", "/chat/completions"):
        routes = "POST /v1/chat/completions or GET /v1/models"
        return _refusal(404, "unknown_url", f"there is no {method} {path[:200]}; use {routes}")
    if len(body) > MAX_REQUEST_BYTES:
        return _refusal(413, "request_too_large", f"a request may have {MAX_REQUEST_BYTES >> 20} MiB at most")
    try:
        request = read_request(body)
    except ValueError as error:
        return _refusal(400, "invalid_request", str(error))
    try:
        turn = await model.serve(
            request.history,
            request.offered,
            stop=list(filter(None, request.stop or ())),
            max_tokens=request.max_completion_tokens or request.max_tokens,
        )
    except Unrenderable as error:  # A request must not void a rollout.
        return _refusal(400, "invalid_request", f"the model cannot take these messages: {error}")
    return _completion(request, turn, len(model.turns))


def _completion(request: ChatRequest, turn: Turn, number: int) -> Response:
    message = message_to_wire(turn.reply)
    for call, wire in zip(turn.reply.tool_calls, message.get("tool_calls", ()), strict=True):
        message["content"] = message["content"] or None
        if isinstance(call.arguments, str):  # The agent must see the slip, and not an empty call.
            wire["function"]["arguments"] = call.arguments
    finish = "length" if turn.truncated else "tool_calls" if turn.reply.tool_calls else "stop"
    usage = {"prompt_tokens": turn.prompt_tokens, "completion_tokens": turn.tokens}
    usage["total_tokens"] = sum(usage.values())
    head = {"id": f"chatcmpl-{number}", "created": int(time.time()), "model": request.model or MODEL_NAME}
    if not request.stream:
        choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": None}
        return _json(head | {"object": "chat.completion", "choices": [choice], "usage": usage})
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else finish}]}
        for delta in _deltas(message)
    ]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return Response(200, "text/event-stream", "".join(f"data: {each}\n\n" for each in (*events, "[DONE]")))


def _deltas(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The reply is whole by now: only then is it known what is text and what is a call."""
    calls = [{"index": index} | call for index, call in enumerate(message.get("tool_calls", ()))]
    yield message | ({"tool_calls": calls} if calls else {})
    yield {}
