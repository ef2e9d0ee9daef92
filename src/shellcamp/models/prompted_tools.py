"""Tools for a model whose template has none: they, their calls and their results become plain text."""

import json
from collections.abc import Sequence

from shellcamp.core.records import Message, Tool, ToolCall

_HOW = (
    "You can use these tools:\n{tools}\n"
    'To use one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call> and wait for its result.'
)


def as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Message, ...]:
    plain: list[Message] = []
    after_result = False
    for message in messages:
        if message.role == "tool" or (after_result and message.role == "user"):
            text = f"Result:\n{message.content}" if message.role == "tool" else message.content
            # Joined, since some templates refuse two user messages in a row.
            text = f"{plain.pop().content}\n\n{text}" if after_result else text
            plain.append(Message(role="user", content=text))
        elif message.tool_calls:
            text = "\n".join(filter(None, (message.content, *map(_written, message.tool_calls))))
            plain.append(message.model_copy(update={"content": text, "tool_calls": ()}))
        else:
            plain.append(message)
        after_result = message.role == "tool"
    if tools and plain:  # Not in a system message of its own, which some templates refuse too.
        how, first = _HOW.format(tools="\n".join(tool.model_dump_json() for tool in tools)), plain[0]
        parts = (first.content, how) if first.role == "system" else (how, first.content)
        plain[0] = first.model_copy(update={"content": "\n\n".join(parts)})
    return tuple(plain)


def _written(call: ToolCall) -> str:
    body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>{body if call.name else call.arguments}</tool_call>"
