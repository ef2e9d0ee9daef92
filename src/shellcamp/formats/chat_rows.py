"""Read a row of a chat data set: OpenAI's format, ShareGPT's, and the usual variations on them.

Any nested value may also be JSON text, as it often is in a Parquet column. What cannot be read raises
ValueError, with what is wrong. Several functions take a `what`, which names the value in that message.
"""

import json
import re
from typing import Any

from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.formats.conversations import Conversation, Origin
from shellcamp.formats.terminus_replies import restore_terminus_replies
from shellcamp.models.replies import parse_reply
from shellcamp.models.wire import encodable, read_arguments

_CALLERS = ("function_call", "tool_call")
"""Roles whose message is one or more calls, as LLaMA-Factory and ms-swift write them."""
_ROLES: dict[str, Any] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(
        ("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"
    ),
}
"""The role of a `Message`, by each name that data sets have for it."""
_COLUMNS = ("messages", "conversations", "conversation")
"""The columns that may hold a row's messages."""
_RESPONSE = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.S)
_UNCLOSED = re.compile(r"<tool_call>\s*((?:\{|<function=).*)", re.S)
"""A tool call whose tag is never closed."""
_ANY_TOOL = Tool(name="", description="", parameters={})
"""A stand-in that makes `parse_reply` look for calls in a row that lists no tools."""


def read_row(value: object, place: str) -> Conversation:
    """Read a row, which is a list of messages or an object that holds one.

    `place` says where the row was found, such as "data.jsonl:3".
    """
    row = as_object({"messages": value} if isinstance(value, list) else value, "the row")
    prompt, completion = _prompt_and_completion(row)
    conversation = Conversation(Origin(place), tools=read_tools(row.get("tools") or row.get("functions")))
    messages = conversation.messages
    for index, entry in enumerate([*prompt, *completion]):
        what = f"message {index + 1}"
        wire = as_object(entry, what)
        read = _read_message(wire, conversation.tools, what)
        if not messages and row.get("system") and read[0].role != "system":
            messages.append(Message(role="system", content=text_of(row["system"])))
        weight = _decoded(wire.get("weight", 1))
        if weight not in (0, 1):
            raise ValueError(f"{what} has the weight {weight!r:.60}; use 0 or 1")
        if _speaker(wire) in _CALLERS and messages and messages[-1].role == "assistant":
            read = [_joined(messages.pop(), read[0])]
        if index < len(prompt) or not weight:
            conversation.untrained.add(len(messages))
        messages += read
    restore_terminus_replies(conversation, {"name": row.get("agent")})
    return conversation


def has_messages(value: object) -> bool:
    """Tell whether a JSON value looks like a row of a chat data set."""
    if isinstance(value, list):
        return bool(value) and not lower_keys(value[0]).isdisjoint(("role", "from"))
    return not lower_keys(value).isdisjoint((*_COLUMNS, "completion"))


def lower_keys(value: object) -> set[str]:
    """Return the keys of an object in lower case. Any other value has none."""
    return {str(key).lower() for key in value} if isinstance(value, dict) else set()


def as_object(value: object, what: str) -> dict[str, Any]:
    """Return an object with its keys in lower case, and without those whose value is null."""
    value = _decoded(value)
    if not isinstance(value, dict):
        raise ValueError(f"{what} is {value!r:.60}, not an object")
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def as_list(value: object, what: str) -> list[Any]:
    """Return a list. A value that is missing or empty gives an empty one."""
    value = _decoded(value) or []
    if not isinstance(value, list):
        raise ValueError(f"{what} is {value!r:.60}, not a list")
    return value


def _decoded(value: object) -> object:
    """Parse a value that is JSON text, and return any other value as it is."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        return value


def text_of(content: object) -> str:
    """Return the text of a string or of a list of content parts. Any other value is written as JSON."""
    if not isinstance(content, list):
        return encodable(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False))
    parts = [
        {"text": part} if isinstance(part, str) else as_object(part, "a content part") for part in content
    ]
    for part in parts:
        if "text" not in part:
            raise ValueError(
                f"a content part has the type {part.get('type')!r:.60}, and only text can be trained on"
            )
    return "".join(text_of(part["text"]) for part in parts)


def read_tools(value: object) -> tuple[Tool, ...]:
    """Read a list of tools in OpenAI's or Anthropic's format."""
    tools = []
    for entry in as_list(value, "`tools`"):
        tool = _function(entry, "a tool")
        schema = _decoded(tool.get("parameters") or tool.get("input_schema") or {})
        parameters = read_arguments(schema)
        if not isinstance(parameters, dict):
            raise ValueError(f"the parameters of tool {tool['name']!r} are {schema!r:.60}, not an object")
        description = text_of(tool.get("description", ""))
        tools.append(Tool(name=text_of(tool["name"]), description=description, parameters=parameters))
    return tuple(tools)


def _function(value: object, what: str) -> dict[str, Any]:
    """Return the fields of a tool or a call, whether or not they are nested under `function`."""
    outer = as_object(value, what)
    function = outer | as_object(outer.get("function", {}), what)
    if not function.get("name"):
        raise ValueError(f"{what} has no `name`")
    return function


def _prompt_and_completion(row: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Return a row's messages in two parts: those that are only context, and the rest."""
    for column in _COLUMNS:
        if row.get(column):
            return [], as_list(row[column], f"`{column}`")
    if not all(isinstance(_decoded(row.get(column)), list) for column in ("prompt", "completion")):
        raise ValueError(
            f"no `messages` or `conversations` with anything in it (found: {', '.join(row):.80})"
        )
    return as_list(row["prompt"], "`prompt`"), as_list(row["completion"], "`completion`")


