"""Present a tool as a Python function: its name, its signature, and the binding of a call's arguments."""

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shellcamp.core.records import Tool

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_MAX_DEPTH = 4
"""Types that are nested more deeply are shown as `Any`, because a schema may refer to itself."""


def python_name(name: str) -> str:
    """Turn the name of a tool or a parameter into an identifier, as `get-user` becomes `get_user`."""
    name = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{name}_" if keyword.iskeyword(name) else name


def _annotation(schema: Any, definitions: Mapping[str, Any], depth: int = 0) -> str:
    """Write a JSON schema as a Python type. `definitions` holds the schemas that `$ref` can name."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return "Any"

    def nested(part: Any) -> str:
        return _annotation(part, definitions, depth + 1)

    json_type = schema.get("type")
    if "$ref" in schema:
        return nested(definitions.get(schema["$ref"].rpartition("/")[2]))
    if "enum" in schema or "const" in schema:
        return " | ".join(map(repr, schema.get("enum") or [schema.get("const")]))
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return " | ".join(map(nested, choices))
    if isinstance(json_type, list):
        return " | ".join(nested(schema | {"type": one_type}) for one_type in json_type)
    if json_type == "array":
        return f"list[{nested(schema.get('items'))}]".removesuffix("[Any]")
    if fields := schema.get("properties"):
        return "{" + ", ".join(f"{name!r}: {nested(field)}" for name, field in fields.items()) + "}"
    return "dict" if json_type == "object" else _TYPES.get(str(json_type), "Any")


def _parameters(tool: Tool) -> dict[str, dict[str, Any]]:
    """Return the schema of each parameter by its name. A schema such as `true` counts as empty."""
    given = tool.parameters.get("properties", {})
    return {name: schema if isinstance(schema, dict) else {} for name, schema in given.items()}


def signature(tool: Tool, *, types: bool) -> str:
    """Write a tool's signature, such as `search(query: str, limit: int = 5)`, with or without the types."""
    parts = []
    for name, schema in _parameters(tool).items():
        annotation = _annotation(schema, tool.parameters.get("$defs", {})) if types else "Any"
        part = python_name(name)
        if annotation != "Any":
            part += f": {annotation}"
        if name not in tool.parameters.get("required", ()):
            part += "=" if annotation == "Any" else " = "
            part += repr(schema["default"]) if "default" in schema else "..."
        parts.append(part)
    return f"{python_name(tool.name)}({', '.join(parts)})"


def described(tool: Tool) -> str:
    """Write a tool's signature, and below it the descriptions of the tool and of its parameters."""
    lines = [line.strip() for line in tool.description.splitlines() if line.strip()]
    for name, schema in _parameters(tool).items():
        description = " ".join(schema.get("description", "").split())
        if description and description not in tool.description:
            lines.append(f"{python_name(name)}: {description}")
    return "\n    ".join([signature(tool, types=True), *lines])


def bind(tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by the tool's own names. Raise TypeError if they do not fit."""
    names = {python_name(name): name for name in _parameters(tool)}

    def error(problem: str) -> TypeError:
        return TypeError(f"{signature(tool, types=False)}: {problem}")

    if len(args) > len(names):
        raise error("too many arguments")
    bound = dict(zip(names.values(), args, strict=False))
    for key, value in kwargs.items():
        if key not in names and not tool.parameters.get("additionalProperties"):
            raise error(f"no argument {key[:80]!r}")
        name = names.get(key, key)
        if name in bound:
            raise error(f"{key!r} given twice")
        bound[name] = value
    for name in tool.parameters.get("required", ()):
        if name not in bound:
            raise error(f"{name!r} is missing")
    return bound
