"""Offer tools to a model whose template has none: the tools, their calls and their results become text."""

import json
from collections.abc import Sequence

from shellcamp.core.records import Message, Tool, ToolCall

_HOW = (
    "You can use these tools:\n{tools}\n"
    'To use one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call> and wait for its result.'
)


def tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Message, ...]:
    """Rewrite a conversation so that it has no tool calls and no messages of the role "tool".

    The tools are listed in the first message, and their results become messages of the user.
    """
    plain: list[Message] = []
    after_result = False
    for message in messages:
        if message.role == "tool" or (after_result and message.role == "user"):
            text = f"Result:\n{message.content}" if message.role == "tool" else message.content
            if after_result:  # Some templates refuse two user messages in a row.
                text = f"{plain.pop().content}\n\n{text}"
            plain.append(Message(role="user", content=text))
        elif message.tool_calls:
            lines = [message.content] if message.content else []
            lines += [_call_as_text(call) for call in message.tool_calls]
            plain.append(message.model_copy(update={"content": "\n".join(lines), "tool_calls": ()}))
        else:
            plain.append(message)
        after_result = message.role == "tool"
    if tools and plain:  # The list gets no system message of its own, which some templates refuse too.
        how = _HOW.format(tools="\n".join(tool.model_dump_json() for tool in tools))
        first = plain[0]
        parts = (first.content, how) if first.role == "system" else (how, first.content)
        plain[0] = first.model_copy(update={"content": "\n\n".join(parts)})
    return tuple(plain)


def _call_as_text(call: ToolCall) -> str:
    """Write a call in its tags. One that could not be read stays as the model wrote it."""
    body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>{body if call.name else call.arguments}</tool_call>"
