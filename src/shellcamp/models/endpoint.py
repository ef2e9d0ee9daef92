"""Offer one rollout's model to an outside program, as OpenAI's chat completions API.

This module opens no socket: its caller passes it each request, and carries the response back. A request may
be written as any client writes it, and fields that are not named here are ignored.
"""

import json
import time
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from shellcamp.core.records import Message, Tool, ToolCall, Turn
from shellcamp.core.validation import explain
from shellcamp.models.recorder import RecordingModel, Unrenderable
from shellcamp.models.wire import encodable, message_to_wire, read_arguments

MAX_REQUEST_BYTES = 4 << 20
MODEL_NAME = "shellcamp"
"""The name under which the model is listed. A request may give any name."""
_LISTED_MODEL = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "shellcamp"}


def _joined_text(content: object) -> object:
    """Make one string of content that may also be null or a list of parts."""
    if content is None:
        return ""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else None
        if not isinstance(text, str):
            raise ValueError("only parts of the type 'text' are supported")
        texts.append(text)
    return "".join(texts)


_Text = Annotated[str, BeforeValidator(_joined_text)]
_StopSequence = Annotated[str, Field(max_length=1000)]


class _WireFunction(BaseModel):
    """The `function` of a tool, which has `parameters`, or of a call, which has `arguments`."""

    name: _Text
    description: _Text = ""
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | str | None = None


class _WireToolOrCall(BaseModel):
    """An entry of a request's `tools`, or of a message's `tool_calls`."""

    id: _Text = ""
    function: _WireFunction

    def to_tool(self) -> Tool:
        function = self.function
        parameters = function.parameters or {"type": "object", "properties": {}}
        return Tool(name=function.name, description=function.description, parameters=parameters)

    def to_call(self) -> ToolCall:
        arguments = {} if self.function.arguments is None else self.function.arguments
        return ToolCall(id=self.id, name=self.function.name, arguments=read_arguments(arguments))


class _WireMessage(BaseModel):
    """An entry of a request's `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Text = ""
    reasoning_content: _Text = ""
    tool_calls: list[_WireToolOrCall] | None = None
    tool_call_id: str | None = None

    def to_message(self) -> Message:
        if self.role != "assistant":
            role = "system" if self.role == "developer" else self.role
            call_id = self.tool_call_id if role == "tool" else None
            return Message(role=role, content=self.content, tool_call_id=call_id)
        calls = tuple(call.to_call() for call in self.tool_calls or ())
        return Message(
            role="assistant", content=self.content, reasoning=self.reasoning_content, tool_calls=calls
        )


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """The body of a request for a chat completion. Sampling settings are the rollout's, and not read here."""

    model: str | None = None
    messages: Annotated[list[_WireMessage], Field(min_length=1)]
    tools: list[_WireToolOrCall] | None = None
    tool_choice: str | dict[str, Any] | None = None
    stop: Annotated[
        Annotated[list[_StopSequence], Field(max_length=16)] | None,
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @property
    def history(self) -> list[Message]:
        """The conversation, as shellcamp's messages."""
        return [message.to_message() for message in self.messages]

    @property
    def offered(self) -> list[Tool]:
        """The tools that the model may call. With the `tool_choice` "none", there are none."""
        if self.tool_choice == "none":
            return []
        return [tool.to_tool() for tool in self.tools or ()]


def read_request(body: bytes) -> ChatRequest:
    """Parse the body of a request, or raise ValueError with a message for the client."""
    try:
        # The round trip through JSON refuses NaN, and lets `encodable` mend every string at any depth.
        text = encodable(json.dumps(json.loads(body), ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    try:
        return ChatRequest.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(explain(error)) from None


class Response(NamedTuple):
    """An HTTP response, with its whole body."""

    status: int
    kind: str
    """The media type of the body."""
    body: str


def _json(content: object, status: int = 200) -> Response:
    """Make a response whose body is JSON."""
    return Response(status, "application/json", json.dumps(content))


def _refusal(status: int, code: str, message: str) -> Response:
    """Make an error response in the form that OpenAI's clients expect."""
    error = {"message": message[:1000], "type": "invalid_request_error", "param": None, "code": code}
    return _json({"error": error}, status)


async def answer(model: RecordingModel, method: str, path: str, body: bytes) -> Response:
    """Answer one HTTP request with the rollout's `model`. The caller must pass requests one at a time.

    `method`, `path` and `body` are the request's, such as "POST" and "/v1/chat/completions". A bad request
    gets an error response. If a budget is spent or the model fails, the exception is raised, which ends the
    rollout.
    """
    route = path.partition("?")[0].replace("//", "/").rstrip("/").removeprefix("/v1")
    if method == "GET" and route in ("/models", f"/models/{MODEL_NAME}"):
        return _json({"object": "list", "data": [_LISTED_MODEL]} if route == "/models" else _LISTED_MODEL)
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
            stop=[sequence for sequence in request.stop or () if sequence],
            max_tokens=request.max_completion_tokens or request.max_tokens,
        )
    # The program made a bad request. Raising would turn the rollout into an error, when it should be graded.
    except Unrenderable as error:
        return _refusal(400, "invalid_request", f"the model cannot take these messages: {error}")
    return _completion(request, turn, len(model.turns))


def _completion(request: ChatRequest, turn: Turn, number: int) -> Response:
    """Write a turn as a chat completion, or as a stream of events if the request asks for one."""
    message = message_to_wire(turn.reply)
    if turn.reply.tool_calls and not message["content"]:
        message["content"] = None
    for call, wire in zip(turn.reply.tool_calls, message.get("tool_calls", ()), strict=True):
        if isinstance(call.arguments, str):  # The agent must see the malformed arguments, not an empty call.
            wire["function"]["arguments"] = call.arguments
    finish = _finish_reason(turn)
    usage = {
        "prompt_tokens": turn.prompt_tokens,
        "completion_tokens": turn.tokens,
        "total_tokens": turn.prompt_tokens + turn.tokens,
    }
    head = {"id": f"chatcmpl-{number}", "created": int(time.time()), "model": request.model or MODEL_NAME}
    if not request.stream:
        choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": None}
        return _json(head | {"object": "chat.completion", "choices": [choice], "usage": usage})

    # The reply goes in one chunk, since only when it is whole is it known what is text and what is a call.
    if "tool_calls" in message:
        message["tool_calls"] = [{"index": index} | call for index, call in enumerate(message["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
    ]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return Response(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in (*events, "[DONE]")))


def _finish_reason(turn: Turn) -> str:
    """Say in OpenAI's words why a reply ended."""
    if turn.truncated:
        return "length"
    return "tool_calls" if turn.reply.tool_calls else "stop"
