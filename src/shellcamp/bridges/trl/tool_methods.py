"""A tool as a Python method, for TRL, which reads its schema from the signature and the docstring."""

import inspect
import json
import keyword
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal, Union

from shellcamp.core.records import Tool

_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "null": type(None),
    "object": dict,
    "array": list,
}
_HEADING = re.compile(r"(Args|Returns|Raises|(?i:\(choices)):")


def as_method(tool: Tool, call: Callable[[Any, str, dict[str, Any]], Awaitable[str]]) -> Any:
    """It awaits `call(self, name, arguments)`. What no type hint can say goes into the descriptions."""
    properties, required = tool.parameters.get("properties") or {}, tool.parameters.get("required") or ()
    names: dict[str, str] = {}
    for name in properties:
        alias = name if name.isidentifier() else "arg_" + re.sub(r"\W", "_", name, flags=re.A)
        while keyword.iskeyword(alias) or alias in names or (alias != name and alias in properties):
            alias += "_"
        names[alias] = name

    async def method(self: Any, /, **arguments: Any) -> str:
        return await call(self, tool.name, {names.get(key, key): each for key, each in arguments.items()})

    method.__name__ = method.__qualname__ = tool.name
    method.__annotations__ = {alias: _hint(properties[name]) for alias, name in names.items()}
    parameter = inspect.Parameter
    parameters = [parameter("_" * (1 + max(map(len, names), default=0)), parameter.POSITIONAL_ONLY)]
    for alias, name in names.items():
        default, hint = parameter.empty if name in required else None, method.__annotations__[alias]
        parameters.append(parameter(alias, parameter.KEYWORD_ONLY, default=default, annotation=hint))
    method.__dict__["__signature__"] = inspect.Signature(parameters)
    shared = json.dumps({"$defs": tool.parameters["$defs"]}) if "$defs" in tool.parameters else ""
    lines = [_plain(f"{tool.description} {shared}") or _plain(tool.name), "", "Args:"]
    lines += [f"    {alias}: {_described(properties[name]) or alias}" for alias, name in names.items()]
    method.__doc__ = "\n".join(lines)
    return method


def _hint(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return Any
    if (values := schema.get("enum")) and all(isinstance(each, str | int) for each in values):
        return Literal[tuple(values)]
    kind = schema.get("type")
    if options := [{"type": each} for each in kind] if isinstance(kind, list) else schema.get("anyOf"):
        return Union[tuple(map(_hint, options))]  # noqa: UP007
    if kind == "array" and (item := _hint(schema.get("items"))) is not Any:
        return _TYPES["array"][item]
    return _TYPES.get(str(kind), Any)


def _described(schema: Any) -> str:
    if not isinstance(schema, dict):
        return ""
    rest = {key: each for key, each in schema.items() if key != "description" and not _is_hinted(key, each)}
    return _plain(f"{schema.get('description') or ''} {json.dumps(rest, ensure_ascii=False) if rest else ''}")


def _is_hinted(key: str, value: Any) -> bool:
    if key in ("items", "anyOf"):
        parts = value if isinstance(value, list) else [value]
        return all(
            isinstance(part, dict) and all(_is_hinted(*pair) for pair in part.items()) for part in parts
        )
    return key in ("type", "title") or (key == "enum" and _hint({key: value}) is not Any)


def _plain(text: str) -> str:
    """Nothing that the docstring's parser would take for a heading, or for the next argument."""
    return _HEADING.sub(r"\1 -", " ".join(text.split()))
