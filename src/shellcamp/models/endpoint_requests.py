"""A request for a chat completion, as any client may write it. Fields that are not named here are ignored."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.core.validation import explain
from shellcamp.models.wire import encodable, read_arguments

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
