"""OpenAI's chat completions, as a front for one rollout's model. Something else carries the bytes."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from shellcamp.core.records import Message, Tool, ToolCall, Turn
from shellcamp.core.validation import explain
from shellcamp.models.recorder import RecordingModel, Unrenderable
from shellcamp.models.wire import encodable, message_to_wire, read_arguments

MAX_REQUEST_BYTES = 4 << 20


def _text(content: object) -> object:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text", part.get("refusal")), str)):
            raise ValueError("only parts of the type 'text' are supported")
    return "".join(part.get("text", part.get("refusal")) for part in content)


_Text = Annotated[str, BeforeValidator(_text)]
_Stop = Annotated[str, Field(max_length=1000)]


class _Function(BaseModel):
    name: _Text
    description: _Text = ""
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | str | None = None


class _Entry(BaseModel):
    """A tool, or a call of one."""

    id: _Text = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Text = ""
    reasoning_content: _Text = ""
    tool_calls: list[_Entry] | None = None
    tool_call_id: str | None = None

    def read(self) -> Message:
        if self.role != "assistant":
            role = "system" if self.role == "developer" else self.role
            answers = self.tool_call_id if role == "tool" else None
            return Message(role=role, content=self.content, tool_call_id=answers)
        calls = [
            ToolCall(
                id=call.id,
                name=call.function.name,
                arguments=read_arguments({} if call.function.arguments is None else call.function.arguments),
            )
            for call in self.tool_calls or ()
        ]
        return Message(
            role="assistant", content=self.content, reasoning=self.reasoning_content, tool_calls=tuple(calls)
        )


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model: str | None = None
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Entry] | None = None
    tool_choice: str | dict[str, Any] | None = None
    stop: Annotated[
        Annotated[list[_Stop], Field(max_length=16)] | None,
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @property
    def history(self) -> list[Message]:
        return [message.read() for message in self.messages]

    @property
    def offered(self) -> list[Tool]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools or ()]
        no_arguments = {"type": "object", "properties": {}}
        return [
            Tool(name=each.name, description=each.description, parameters=each.parameters or no_arguments)
            for each in functions
        ]


def read_request(body: bytes) -> ChatRequest:
    """Raises ValueError, with a message for the client."""
    try:
        text = encodable(json.dumps(json.loads(body), ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    try:
        return ChatRequest.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(explain(error)) from None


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
