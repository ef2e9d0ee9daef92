"""Derive a tool's JSON schema from its signature and docstring, and check a call's arguments against it."""

import functools
import inspect
import json
import re
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

_ARGS_SECTION = re.compile(r"^(?:Args|Arguments|Parameters):[ \t]*\n((?:[ \t]+.*\n|\n)*)", re.M | re.I)
_ARGS_ENTRY = re.compile(r"(\w+)\s*(?:\([^)]*\))?:(.*)")
"""Matches `name: text` and `name (type): text`."""


class BadCall(Exception):
    """A request could not be carried out. Its message is shown as it is, without the class's name."""


def split_docstring(text: str, names: typing.Collection[str]) -> tuple[str, dict[str, str]]:
    """Split a docstring into its description and what its `Args:` section says of each of these names."""
    section = _ARGS_SECTION.search(text + "\n")
    if not section:
        return text, {}
    notes: dict[str, list[str]] = {}
    unclaimed: list[str] = []  # These are the section's lines before its first entry.
    current = unclaimed
    for line in section[1].splitlines():
        entry = _ARGS_ENTRY.match(line.strip())
        if entry and entry[1] in names and entry[1] not in notes:
            current = notes[entry[1]] = [entry[2]]
        else:
            current.append(line)
    parts = text[: section.start()], "\n".join(unclaimed), text[section.end() :]
    description = "\n\n".join(part.strip() for part in parts if part.strip())
    return description, {name: " ".join(" ".join(lines).split()) for name, lines in notes.items()}


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


@functools.cache
def _schema(annotation: Any) -> dict[str, Any]:
    try:
        return _adapter(annotation).json_schema()
    except PydanticUserError:
        return {}


class Signature:
    """The parameters of one tool."""

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._name = name
        self._method = method
        self._takes_any_keyword = False
        self._parameters: dict[str, inspect.Parameter] = {}
        self._required: list[str] = []
        for parameter in inspect.signature(method).parameters.values():
            if parameter.kind == parameter.VAR_KEYWORD:
                self._takes_any_keyword = True
            elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                self._parameters[parameter.name] = parameter
                if parameter.default is parameter.empty:
                    self._required.append(parameter.name)

    def _type(self, name: str) -> Any:
        """Return a parameter's type. It is Any if the annotation is missing, or pydantic cannot use it."""
        annotation = self._parameters[name].annotation
        with suppress(NameError, TypeError, PydanticUserError):
            if isinstance(annotation, str):
                annotation = eval(annotation, inspect.unwrap(self._method).__globals__)
            if annotation is not inspect.Parameter.empty:
                _adapter(annotation)
                return annotation
        return Any

    def describe(self) -> dict[str, Any]:
        """Return the tool's name, its description and the JSON schema of its parameters."""
        description, notes = split_docstring(inspect.getdoc(self._method) or "", self._parameters)
        properties = {}
        definitions: dict[str, Any] = {}
        for name, parameter in self._parameters.items():
            properties[name] = schema = dict(_schema(self._type(name)))
            definitions |= schema.pop("$defs", {})
            if notes.get(name):
                schema["description"] = notes[name]
            if name not in self._required:
                schema["default"] = to_jsonable_python(parameter.default, fallback=str)
        parameters: dict[str, Any] = {"type": "object", "properties": properties, "required": self._required}
        if definitions:
            parameters["$defs"] = definitions
        if self._takes_any_keyword:
            parameters["additionalProperties"] = True
        parameters = json.loads(json.dumps(parameters), parse_constant=str)  # JSON has no infinity.
        return {"name": self._name, "description": description, "parameters": parameters}

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Validate a call's arguments, or raise BadCall.

        They come back as plain JSON, as gold calls give them, but "3" has become 3 where a number is wanted.
        """
        faults = [f"{name} is missing" for name in self._required if name not in arguments]
        values = dict(arguments)
        for name, value in arguments.items():
            if name not in self._parameters:
                if not self._takes_any_keyword:
                    faults.append(f"there is no argument {name!r}")
                continue
            if value is None and self._parameters[name].default is None:
                continue  # Tasks often write `limit: int = None`.
            adapter = _adapter(self._type(name))
            try:
                valid = adapter.validate_python(value)
                values[name] = adapter.dump_python(valid, mode="json", by_alias=True, exclude_unset=True)
            except ValidationError as error:
                first = error.errors()[0]
                location = ".".join(map(str, (name, *first["loc"])))
                faults.append(f"{location}: {first['msg']}")
        if faults:
            raise BadCall(f"Bad call of {self._name}({', '.join(self._parameters)}): {'; '.join(faults)}")
        return values
