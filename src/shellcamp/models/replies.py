"""Split a model's text into reasoning, content and tool calls."""

import ast
import html
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.models.wire import read_arguments

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.S)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)
# MiniCPM5 writes `<function name="bash"><param name="command">ls</param></function>`, in no further tags.
_NAME = r"""\s+name=["'](?P<name>[^"'<>\n]+)["']\s*>"""
_START_OF_CALL = re.compile(rf"<tool_call>|<function{_NAME}")
_PARAM = re.compile(
    rf"\s*<param{_NAME}"
    r"(?:\s*<!\[CDATA\[(?P<raw>.*?)\]\]>\s*|(?P<text>(?:(?!<param\s|</function>|<!\[CDATA\[).)*?))</param>",
    re.S,
)
_END_OF_FUNCTION = re.compile(r"\s*</function>")
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d{1,7}|#x[\da-fA-F]{1,6});")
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

    A call is JSON or XML in `<tool_call>` tags, a `<function name="...">` element, or a bare JSON object that
    is the whole reply. Without `tools`, no calls are looked for.
    """
    reasoning = ""
    if thinking or text.lstrip().startswith("<think>"):
        reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
    calls: list[ParsedCall] = []
    if tools:
        text, calls = _take_calls(text, tools)
        if not calls and text.lstrip().startswith("{"):
            name, arguments = read_call(text, tools)
            if name:
                calls = [(name, arguments)]
                text = ""
    return Message(
        role="assistant", content=text.strip(), reasoning=reasoning.strip(), tool_calls=numbered_calls(calls)
    )


def has_call_tag(text: str) -> bool:
    """Tell whether a text holds a tag with which a tool call starts."""
    return _START_OF_CALL.search(text) is not None


def _take_calls(text: str, tools: Sequence[Tool]) -> tuple[str, list[ParsedCall]]:
    """Return the text without its tagged calls, and those calls. A tag inside a call starts no other."""
    names = {tool.name for tool in tools}
    ends_in_function = text.rstrip().endswith("</function>")
    rest = ""
    calls = []
    # The text before `done` is in `rest` or in `calls`. The search for the next tag begins at `position`.
    done = position = 0
    while tag := _START_OF_CALL.search(text, position):
        position = tag.end()
        if tag["name"] is None:
            end = text.find("</tool_call>", position)
            if end < 0:
                continue
            calls.append(read_call(text[position:end].strip(), tools))
            position = end + len("</tool_call>")
        elif tag["name"] in names or ends_in_function:  # Otherwise the reply only quotes some XML.
            call, position = _read_function(text, tag, tools)
            calls.append(call)
        else:
            continue
        rest += text[done : tag.start()]
        done = position
    return rest + text[done:], calls


def _read_function(text: str, tag: re.Match[str], tools: Sequence[Tool]) -> tuple[ParsedCall, int]:
    """Read the call that starts at a `<function name="...">` tag, and return it with the index of its end."""
    name, position = tag["name"], tag.end()
    schemas = _parameter_schemas(name, tools)
    arguments = {}
    while param := _PARAM.match(text, position):
        value = param["raw"]
        if value is None:  # Outside CDATA only whole entities count, so that `a &copy` stays as it is.
            value = _ENTITY.sub(lambda entity: html.unescape(entity[0]), param["text"])
        arguments[param["name"]] = _typed(value, schemas.get(param["name"], {}), _json_or_python)
        position = param.end()
    if closed := _END_OF_FUNCTION.match(text, position):
        return (name, read_arguments(arguments)), closed.end()
    closed = _END_OF_FUNCTION.search(text, position)
    end = closed.end() if closed else len(text)
    return (name, text[tag.start() : end]), end


def _json_or_python(text: str) -> object:
    """Read a value as JSON, or else as Python writes it, which MiniCPM5's template does for a list."""
    with suppress(ValueError):
        return json.loads(text)
    try:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(text) from error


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


def _typed(value: str, schema: object, read: Callable[[str], object] = json.loads) -> object:
    """Read an XML parameter with `read`, if its schema allows no string. XML itself has only text."""
    if not isinstance(schema, dict):
        return value
    options = schema.get("anyOf") or schema.get("oneOf") or [schema]
    types = [option.get("type", "string") for option in options if isinstance(option, dict)]
    if types and "string" not in str(types):  # A type may itself be a list of types.
        with suppress(ValueError, RecursionError):
            return read(_PYTHON_CONSTANTS.get(value, value))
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
