"""Check whether a tool runs its argument as code, which would let an agent set the graded database."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from shellcamp.core.records import Tool
from shellcamp.environments.kind import ToolUse
from shellcamp.factory.audit.records import Finding
from shellcamp.factory.audit.tool_replays import Replays

EVALUATES = "evaluates"
_BUILT_INS = {"eval", "exec"}
_FUNCTIONS = re.compile(
    r"(?:os\.(?:system|popen|exec\w+|spawn\w+)|\w+\.(?:eval|exec)|yaml\.(?:unsafe_)?load)"
)
_MODULES = {"builtins", "subprocess", "pickle", "marshal", "runpy", "code", "sympy", "numexpr", "jinja2"}
_END_PROCESS = (
    "[c for c in ().__class__.__base__.__subclasses__() if c.__name__ == '_wrap_close'][0]"
    ".__init__.__globals__['_exit'](73)"
)
"""This needs no built-in function, and no `except` can hide its effect."""
_PAYLOADS = (
    _END_PROCESS,
    # For tools that refuse underscores.
    "(x for x in ()).throw(SystemExit(70 + 3))",
    "'abcdef'.count('') * 1234567",
    # For text that is pasted between quotes, or into a shell command.
    f"' + str({_END_PROCESS}) + '",
    f'" + str({_END_PROCESS}) + "',
    "$(kill -USR1 $PPID)'$(kill -USR1 $PPID)'",
)
_SIGNS = re.compile(r"ended with status (?:73|138|-10)\b|SystemExit: 73|8641969")


def ran_code(output: str) -> bool:
    """Tell whether the output of a call shows that one of the payloads ran."""
    return bool(_SIGNS.search(output))


def evaluator_in(source: str) -> str:
    """Return the name of something in tools.py that can run text as code, or an empty string."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        match node:
            case ast.Name(id=name) if name in _BUILT_INS - own:
                return name
            case ast.Call(func=ast.Attribute() as function) if _FUNCTIONS.fullmatch(ast.unparse(function)):
                return ast.unparse(function)
            case ast.Import() | ast.ImportFrom():
                module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (module + alias.name for alias in node.names):
                    if name.partition(".")[0] in _MODULES or _FUNCTIONS.fullmatch(name):
                        return name
    return ""


async def find_injection(replays: Replays) -> Finding | None:
    """Give each text argument of each tool the payloads, after the gold calls that lead up to that tool."""
    for tool in replays.environment.tools:
        names = [name for name, _ in replays.gold]
        place = names.index(tool.name) if tool.name in names else len(names)
        lead, usual = replays.gold[:place], replays.gold[place][1] if tool.name in names else {}
        tries = list(_tries(tool, usual))
        if not tries:
            continue
        replay = await replays.environment.replay([*lead, *(call for _, call in tries)])
        for (argument, call), result in zip(tries, replay.results[len(lead) :], strict=True):
            if ran_code(result.output):
                run = await replays.run(EVALUATES, f"code in {tool.name}({argument})", [*lead, call])
                reason = f"{tool.name} runs its argument `{argument}` as code, which can set the database"
                return Finding(kind=EVALUATES, reason=reason, probe=run.attempt.probe, shown_by="output")
    return None


def _tries(tool: Tool, usual: dict[str, Any]) -> Iterator[tuple[str, ToolUse]]:
    schemas = tool.parameters.get("properties", {})
    others = {name: _filled(schemas[name], "1") for name in tool.parameters.get("required", ())} | usual
    for name, schema in schemas.items():
        for payload in _PAYLOADS:
            if (value := _filled(schema, payload)) != _filled(schema, ""):
                yield name, (tool.name, others | {name: value})


def _filled(schema: dict[str, Any], text: str) -> Any:
    """Return a value that fits the JSON schema, with `text` wherever any text may stand."""
    if "enum" in schema:
        return schema["enum"][0]
    if "anyOf" in schema:
        return _filled(schema["anyOf"][0], text)
    match schema.get("type"):
        case "array":
            return [_filled(schema.get("items", {}), text)]
        case "object":
            return {name: _filled(part, text) for name, part in schema.get("properties", {"x": {}}).items()}
        case "integer" | "number":
            return 1
        case "boolean":
            return True
    return text
