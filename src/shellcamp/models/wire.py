"""Messages and tools in OpenAI's chat format, which chat templates also read."""

import json
from typing import Any

from shellcamp.core.records import Message, Tool, ToolCall


def tool_to_wire(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": tool.model_dump()}


def message_to_wire(message: Message, *, for_template: bool = False) -> dict[str, Any]:
    """Servers want a call's arguments as JSON text; templates want the object."""
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        wire["reasoning_content"] = message.reasoning
    if message.tool_call_id is not None:
        wire["tool_call_id"] = message.tool_call_id
    for call in message.tool_calls:
        # Servers reject a history with malformed arguments, which would turn a slip into an error.
        arguments = call.arguments if isinstance(call.arguments, dict) else {}
        function = {"name": call.name, "arguments": arguments if for_template else json.dumps(arguments)}
        wire.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return wire


def reply_from_wire(wire: dict[str, Any]) -> Message:
    content = wire.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return Message(
        role="assistant",
        content=encodable(content),
        reasoning=encodable(wire.get("reasoning_content") or wire.get("reasoning") or ""),
        tool_calls=tuple(
            ToolCall(
                id=call.get("id") or f"call_{index}",
                name=call["function"]["name"],
                arguments=read_arguments(call["function"].get("arguments")),
            )
            for index, call in enumerate(wire.get("tool_calls") or ())
        ),
    )


def read_arguments(raw: object) -> dict[str, Any] | str:
    try:
        parsed = json.loads(raw, strict=False) if isinstance(raw, str) else raw
        if isinstance(parsed, dict):
            return dict(json.loads(encodable(json.dumps(parsed, ensure_ascii=False))))
    except (ValueError, RecursionError):
        pass
    return encodable(str(raw))


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no file or request can hold."""
    return text.encode(errors="replace").decode()
