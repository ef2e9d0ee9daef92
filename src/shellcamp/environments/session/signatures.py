"""A tool's JSON schema, seen as a Python function."""

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shellcamp.core.records import Tool

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEEPEST = 4


def python_name(name: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{name}_" if keyword.iskeyword(name) else name


def _type(schema: Any, definitions: Mapping[str, Any], depth: int = 0) -> str:
    if not isinstance(schema, dict) or depth > _DEEPEST:  # A model may refer to itself.
        return "Any"

    def inner(part: Any) -> str:
        return _type(part, definitions, depth + 1)

    kind = schema.get("type")
    if "$ref" in schema:
        return inner(definitions.get(schema["$ref"].rpartition("/")[2]))
    if "enum" in schema or "const" in schema:
        return " | ".join(map(repr, schema.get("enum") or [schema.get("const")]))
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return " | ".join(map(inner, choices))
    if isinstance(kind, list):
        return " | ".join(inner(schema | {"type": each}) for each in kind)
    if kind == "array":
        return f"list[{inner(schema.get('items'))}]".removesuffix("[Any]")
    if fields := schema.get("properties"):
        return "{" + ", ".join(f"{name!r}: {inner(each)}" for name, each in fields.items()) + "}"
    return "dict" if kind == "object" else _TYPES.get(str(kind), "Any")


def _parameters(tool: Tool) -> dict[str, dict[str, Any]]:
    given = tool.parameters.get("properties", {})
    return {name: schema if isinstance(schema, dict) else {} for name, schema in given.items()}


def signature(tool: Tool, *, types: bool) -> str:
    parts = []
    for name, schema in _parameters(tool).items():
        kind = _type(schema, tool.parameters.get("$defs", {})) if types else "Any"
        part, equals = (python_name(name), "=") if kind == "Any" else (f"{python_name(name)}: {kind}", " = ")
        if name not in tool.parameters.get("required", ()):
            part += equals + (repr(schema["default"]) if "default" in schema else "...")
        parts.append(part)
    return f"{python_name(tool.name)}({', '.join(parts)})"


def described(tool: Tool) -> str:
    """The signature, and below it the docstring."""
    lines = [line.strip() for line in tool.description.splitlines() if line.strip()]
    for name, schema in _parameters(tool).items():
        if (text := " ".join(schema.get("description", "").split())) and text not in tool.description:
            lines.append(f"{python_name(name)}: {text}")
    return "\n    ".join([signature(tool, types=True), *lines])


def bind(tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. Raises TypeError, as Python would."""
    names = {python_name(name): name for name in _parameters(tool)}
    bound = dict(zip(names.values(), args, strict=False))
    faults = ["too many arguments"] * (len(args) > len(names))
    for key, value in kwargs.items():
        if key not in names and not tool.parameters.get("additionalProperties"):
            faults.append(f"no argument {key[:80]!r}")
        elif names.get(key, key) in bound:
            faults.append(f"{key!r} given twice")
        bound[names.get(key, key)] = value
    faults += [f"{name!r} is missing" for name in tool.parameters.get("required", ()) if name not in bound]
    if faults:
        raise TypeError(f"{signature(tool, types=False)}: {faults[0]}")
    return bound
