"""A server's actions as tools, and back."""

from collections.abc import Mapping
from typing import Any

from shellcamp.core.openenv import STEP, Remote
from shellcamp.core.records import Result, Tool
from shellcamp.environments.openenv.observations import shown, tool_output
from shellcamp.environments.terminal import BASH

_NO_ARGUMENTS = {"type": "object", "properties": {}}


def lists_its_tools(schema: Mapping[str, Any]) -> bool:
    """An MCP environment's action is a call of some tool, or is left open."""
    fields = set(schema.get("properties") or ()) - {"metadata", "type"}
    return fields == {"tool_name", "arguments"} or not (fields or {"oneOf", "anyOf", "$ref"} & set(schema))


def listed_tools(listed: object) -> list[Tool]:
    return [
        Tool(
            name=str(each["name"]),
            description=str(each.get("description") or ""),
            parameters=each.get("input_schema") or each.get("inputSchema") or _NO_ARGUMENTS,
        )
        for each in (listed if isinstance(listed, list) else ())
        if isinstance(each, dict) and each.get("name")
    ]


def step_tool(schema: Mapping[str, Any]) -> Tool:
    """Titles only repeat the names, and `metadata` is for programs."""
    fields = {
        name: {key: value for key, value in each.items() if key != "title"}
        if isinstance(each, dict)
        else each
        for name, each in (schema.get("properties") or {}).items()
        if name != "metadata" or name in schema.get("required", ())
    }
    rest = {key: value for key, value in schema.items() if key not in ("title", "description")}
    description = str(schema.get("description") or "Take one action in the environment.")
    return Tool(
        name=STEP, description=description, parameters=rest | {"type": "object", "properties": fields}
    )


def action_for(dialect: str, tool: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    if dialect == "terminal":
        return {"action_type": "exec", "command": arguments.get("command")}
    if dialect == "tools":
        return {"type": "call_tool", "tool_name": tool, "arguments": dict(arguments)}
    return dict(arguments)


def own_tools(dialect: str, schema: Mapping[str, Any]) -> list[Tool]:
    return [BASH if dialect == "terminal" else step_tool(schema)]


def result_of(dialect: str, remote: Remote, observation: Mapping[str, Any]) -> Result:
    if dialect == "schema":
        return Result(output=shown(remote.observation, observation))
    if dialect == "tools" and "output" not in observation:
        text, failed = tool_output(observation)
        return Result(
            output=shown(remote.observation, observation) if remote.observation else text, exit_code=failed
        )
    info = info if isinstance(info := observation.get("info"), dict) else {}
    code = info.get("exit_code")
    output, error = (str(observation.get(name) or "") for name in ("output", "error"))
    return Result(
        output=shown(remote.observation, observation) if remote.observation else output or error,
        exit_code=code if isinstance(code, int) else int(observation.get("success") is False),
        timed_out=info.get("timed_out") is True,
        restarted=info.get("restarted") is True,
    )
