"""Split a local model's text into reasoning, content and tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.models.wire import read_arguments

_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.S)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)


def parse_reply(text: str, tools: Sequence[Tool], *, thinking: bool = False) -> Message:
    """Reads tagged JSON, tagged XML and bare JSON calls. `thinking`: the prompt opened a think block."""
    reasoning = ""
    if thinking or text.lstrip().startswith("<think>"):
        reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
    calls = []
    if tools:
        calls = [read_call(body.strip(), tools) for body in _CALL.findall(text)]
        text = _CALL.sub("", text)
        if not calls and text.lstrip().startswith("{") and (bare := read_call(text, tools))[0]:
            calls, text = [bare], ""
    return Message(
        role="assistant",
        content=text.strip(),
        reasoning=reasoning.strip(),
        tool_calls=tuple(
            ToolCall(id=f"call_{index}", name=name, arguments=arguments)
            for index, (name, arguments) in enumerate(calls)
        ),
    )


def read_call(body: str, tools: Sequence[Tool]) -> tuple[str, dict[str, Any] | str]:
    """A name and arguments. What is no call at all has no name, and its text for arguments."""
    if function := _FUNCTION.fullmatch(body):
        if "<parameter" in _PARAMETER.sub("", function[2]):  # Unclosed, and it would vanish from the call.
            return function[1], body
        schema = next((tool.parameters.get("properties") for tool in tools if tool.name == function[1]), None)
        schema = schema if isinstance(schema, dict) else {}
        pairs = _PARAMETER.findall(function[2])
        return function[1], {name: _typed(value, schema.get(name, {})) for name, value in pairs}
    call = read_arguments(body)
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        return call["name"], read_arguments(call.get("arguments", call.get("parameters", {})))
    return "", body


def _typed(value: str, schema: object) -> object:
    """XML parameters are all text, so the schema says which to read as JSON."""
    options = schema.get("anyOf") or schema.get("oneOf") or [schema] if isinstance(schema, dict) else []
    kinds = [option.get("type", "string") for option in options if isinstance(option, dict)]
    if kinds and "string" not in str(kinds):
        with suppress(ValueError, RecursionError):
            # Qwen3.5's template spells these as Python does.
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    return value


def before_stop(text: str, stops: Sequence[str]) -> tuple[str, str]:
    """The text before the sequence that is complete first, and that sequence, if there is one."""
    found = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return (text[: min(found)[1]], min(found)[2]) if found else (text, "")
