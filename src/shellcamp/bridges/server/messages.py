"""The messages that clients of `shellcamp serve` send and get.

The fields are named as in OpenEnv, a protocol for RL environments in which a step is one action of the
client. Those for terminals are named as in tbench2_env, OpenEnv's own environment for Terminal-Bench 2. The
route /schema serves the names of the classes and each `description`, and a client may show those to a model.
"""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shellcamp.core.records import Tool
from shellcamp.core.validation import explain

MAX_MESSAGE_BYTES = 4 << 20
Json = dict[str, Any]
"""A JSON object."""
Name = Annotated[str, Field(max_length=255)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
M = TypeVar("M", bound=BaseModel)


class RequestRefused(Exception):
    """An error for the client, with one of OpenEnv's codes. Its text must not reveal a task's secrets."""

    def __init__(self, code: str, message: str, **details: object) -> None:
        """`code` is one such as "VALIDATION_ERROR", and `details` are further fields of the error's JSON."""
        super().__init__(message)
        self.code, self.details = code, details


def _drop_description(schema: Json) -> None:
    schema.pop("description", None)


_DOCSTRING_NOT_SERVED = ConfigDict(json_schema_extra=_drop_description)
"""Keeps the docstring of a class out of its JSON schema, where pydantic would put it."""


class Reset(BaseModel):
    """A request for a new episode, which may choose the task. Other keys are ignored, as in OpenEnv."""

    task_id: str | int | None = None
    task_name: str | None = None
    index: int | None = None
    seed: int | None = None
    episode_id: Name | None = None
    task_path: None = None
    """tbench2_env takes a path on the server here. It is refused, or the client would get another task."""


class Action(BaseModel):
    """A step at a terminal. Every kind of task also takes OpenEnv's list_tools and call_tool."""

    model_config = ConfigDict(extra="forbid")

    action_type: Literal["exec", "write", "view", "wait", "kill", "write_file", "evaluate", "close"] = Field(
        "exec", description="exec runs a command, and evaluate hands the work in."
    )
    command: str = Field("", description="What exec runs in bash, or the line that write sends.")
    session_id: Name | None = Field(None, description="The name of a command in the background.")
    block: bool = Field(True, description="With false, exec starts the command in the background.")
    wait_seconds: Seconds | None = Field(None, description="The longest that wait lasts.")
    file_path: str = Field("", description="Where write_file writes.")
    content: str = Field("", description="What write_file writes.")
    metadata: Json = {}


class ToolAction(BaseModel):
    """A step that lists the task's tools, or calls one of them."""

    model_config = ConfigDict(extra="forbid") | _DOCSTRING_NOT_SERVED

    type: Literal["list_tools", "call_tool"]
    tool_name: str = Field("", description="The tool that call_tool calls.")
    arguments: Json = {}
    timeout: Annotated[Seconds, Field(gt=0)] | None = Field(None, description="Lowers the server's limit.")
    metadata: Json = {}


class Observation(BaseModel):
    """The answer to a reset or to an `Action`."""

    model_config = _DOCSTRING_NOT_SERVED

    instruction: str
    output: str
    success: bool
    error: str
    task_id: str
    session_id: str | None
    action_type: str
    info: Json


class ToolObservation(BaseModel):
    """The answer to a call of a tool."""

    model_config = _DOCSTRING_NOT_SERVED

    tool_name: str
    result: Json
    error: Json | None
    metadata: Json


class State(BaseModel):
    """The progress of a session's episode, as a client may ask for it."""

    model_config = _DOCSTRING_NOT_SERVED

    episode_id: str | None = None
    step_count: int = 0
    task_id: str = ""
    terminal_ready: bool = False
    last_action_type: str = ""
    last_command: str = ""
    last_output: str = ""


def decode(text: str | bytes) -> Json:
    """Read a client's message as a JSON object, or refuse it."""
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestRefused("INVALID_JSON", f"The message is not JSON: {error}") from None
    if not isinstance(message, dict):
        raise RequestRefused("VALIDATION_ERROR", "A message is one JSON object.")
    return message


def parse(kind: type[M], data: object) -> M:
    """Validate a client's data as a message of the class `kind`, or raise RequestRefused."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise RequestRefused("VALIDATION_ERROR", explain(error, limit=5)) from None


def describe_tool(tool: Tool) -> Json:
    """Return a tool as OpenEnv's list_tools shows it."""
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
