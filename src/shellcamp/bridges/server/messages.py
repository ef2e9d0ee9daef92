"""What clients send and get. The names are OpenEnv's, and for terminals those of its tbench2_env."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shellcamp.core.records import Tool
from shellcamp.core.validation import explain

MAX_MESSAGE = 4 << 20
Json = dict[str, Any]
Name = Annotated[str, Field(max_length=255)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
M = TypeVar("M", bound=BaseModel)


class Refusal(Exception):
    """An error for the client, with one of OpenEnv's codes. Its text holds nothing hidden."""

    def __init__(self, code: str, message: str, **details: object) -> None:
        super().__init__(message)
        self.code, self.details = code, details


class Reset(BaseModel):
    """Other keys are ignored, as OpenEnv's servers ignore them."""

    task_id: str | int | None = None
    task_name: str | None = None
    index: int | None = None
    seed: int | None = None
    episode_id: Name | None = None
    task_path: None = None
    """tbench2_env takes a path on the server. Ignoring it would give another task than the one meant."""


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
    model_config = ConfigDict(extra="forbid")

    type: Literal["list_tools", "call_tool"]
    tool_name: str = Field("", description="The tool that call_tool calls.")
    arguments: Json = {}
    timeout: Annotated[Seconds, Field(gt=0)] | None = Field(None, description="Lowers the server's limit.")
    metadata: Json = {}


class Observation(BaseModel):
    instruction: str
    output: str
    success: bool
    error: str
    task_id: str
    session_id: str | None
    action_type: str
    info: Json


class ToolObservation(BaseModel):
    tool_name: str
    result: Json
    error: Json | None
    metadata: Json


class State(BaseModel):
    episode_id: str | None = None
    step_count: int = 0
    task_id: str = ""
    terminal_ready: bool = False
    last_action_type: str = ""
    last_command: str = ""
    last_output: str = ""


def decode(text: str | bytes) -> Json:
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal("INVALID_JSON", f"The message is not JSON: {error}") from None
    if not isinstance(message, dict):
        raise Refusal("VALIDATION_ERROR", "A message is one JSON object.")
    return message


def parse(kind: type[M], data: object) -> M:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise Refusal("VALIDATION_ERROR", explain(error, limit=5)) from None


def described(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
