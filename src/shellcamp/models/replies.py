"""Split a model's text into reasoning, content and tool calls."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.models.wire import read_arguments

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.S)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""Qwen3.5's template spells these as Python does."""
_ENDING_TOKENS = 8
"""This many tokens are enough to hold a tag and the white space after it."""

ParsedCall = tuple[str, dict[str, Any] | str]
"""The name and the arguments of a tool call that has no id yet."""


def opens_thinking(decode: Callable[[list[int]], str], prompt: Sequence[int]) -> bool:
    """Tell whether a prompt ends by opening a think block, so that the reply begins with reasoning."""
    return decode(list(prompt[-_ENDING_TOKENS:])).rstrip().endswith("<think>")


def parse_reply(text: str, tools: Sequence[Tool], *, thinking: bool = False) -> Message:
    """Read a reply from its text. `thinking` says that the prompt has opened a think block.

    A call is JSON or XML in `<tool_call>` tags, or a bare JSON object that is the whole reply. Without
    `tools`, no calls are looked for.
    """
    reasoning = ""
    if thinking or text.lstrip().startswith("<think>"):
        reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
    calls = []
    if tools:
        calls = [read_call(body.strip(), tools) for body in _CALL.findall(text)]
        text = _CALL.sub("", text)
        if not calls and text.lstrip().startswith("{"):
            name, arguments = read_call(text, tools)
            if name:
                calls = [(name, arguments)]
                text = ""
    return Message(
        role="assistant", content=text.strip(), reasoning=reasoning.strip(), tool_calls=numbered_calls(calls)
    )


def numbered_calls(calls: Sequence[ParsedCall]) -> tuple[ToolCall, ...]:
    """Give the calls of one reply the ids `call_0`, `call_1` and so on."""
    return tuple(
        ToolCall(id=f"call_{index}", name=name, arguments=arguments)
        for index, (name, arguments) in enumerate(calls)
    )


def read_call(body: str, tools: Sequence[Tool]) -> ParsedCall:
    """Read the text of one call, in JSON or in XML, and return its name and arguments.

    `tools` gives the types of XML parameters. If `body` is not a call, the name is empty, and `body` itself
    is returned in place of the arguments.
    """
    if function := _FUNCTION.fullmatch(body):
        name, inside = function.groups()
        if "<parameter" in _PARAMETER.sub("", inside):  # An unclosed parameter would vanish from the call.
            return name, body
        schemas = _parameter_schemas(name, tools)
        return name, {key: _typed(value, schemas.get(key, {})) for key, value in _PARAMETER.findall(inside)}
    call = read_arguments(body)
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        return call["name"], read_arguments(call.get("arguments", call.get("parameters", {})))
    return "", body


def _parameter_schemas(name: str, tools: Sequence[Tool]) -> dict[str, Any]:
    """Return the JSON Schema of each parameter of the named tool, as far as that is known."""
    for tool in tools:
        if tool.name == name:
            properties = tool.parameters.get("properties")
            return properties if isinstance(properties, dict) else {}
    return {}


def _typed(value: str, schema: object) -> object:
    """Read an XML parameter as JSON, if its schema allows no string. XML itself has only text."""
    if not isinstance(schema, dict):
        return value
    options = schema.get("anyOf") or schema.get("oneOf") or [schema]
    types = [option.get("type", "string") for option in options if isinstance(option, dict)]
    if types and "string" not in str(types):  # A type may itself be a list of types.
        with suppress(ValueError, RecursionError):
            return json.loads(_PYTHON_CONSTANTS.get(value, value))
    return value


def before_stop(text: str, stops: Sequence[str]) -> tuple[str, str]:
    """Cut a text before the stop sequence that is complete first. Return what is kept, and that sequence.

    If the text holds none of `stops`, it is returned whole, with an empty string.
    """
    found = []
    for stop in stops:
        start = text.find(stop)
        if start >= 0:
            found.append((start + len(stop), start, stop))
    if not found:
        return text, ""
    _, start, stop = min(found)
    return text[:start], stop
