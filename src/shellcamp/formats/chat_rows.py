"""A row of a chat data set: OpenAI's format, ShareGPT's, and the usual variations on them."""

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
_COLUMNS = ("messages", "conversations", "conversation")
_RESPONSE = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.S)
_UNCLOSED = re.compile(r"<tool_call>\s*((?:\{|<function=).*)", re.S)
_ANY_TOOL = Tool(name="", description="", parameters={})


def fields(value: object, what: str) -> dict[str, Any]:
    """An object, or JSON text of one, with its keys in lower case and without those that are null."""
    if not isinstance(value := _decoded(value), dict):
        raise ValueError(f"{what} is {value!r:.60}, not an object")
    return {str(key).strip().lower(): each for key, each in value.items() if each is not None}


def items(value: object, what: str) -> list[Any]:
    """A list, or JSON text of one."""
    if not isinstance(value := _decoded(value) or [], list):
        raise ValueError(f"{what} is {value!r:.60}, not a list")
    return value


def _decoded(value: object) -> object:
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        return value


def text_of(content: object) -> str:
    """Of a string, or of a list of content parts."""
    if not isinstance(content, list):
        return encodable(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False))
    parts = [{"text": part} if isinstance(part, str) else fields(part, "a content part") for part in content]
    if odd := [part.get("type") for part in parts if "text" not in part]:
        raise ValueError(f"a content part has the type {odd[0]!r:.60}, and only text can be trained on")
    return "".join(text_of(part["text"]) for part in parts)


def read_tools(value: object) -> tuple[Tool, ...]:
    tools = []
    for each in items(value, "`tools`"):
        tool = _function(each, "a tool")
        schema = _decoded(tool.get("parameters") or tool.get("input_schema") or {})
        if not isinstance(parameters := read_arguments(schema), dict):
            raise ValueError(f"the parameters of tool {tool['name']!r} are {schema!r:.60}, not an object")
        description = text_of(tool.get("description", ""))
        tools.append(Tool(name=text_of(tool["name"]), description=description, parameters=parameters))
    return tuple(tools)


def _function(value: object, what: str) -> dict[str, Any]:
    outer = fields(value, what)
    function = outer | fields(outer.get("function", {}), what)
    if not function.get("name"):
        raise ValueError(f"{what} has no `name`")
    return function