def _speaker(wire: dict[str, Any]) -> str:
    """Return a message's role as the data set names it, in lower case."""
    return str(wire.get("role") or wire.get("from") or "").strip().lower()


def _joined(first: Message, second: Message) -> Message:
    """Make one reply of two, where a data set gives the text and each call a message of its own."""
    calls = [*first.tool_calls, *second.tool_calls]
    if len({call.id for call in calls}) < len(calls):
        calls = [call.model_copy(update={"id": f"call_{index}"}) for index, call in enumerate(calls)]
    return Message(
        role="assistant",
        content=f"{first.content}\n\n{second.content}".strip(),
        reasoning=f"{first.reasoning}\n\n{second.reasoning}".strip(),
        tool_calls=tuple(calls),
    )


def _read_message(wire: dict[str, Any], tools: tuple[Tool, ...], what: str) -> list[Message]:
    """Read one message of a row. One that holds several tools' results in tags becomes several."""
    speaker = _speaker(wire)
    if speaker not in _ROLES:
        raise ValueError(f"{what} has the role {speaker!r:.60}; use system, user, assistant or tool")
    role = _ROLES[speaker]
    content = wire.get("content", wire.get("value"))
    if speaker in _CALLERS:
        return [_calling_reply(wire, content, tools)]
    if role == "assistant":
        return [_reply(wire, content, tools)]
    if content is None and role != "tool":
        raise ValueError(f"{what} has no `content`")
    if role == "tool" and isinstance(content, list) and not all(map(_is_part, content)):
        content = json.dumps(content, ensure_ascii=False)  # A tool's result may itself be a list.
    text = text_of("" if content is None else content)
    # Some sets have the tags that a template would add.
    results = _RESPONSE.findall(text)
    if role != "system" and results and not _RESPONSE.sub("", text).strip():
        return [Message(role="tool", content=result) for result in results]
    call_id = text_of(wire["tool_call_id"]) if "tool_call_id" in wire else None
    return [Message(role=role, content=text, tool_call_id=call_id)]


def _is_part(value: object) -> bool:
    """Tell whether an item of a list is a part of a message's content."""
    part_types = ("text", "image", "image_url", "audio")
    return isinstance(value, dict) and str(value.get("type")).endswith(part_types)


def _calling_reply(wire: dict[str, Any], content: object, tools: tuple[Tool, ...]) -> Message:
    """Read a call or a list of calls as JSON, which may follow reasoning and may stand in tags."""
    calls = _decoded(content)
    text = reasoning = ""
    if isinstance(calls, str):
        reply = _reply(wire, content, tools)
        reasoning = reply.reasoning
        if not reply.tool_calls:
            calls = _decoded(reply.content)
        else:  # One pair of tags may hold a whole list, which was then read as one malformed call.
            first, *others = reply.tool_calls
            calls = _decoded(first.arguments)
            if others or first.name or not isinstance(calls, list):
                return reply
            text = reply.content
    listed = calls if isinstance(calls, list) else [calls]
    return _reply(wire | {"tool_calls": listed, "reasoning": wire.get("reasoning") or reasoning}, text, tools)


def _reply(wire: dict[str, Any], content: object, tools: tuple[Tool, ...]) -> Message:
    """Read an assistant's message, wherever it keeps its reasoning and its calls."""
    reasoning = text_of(wire.get("reasoning_content") or wire.get("reasoning") or wire.get("thinking") or "")
    if isinstance(content, list):
        other_parts = []
        for part in content:
            if isinstance(part, dict) and part.get("type") in ("thinking", "reasoning"):
                reasoning += text_of(part.get("thinking") or part.get("text") or "")
            else:
                other_parts.append(part)
        content = other_parts
    listed = as_list(wire.get("tool_calls"), "`tool_calls`")
    if not listed and wire.get("function_call"):  # This is OpenAI's older format.
        listed = [wire["function_call"]]
    calls = []
    for index, entry in enumerate(listed):
        call = _function(entry, "a tool call")
        calls.append(
            ToolCall(
                id=text_of(call.get("id") or f"call_{index}"),
                name=text_of(call["name"]),
                arguments=read_arguments(call.get("arguments") or call.get("parameters") or {}),
            )
        )
    return reply_of(text_of("" if content is None else content), reasoning, calls, tools)


def reply_of(text: str, reasoning: str, calls: list[ToolCall], tools: tuple[Tool, ...]) -> Message:
    """Make a reply from a data set's fields, and parse any reasoning and calls that were left in `text`.

    A renderer can then write them in the format of whichever model is trained. `reasoning` and `calls` are
    those that had fields of their own, and `tools` are the tools that the conversation offers.
    """
    opened = not reasoning and "</think>" in text and "<think>" not in text
    has_calls_in_text = not calls and "<tool_call>" in text
    offered = (tools or (_ANY_TOOL,)) if has_calls_in_text else ()
    parsed = parse_reply(text, offered, thinking=opened)
    content = parsed.content
    calls = [*calls, *parsed.tool_calls]
    unclosed = _UNCLOSED.search(content) if has_calls_in_text else None
    if unclosed:  # Left as text, the broken call would be trained on.
        content = content[: unclosed.start()].rstrip()
        calls.append(ToolCall(id=f"call_{len(calls)}", name="", arguments=unclosed[1]))
    reasoning = reasoning.strip() or parsed.reasoning
    return Message(role="assistant", content=content, reasoning=reasoning, tool_calls=tuple(calls))
