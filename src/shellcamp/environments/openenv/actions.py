"""A server's actions as tools: which there are, the message for a call, and the result in its answer."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from shellcamp.core.errors import InputError
from shellcamp.core.openenv import STEP, Remote, is_tbench
from shellcamp.core.records import RESULT_KEY, Result, Tool
from shellcamp.environments.openenv.client import MessageRejected, OpenEnvConnection
from shellcamp.environments.openenv.observations import observation_text, table, tool_output
from shellcamp.environments.terminal.environment import BASH


@dataclass(frozen=True)
class Actions:
    tools: list[Tool]
    way: Literal["step", "exec", "call_tool", "json_rpc", "served"]
    """The server's own action, tbench2_env's, an MCP tool in a step or beside it, or `shellcamp serve`'s."""

    def message(self, tool: str, arguments: Mapping[str, Any], timeout: float | None) -> tuple[str, object]:
        if self.way == "exec":
            return "step", {"action_type": "exec", "command": arguments.get("command")}
        if self.way == "step" or (self.way == "json_rpc" and tool == STEP):
            return "step", dict(arguments)
        if self.way == "json_rpc":
            return "mcp", _request("tools/call", {"name": tool, "arguments": dict(arguments)})
        limit = {"timeout": timeout} if self.way == "served" and timeout else {}
        return "step", {"type": "call_tool", "tool_name": tool, "arguments": dict(arguments)} | limit

    def result(self, tool: str, observation: Mapping[str, Any], template: str) -> Result:
        if self.way == "step" or (self.way == "json_rpc" and tool == STEP):
            return Result(output=observation_text(template, observation))
        if self.way == "exec":
            text = observation_text("{output}", observation) or observation_text("{error}", observation)
            failed = observation.get("success") is False
        else:
            text, failed = tool_output(observation)
        details = {"exit_code": int(failed)}
        if self.way == "served" and isinstance(data := table(observation.get("result")).get("data"), str):
            text, details = data, details | table(table(observation.get("metadata")).get(RESULT_KEY))
        return Result.model_validate(
            details | {"output": observation_text(template, observation) if template else text}
        )


def served_tools(observation: Mapping[str, Any]) -> list[Tool]:
    """Those that `shellcamp serve` gives with each instruction."""
    info = table(observation.get("info"))
    return _listed(info.get("tools")) if "kind" in info and "step" in info else []


async def find_actions(
    remote: Remote,
    schema: Mapping[str, Any],
    first: Mapping[str, Any],
    connection: OpenEnvConnection,
    seconds: float,
) -> Actions:
    """`first` is the observation after the reset."""
    if tools := served_tools(first):
        return Actions(tools, "served")
    if is_tbench(schema):  # Given its own action, an agent could `close` its way out of a verdict.
        return Actions([BASH], "exec")
    fields = set(schema.get("properties") or ()) - {"metadata", "type"}
    # An MCP environment's action is the call of a tool, or is left open. Only a step can bring a reward.
    if fields == {"tool_name", "arguments"} or not (fields or {"oneOf", "anyOf", "$ref"} & set(schema)):
        with suppress(MessageRejected):
            answer = await connection.ask("step", {"type": "list_tools"}, seconds)
            if tools := _listed(table(answer.get("observation")).get("tools")):
                return Actions(tools, "call_tool")
    if remote.dialect != "mcp":
        return Actions([_step_tool(schema)], "step")
    with suppress(MessageRejected):
        answer = await connection.ask("mcp", _request("tools/list", {}), seconds)
        if tools := _listed(table(answer.get("result")).get("tools")):
            return Actions([*tools, _step_tool(schema)], "json_rpc")
    raise InputError(f"{remote.url}: offers no MCP tools; give its URL without /mcp")


def _request(method: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}


def _listed(listed: object) -> list[Tool]:
    return [
        Tool(
            name=str(each["name"]),
            description=str(each.get("description") or ""),
            parameters=table(each.get("input_schema") or each.get("inputSchema"))
            or {"type": "object", "properties": {}},
        )
        for each in map(table, listed if isinstance(listed, list) else ())
        if each.get("name")
    ]


def _step_tool(schema: Mapping[str, Any]) -> Tool:
    """Titles only repeat the names, and `metadata` is for programs."""
    fields = {
        name: {key: value for key, value in table(each).items() if key != "title"}
        for name, each in table(schema.get("properties")).items()
        if name != "metadata" or name in schema.get("required", ())
    }
    rest = {key: value for key, value in schema.items() if key not in ("title", "description")}
    description = str(schema.get("description") or "Take one action in the environment.")
    return Tool(
        name=STEP, description=description, parameters=rest | {"type": "object", "properties": fields}
    )
