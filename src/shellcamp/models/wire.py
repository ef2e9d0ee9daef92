"""Convert messages and tools to and from OpenAI's chat format, which chat templates also read.

"Wire" in a name means that JSON form, as it is sent over the network.
"""

import json
from typing import Any

from shellcamp.core.records import Message, Tool, ToolCall

REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_text")
"""The names under which servers give a reply's reasoning."""
CHARACTERS_PER_TOKEN = 4
"""The estimate that is used where a server gives no count of tokens."""


def tool_to_wire(tool: Tool) -> dict[str, Any]:
    """Write a tool as an entry of a request's `tools`."""
    return {"type": "function", "function": tool.model_dump()}


def message_to_wire(message: Message, *, for_template: bool = False) -> dict[str, Any]:
    """Write a message in OpenAI's format.

    Servers want a call's arguments as JSON text, while templates want the object: pass `for_template`.
    """
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        wire["reasoning_content"] = message.reasoning
    if message.tool_call_id is not None:
        wire["tool_call_id"] = message.tool_call_id
    for call in message.tool_calls:
        # Malformed arguments are sent as an empty object. A server would reject them, and the model's format
        # error would then end the rollout without a reward.
        arguments = call.arguments if isinstance(call.arguments, dict) else {}
        function = {"name": call.name, "arguments": arguments if for_template else json.dumps(arguments)}
        wire.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return wire


def reply_from_wire(wire: dict[str, Any]) -> Message:
    """Read the message of a chat completion. Reasoning that was left in its content stays there."""
    content = wire.get("content") or ""
    thoughts = [wire.get(key) for key in REASONING_KEYS]
    if isinstance(content, list):
        thoughts += [_text_of(part.get("thinking")) for part in content if isinstance(part, dict)]
    reasonings = [text for text in thoughts if text and isinstance(text, str)]
    return Message(
        role="assistant",
        content=encodable(_text_of(content)),
        reasoning=encodable(reasonings[0] if reasonings else ""),
        tool_calls=tuple(
            ToolCall(
                id=call.get("id") or f"call_{index}",
                name=call["function"].get("name") or "",
                arguments=read_arguments(call["function"].get("arguments")),
            )
            for index, call in enumerate(wire.get("tool_calls") or ())
        ),
    )


def _text_of(content: Any) -> str:
    """Return the text of content that is either a string or a list of parts."""
    if isinstance(content, list):
        return "".join(part if isinstance(part, str) else part.get("text") or "" for part in content)
    return content or ""


def read_arguments(raw: object) -> dict[str, Any] | str:
    """Return a call's arguments from an object or its JSON text. Anything else is returned as text."""
    try:
        parsed = json.loads(raw, strict=False) if isinstance(raw, str) else raw
        if isinstance(parsed, dict):
            # The round trip through JSON lets `encodable` mend every string, at any depth.
            return dict(json.loads(encodable(json.dumps(parsed, ensure_ascii=False))))
    except (ValueError, RecursionError):
        pass
    return encodable(str(raw))


def encodable(text: str) -> str:
    """Replace each lone half of a surrogate pair, which JSON can spell but no file or request can hold."""
    return text.encode(errors="replace").decode()
