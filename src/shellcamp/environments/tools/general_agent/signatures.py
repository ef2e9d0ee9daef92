"""A tool's schema, and the check of a call's arguments, from its signature and docstring."""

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

_SECTION = re.compile(r"^(?:Args|Arguments|Parameters):[ \t]*\n((?:[ \t]+.*\n|\n)*)", re.M | re.I)
_ENTRY = re.compile(r"(\w+)\s*(?:\([^)]*\))?:(.*)")


class BadCall(Exception):
    """The tool was not run."""


def split_docstring(text: str, names: typing.Collection[str]) -> tuple[str, dict[str, str]]:
    """The description, and what its `Args:` section says of each name. Nothing else is dropped."""
    section = _SECTION.search(text + "\n")
    if not section:
        return text, {}
    notes: dict[str, list[str]] = {}
    current = unclaimed = list[str]()
    for line in section[1].splitlines():
        if (entry := _ENTRY.match(line.strip())) and entry[1] in names and entry[1] not in notes:
            current = notes[entry[1]] = [entry[2]]
        else:
            current.append(line)
    parts = text[: section.start()], "\n".join(unclaimed), text[section.end() :]
    description = "\n\n".join(filter(None, map(str.strip, parts)))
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
    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._name, self._method = name, method
        everything = inspect.signature(method).parameters.values()
        self._open = any(each.kind == each.VAR_KEYWORD for each in everything)
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        self._parameters = {each.name: each for each in everything if each.kind in named}
        self._required = [name for name, each in self._parameters.items() if each.default is each.empty]

    def _type(self, name: str) -> Any:
        """Any, where the annotation is missing or says nothing that JSON can."""
        annotation = self._parameters[name].annotation
        with suppress(NameError, TypeError, PydanticUserError):
            if isinstance(annotation, str):
                annotation = eval(annotation, inspect.unwrap(self._method).__globals__)
            if annotation is not inspect.Parameter.empty:
                _adapter(annotation)
                return annotation
        return Any

    def describe(self) -> dict[str, Any]:
        description, notes = split_docstring(inspect.getdoc(self._method) or "", self._parameters)
        properties, definitions = {}, dict[str, Any]()
        for name, parameter in self._parameters.items():
            properties[name] = schema = dict(_schema(self._type(name)))
            definitions |= schema.pop("$defs", {})
            if notes.get(name):
                schema["description"] = notes[name]
            if name not in self._required:
                schema["default"] = to_jsonable_python(parameter.default, fallback=str)
        parameters: dict[str, Any] = {"type": "object", "properties": properties, "required": self._required}
        parameters |= {"$defs": definitions} if definitions else {}
        parameters |= {"additionalProperties": True} if self._open else {}
        parameters = json.loads(json.dumps(parameters), parse_constant=str)  # JSON has no infinity.
        return {"name": self._name, "description": description, "parameters": parameters}

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Still plain JSON, as gold calls give it, but "3" has become 3 where a number is wanted."""
        faults = [f"{name} is missing" for name in self._required if name not in arguments]
        values = dict(arguments)
        for name, value in arguments.items():
            if name not in self._parameters:
                faults += [] if self._open else [f"there is no argument {name!r}"]
            elif value is not None or self._parameters[name].default is not None:
                adapter = _adapter(self._type(name))
                try:
                    valid = adapter.validate_python(value)
                    values[name] = adapter.dump_python(valid, mode="json", by_alias=True, exclude_unset=True)
                except ValidationError as error:
                    first = error.errors()[0]
                    faults.append(f"{'.'.join(map(str, (name, *first['loc'])))}: {first['msg']}")
        if faults:
            raise BadCall(f"Bad call of {self._name}({', '.join(self._parameters)}): {'; '.join(faults)}")
        return values
