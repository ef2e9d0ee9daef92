"""Offer an OpenEnv server's actions to the agent as tools.

An OpenEnv server hosts an RL environment. A *step* sends it one action, and gets an observation and a reward.

Servers take actions in several styles. Some offer tools through MCP, the Model Context Protocol. tbench2_env,
OpenEnv's server for the benchmark Terminal-Bench 2, takes shell commands. `find_actions` finds out which
style a server has. `Actions` then turns a tool call into that server's message, and the observation that
comes back into a `Result`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from shellcamp.core.errors import InputError
from shellcamp.core.openenv import STEP, Remote, is_tbench
from shellcamp.core.records import RESULT_KEY, Result, Tool
from shellcamp.environments.openenv.client import MessageRejected, OpenEnvConnection
from shellcamp.environments.openenv.observations import as_dict, observation_text, tool_output
from shellcamp.environments.terminal.environment import BASH

ActionStyle = Literal["step", "exec", "call_tool", "json_rpc", "served"]
"""How a server takes actions.

- `step`: the one tool's arguments are the server's own action.
- `exec`: the server is tbench2_env, and the one tool is `bash`.
- `call_tool`: the server has MCP tools, and each call is a step.
- `json_rpc`: the server has MCP tools that are called outside steps, and also its own action.
- `served`: the server is `shellcamp serve`, which lists the tools with each instruction.
"""


@dataclass(frozen=True)
class Actions:
    """The tools of one episode, and the style in which its server takes them."""

    tools: list[Tool]
    style: ActionStyle

    def _is_own_action(self, tool: str) -> bool:
        return self.style == "step" or (self.style == "json_rpc" and tool == STEP)

    def message(self, tool: str, arguments: Mapping[str, Any], timeout: float | None) -> tuple[str, object]:
        """Return the type and the data of the message that makes a tool call."""
        if self.style == "exec":
            return "step", {"action_type": "exec", "command": arguments.get("command")}
        if self._is_own_action(tool):
            return "step", dict(arguments)
        if self.style == "json_rpc":
            return "mcp", _json_rpc_request("tools/call", {"name": tool, "arguments": dict(arguments)})
        action: dict[str, Any] = {"type": "call_tool", "tool_name": tool, "arguments": dict(arguments)}
        if self.style == "served" and timeout:
            action["timeout"] = timeout
        return "step", action

    def result(self, tool: str, observation: Mapping[str, Any], template: str) -> Result:
        """Turn the observation after a tool call into its result.

        A `template` that is not empty, such as `{output}`, picks the fields that make up the result's text.
        """
        if self._is_own_action(tool):
            return Result(output=observation_text(template, observation))
        if self.style == "exec":
            output = observation_text("{output}", observation) or observation_text("{error}", observation)
            failed = observation.get("success") is False
        else:
            output, failed = tool_output(observation)
        fields: dict[str, Any] = {"exit_code": int(failed)}
        data = as_dict(observation.get("result")).get("data")
        if self.style == "served" and isinstance(data, str):  # Our own server sends the whole Result.
            output = data
            fields |= as_dict(as_dict(observation.get("metadata")).get(RESULT_KEY))
        fields["output"] = observation_text(template, observation) if template else output
        return Result.model_validate(fields)


def served_tools(observation: Mapping[str, Any]) -> list[Tool]:
    """Return the tools that `shellcamp serve` lists with an instruction. Other observations list none."""
    info = as_dict(observation.get("info"))
    return _parse_tools(info.get("tools")) if "kind" in info and "step" in info else []


async def find_actions(
    remote: Remote,
    schema: Mapping[str, Any],
    first_observation: Mapping[str, Any],
    connection: OpenEnvConnection,
    seconds: float,
) -> Actions:
    """Find out which tools a server has, just after its reset.

    `schema` is the JSON schema of the server's action, and `first_observation` came with the reset. If those
    do not tell, the server is asked over `connection`, and has `seconds` for each answer.
    """
    if tools := served_tools(first_observation):
        return Actions(tools, "served")
    # The agent gets only `bash`. With the server's own action it could send `close` to avoid grading.
    if is_tbench(schema):
        return Actions([BASH], "exec")
    if _may_take_tool_calls(schema):  # This style is tried first, because only a step can bring a reward.
        with suppress(MessageRejected):
            answer = await connection.ask("step", {"type": "list_tools"}, seconds)
            if tools := _parse_tools(as_dict(answer.get("observation")).get("tools")):
                return Actions(tools, "call_tool")
    if remote.dialect != "mcp":
        return Actions([_step_tool(schema)], "step")
    with suppress(MessageRejected):
        answer = await connection.ask("mcp", _json_rpc_request("tools/list", {}), seconds)
        if tools := _parse_tools(as_dict(answer.get("result")).get("tools")):
            return Actions([*tools, _step_tool(schema)], "json_rpc")
    raise InputError(f"{remote.url}: offers no MCP tools; give its URL without /mcp")


def _may_take_tool_calls(schema: Mapping[str, Any]) -> bool:
    """Tell whether an action is the call of a tool or is left open, as that of an MCP environment is."""
    fields = set(schema.get("properties") or ()) - {"metadata", "type"}
    if fields:
        return fields == {"tool_name", "arguments"}
    return {"oneOf", "anyOf", "$ref"}.isdisjoint(schema)


def _json_rpc_request(method: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}


def _parse_tools(listed: object) -> list[Tool]:
    """Read a server's list of MCP tools. Entries without a name are left out."""
    if not isinstance(listed, list):
        return []
    tools = []
    for entry in map(as_dict, listed):
        if not entry.get("name"):
            continue
        schema = as_dict(entry.get("input_schema") or entry.get("inputSchema"))
        tool = Tool(
            name=str(entry["name"]),
            description=str(entry.get("description") or ""),
            parameters=schema or {"type": "object", "properties": {}},
        )
        tools.append(tool)
    return tools


def _step_tool(schema: Mapping[str, Any]) -> Tool:
    """Make the tool whose arguments are the server's own action.

    Titles are left out, since they only repeat the names. So is an optional `metadata`, which is meant for
    programs.
    """
    fields = {}
    for name, field in as_dict(schema.get("properties")).items():
        if name != "metadata" or name in schema.get("required", ()):
            fields[name] = {key: value for key, value in as_dict(field).items() if key != "title"}
    rest = {key: value for key, value in schema.items() if key not in ("title", "description")}
    description = str(schema.get("description") or "Take one action in the environment.")
    return Tool(
        name=STEP, description=description, parameters=rest | {"type": "object", "properties": fields}
    )
