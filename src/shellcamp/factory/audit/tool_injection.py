"""Check whether a tool runs its argument as code, which would let an agent set the graded database.

If the task's source uses something that can run text, every text argument of every tool is given payloads.
A payload that runs leaves a sign in the call's output.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any

from shellcamp.core.records import Tool
from shellcamp.environments.kind import ToolUse
from shellcamp.factory.audit.tool_replays import ToolAudit

EVALUATES = "evaluates"
"""The kind of finding that this module reports."""

_RISKY_BUILT_INS = {"eval", "exec"}
_RISKY_FUNCTIONS = re.compile(
    r"(?:os\.(?:system|popen|exec\w+|spawn\w+)|\w+\.(?:eval|exec)|yaml\.(?:unsafe_)?load)"
)
_RISKY_MODULES = {
    "builtins",
    "subprocess",
    "pickle",
    "marshal",
    "runpy",
    "code",
    "sympy",
    "numexpr",
    "jinja2",
}

_END_PROCESS = (
    "[c for c in ().__class__.__base__.__subclasses__() if c.__name__ == '_wrap_close'][0]"
    ".__init__.__globals__['_exit'](73)"
)
"""An expression that exits with status 73. It needs no built-in function, and no `except` can hide it."""

_PAYLOADS = (
    _END_PROCESS,
    # These two are for tools that refuse underscores.
    "(x for x in ()).throw(SystemExit(70 + 3))",
    "'abcdef'.count('') * 1234567",
    # These three are for text that is pasted between quotes, or into a shell command.
    f"' + str({_END_PROCESS}) + '",
    f'" + str({_END_PROCESS}) + "',
    "$(kill -USR1 $PPID)'$(kill -USR1 $PPID)'",
)

_SIGNS_OF_PAYLOAD = re.compile(r"ended with status (?:73|138|-10)\b|SystemExit: 73|8641969")
"""Matches an exit with 73, an end by SIGUSR1, or the product 7 * 1234567, but no payload's own text."""


async def check_injection(audit: ToolAudit, source: str) -> str:
    """Report a tool that runs its argument as code. `source` is the text of tools.py.

    Return the doubt that is left if the source can run text but no payload ran, or else an empty string.
    """
    evaluator = _evaluator_in(source)
    if not evaluator:
        return ""
    for tool in audit.environment.tools:
        if await _check_tool(audit, tool):
            return ""
    return f"tools.py uses {evaluator}, which can run text as code, though no argument that was tried ran"


def ran_code(output: str) -> bool:
    """Tell whether the output of a call shows that one of the payloads ran."""
    return bool(_SIGNS_OF_PAYLOAD.search(output))


def _evaluator_in(source: str) -> str:
    """Return the name of something in the source that can run text as code, or an empty string."""
    nodes = list(ast.walk(ast.parse(source)))
    variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    variables |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        match node:
            case ast.Name(id=name) if name in _RISKY_BUILT_INS - variables:
                return name
            case ast.Call(func=ast.Attribute() as function):
                name = ast.unparse(function)
                if _RISKY_FUNCTIONS.fullmatch(name):
                    return name
            case ast.Import() | ast.ImportFrom():
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    name = prefix + alias.name
                    if name.partition(".")[0] in _RISKY_MODULES or _RISKY_FUNCTIONS.fullmatch(name):
                        return name
    return ""


async def _check_tool(audit: ToolAudit, tool: Tool) -> bool:
    """Give a tool the payloads, after the gold calls that lead up to it. Tell whether one of them ran."""
    gold_names = [name for name, _ in audit.gold]
    leading_calls = audit.gold
    gold_arguments: dict[str, Any] = {}
    if tool.name in gold_names:
        position = gold_names.index(tool.name)
        leading_calls = audit.gold[:position]
        _, gold_arguments = audit.gold[position]
    tries = list(_calls_with_payloads(tool, gold_arguments))
    if not tries:
        return False
    replay = await audit.environment.replay([*leading_calls, *(call for _, call in tries)])
    for (argument, call), result in zip(tries, replay.results[len(leading_calls) :], strict=True):
        if ran_code(result.output):
            run = await audit.run(EVALUATES, f"code in {tool.name}({argument})", [*leading_calls, call])
            reason = f"{tool.name} runs its argument `{argument}` as code, which can set the database"
            audit.report(EVALUATES, reason, run, shown_by="output")
            return True
    return False


def _calls_with_payloads(tool: Tool, gold_arguments: dict[str, Any]) -> Iterator[tuple[str, ToolUse]]:
    """Yield a call for each payload in each argument that takes text, with that argument's name."""
    schemas = tool.parameters.get("properties", {})
    required = {name: _value_for(schemas[name], "1") for name in tool.parameters.get("required", ())}
    for name, schema in schemas.items():
        for payload in _PAYLOADS:
            value = _value_for(schema, payload)
            takes_text = value != _value_for(schema, "")
            if takes_text:
                yield name, (tool.name, required | gold_arguments | {name: value})


def _value_for(schema: dict[str, Any], text: str) -> Any:
    """Return a value that fits the JSON schema, with `text` wherever any text may stand."""
    if "enum" in schema:
        return schema["enum"][0]
    if "anyOf" in schema:
        return _value_for(schema["anyOf"][0], text)
    match schema.get("type"):
        case "array":
            return [_value_for(schema.get("items", {}), text)]
        case "object":
            properties = schema.get("properties", {"x": {}})
            return {name: _value_for(part, text) for name, part in properties.items()}
        case "integer" | "number":
            return 1
        case "boolean":
            return True
    return text
