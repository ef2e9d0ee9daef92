"""Turn a task's tool into a Python method, for the RL library TRL.

TRL derives the schema that it shows a model from a method's signature and docstring. So the tool's JSON
schema is turned into type hints wherever a hint can express it. The rest of the schema, such as a minimum or
a pattern, is added to the descriptions in the docstring as JSON.
"""

import inspect
import json
import keyword
import re
from collections.abc import Awaitable, Callable, Collection
from inspect import Parameter
from typing import Any, Literal, Union

from shellcamp.core.records import Tool

_PYTHON_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "null": type(None),
    "object": dict,
    "array": list,
}
_DOCSTRING_MARKER = re.compile(r"(Args|Returns|Raises|(?i:\(choices)):")
"""Matches the words that transformers, in parsing a docstring, takes for a heading or a list of choices."""


def as_method(tool: Tool, call: Callable[[Any, str, dict[str, Any]], Awaitable[str]]) -> Any:
    """Make an async method that has the tool's name and schema, and awaits `call(self, name, arguments)`."""
    properties = tool.parameters.get("properties") or {}
    required = tool.parameters.get("required") or ()
    names = _names_by_identifier(properties)

    async def method(self: Any, /, **arguments: Any) -> str:
        return await call(self, tool.name, {names.get(key, key): value for key, value in arguments.items()})

    hints = {identifier: _type_hint(properties[name]) for identifier, name in names.items()}
    # A tool may have an argument called `self`, so the instance gets a name that is longer than any other.
    instance = "_" * (1 + max(map(len, names), default=0))
    parameters = [Parameter(instance, Parameter.POSITIONAL_ONLY)]
    for identifier, name in names.items():
        default = Parameter.empty if name in required else None
        parameters.append(
            Parameter(identifier, Parameter.KEYWORD_ONLY, default=default, annotation=hints[identifier])
        )
    method.__name__ = method.__qualname__ = tool.name
    method.__annotations__ = hints
    method.__dict__["__signature__"] = inspect.Signature(parameters)
    method.__doc__ = _docstring(tool, names)
    return method


def _names_by_identifier(names: Collection[str]) -> dict[str, str]:
    """Give each argument of a tool a distinct Python identifier, which is its own name where possible.

    The result maps each identifier to the argument's name, as in `{"arg_file_name": "file-name"}`.
    """
    found: dict[str, str] = {}
    for name in names:
        identifier = name if name.isidentifier() else "arg_" + re.sub(r"\W", "_", name, flags=re.ASCII)
        while (
            keyword.iskeyword(identifier)
            or identifier in found
            or (identifier != name and identifier in names)
        ):
            identifier += "_"
        found[identifier] = name
    return found


def _type_hint(schema: Any) -> Any:
    """Return the type hint that comes closest to a JSON schema."""
    if not isinstance(schema, dict):
        return Any
    choices = schema.get("enum")
    if choices and all(isinstance(choice, str | int) for choice in choices):
        return Literal[tuple(choices)]
    json_type = schema.get("type")
    options = schema.get("anyOf")
    if isinstance(json_type, list):
        options = [schema | {"type": name} for name in json_type]
    if options:
        return Union[tuple(map(_type_hint, options))]  # noqa: UP007
    if json_type == "array":
        item = _type_hint(schema.get("items"))
        if item is not Any:
            return _PYTHON_TYPES["array"][item]
    return _PYTHON_TYPES.get(str(json_type), Any)


def _docstring(tool: Tool, names: dict[str, str]) -> str:
    """Write a docstring in Google's style. The tool and each argument must have some description in it."""
    definitions = json.dumps({"$defs": tool.parameters["$defs"]}) if "$defs" in tool.parameters else ""
    summary = _docstring_line(f"{tool.description} {definitions}") or _docstring_line(tool.name)
    lines = [summary, "", "Args:"]
    for identifier, name in names.items():
        description = _describe_argument(tool.parameters["properties"][name])
        lines.append(f"    {identifier}: {description or identifier}")
    return "\n".join(lines)


def _describe_argument(schema: Any) -> str:
    """Return an argument's description, followed by the part of its schema that its type hint lacks."""
    if not isinstance(schema, dict):
        return ""
    rest = {
        key: value for key, value in schema.items() if key != "description" and not _is_hinted(key, value)
    }
    rest_as_json = json.dumps(rest, ensure_ascii=False) if rest else ""
    return _docstring_line(f"{schema.get('description') or ''} {rest_as_json}")


def _is_hinted(key: str, value: Any) -> bool:
    """Tell whether the type hint already expresses this entry of a schema. A title is never needed."""
    if key in ("items", "anyOf"):
        parts = value if isinstance(value, list) else [value]
        return all(
            isinstance(part, dict) and all(_is_hinted(*entry) for entry in part.items()) for part in parts
        )
    if key == "enum":
        return _type_hint({"enum": value}) is not Any
    return key in ("type", "title")


def _docstring_line(text: str) -> str:
    """Put a text on one line, with nothing that the parser would take for a heading or another argument."""
    return _DOCSTRING_MARKER.sub(r"\1 -", " ".join(text.split()))