def has_messages(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    keys = {str(key).lower() for key in first} if isinstance(first, dict) else set()
    return bool(keys & ({"role", "from"} if isinstance(value, list) else {*_COLUMNS, "completion"}))


def read_row(value: object, place: str) -> Conversation:
    """Raises ValueError, with what is wrong."""
    row = fields({"messages": value} if isinstance(value, list) else value, "the row")
    column = next((name for name in _COLUMNS if row.get(name)), None)
    if not column and not all(isinstance(_decoded(row.get(name)), list) for name in ("prompt", "completion")):
        raise ValueError(
            f"no `messages` or `conversations` with anything in it (found: {', '.join(row):.80})"
        )
    context = [] if column else items(row["prompt"], "`prompt`")
    wires = [*context, *items(row[column or "completion"], f"`{column or 'completion'}`")]
    conversation = Conversation(Origin(place), tools=read_tools(row.get("tools") or row.get("functions")))
    messages = conversation.messages
    for index, each in enumerate(wires):
        wire = fields(each, f"message {index + 1}")
        read = _messages(wire, conversation.tools, f"message {index + 1}")
        if not messages and row.get("system") and read[0].role != "system":
            messages.append(Message(role="system", content=text_of(row["system"])))
        if (weight := _decoded(wire.get("weight", 1))) not in (0, 1):
            raise ValueError(f"message {index + 1} has the weight {weight!r:.60}; use 0 or 1")
        if _speaker(wire) in _CALLERS and messages and messages[-1].role == "assistant":
            read = [_joined(messages.pop(), read[0])]
        if index < len(context) or not weight:
            conversation.untrained.add(len(messages))
        messages += read
    restore_terminus_replies(conversation, {"name": row.get("agent")})
    return conversation


def _speaker(wire: dict[str, Any]) -> str:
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


def _messages(wire: dict[str, Any], tools: tuple[Tool, ...], what: str) -> list[Message]:
    speaker = _speaker(wire)
    if speaker not in _ROLES:
        raise ValueError(f"{what} has the role {speaker!r:.60}; use system, user, assistant or tool")
    role, content = _ROLES[speaker], wire.get("content", wire.get("value"))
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
    if role != "system" and (results := _RESPONSE.findall(text)) and not _RESPONSE.sub("", text).strip():
        return [Message(role="tool", content=result) for result in results]
    call_id = text_of(wire["tool_call_id"]) if "tool_call_id" in wire else None
    return [Message(role=role, content=text, tool_call_id=call_id)]


def _is_part(value: object) -> bool:
    return isinstance(value, dict) and str(value.get("type")).endswith(
        ("text", "image", "image_url", "audio")
    )


def _calling_reply(wire: dict[str, Any], content: object, tools: tuple[Tool, ...]) -> Message:
    """Read a call or a list of calls as JSON, which may follow reasoning and may stand in tags."""
    calls, text, reasoning = _decoded(content), "", ""
    if isinstance(calls, str):
        reply = _reply(wire, content, tools)
        reasoning = reply.reasoning
        if not reply.tool_calls:
            calls = _decoded(reply.content)
        else:  # One pair of tags may hold a whole list.
            calls, text = _decoded(reply.tool_calls[0].arguments), reply.content
            if len(reply.tool_calls) > 1 or reply.tool_calls[0].name or not isinstance(calls, list):
                return reply
    listed = calls if isinstance(calls, list) else [calls]
    return _reply(wire | {"tool_calls": listed, "reasoning": wire.get("reasoning") or reasoning}, text, tools)


def _reply(wire: dict[str, Any], content: object, tools: tuple[Tool, ...]) -> Message:
    reasoning = text_of(wire.get("reasoning_content") or wire.get("reasoning") or wire.get("thinking") or "")
    if isinstance(content, list):
        thoughts = [p for p in content if isinstance(p, dict) and p.get("type") in ("thinking", "reasoning")]
        reasoning += "".join(text_of(part.get("thinking") or part.get("text") or "") for part in thoughts)
        content = [part for part in content if part not in thoughts]
    listed = items(wire.get("tool_calls"), "`tool_calls`") or filter(None, [wire.get("function_call")])
    calls = [
        ToolCall(
            id=text_of(call.get("id") or f"call_{index}"),
            name=text_of(call["name"]),
            arguments=read_arguments(call.get("arguments") or call.get("parameters") or {}),
        )
        for index, call in enumerate(_function(each, "a tool call") for each in listed)
    ]
    return reply_of(text_of("" if content is None else content), reasoning, calls, tools)


def reply_of(text: str, reasoning: str, calls: list[ToolCall], tools: tuple[Tool, ...]) -> Message:
    """Reasoning and calls that were left in the text are taken out, so any model can write them its way."""
    opened = not reasoning and "</think>" in text and "<think>" not in text
    inline = not calls and "<tool_call>" in text
    parsed = parse_reply(text, (tools or [_ANY_TOOL]) if inline else (), thinking=opened)
    content, calls = parsed.content, [*calls, *parsed.tool_calls]
    if inline and (unclosed := _UNCLOSED.search(content)):  # Left as text, it would be trained on.
        content = content[: unclosed.start()].rstrip()
        calls.append(ToolCall(id=f"call_{len(calls)}", name="", arguments=unclosed[1]))
    reasoning = reasoning.strip() or parsed.reasoning
    return Message(role="assistant", content=content, reasoning=reasoning, tool_calls=tuple(calls))
