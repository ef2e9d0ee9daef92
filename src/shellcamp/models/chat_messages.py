"""Read a chat server's reply, and send it back in later requests as it came.

A `Message` holds reasoning as plain text. Servers want it back under the key that they used, or
inside the content, and some refuse a history without their signatures. A turn keeps those parts in
`server_fields`.
"""

import json
import re
from typing import Any

from shellcamp.core.records import Message, Turn
from shellcamp.models.recorder import ModelRequest
from shellcamp.models.wire import REASONING_KEYS, encodable, message_to_wire, reply_from_wire

SIGNATURE_KEYS = (
    "reasoning_details",
    "reasoning_opaque",
    "thinking_blocks",
    "extra_content",
    "provider_specific_fields",
    "thought_signature",
)
_NO_ANSWER = "[no answer]"
_TAG = re.compile(r"<(/?)(think|thinking|thought|seed:think)>|\[(/?)(THINK)\]")
_FENCE_LINE = re.compile(r"^[ \t]*```", re.M)


def read_reply(wire: dict[str, Any], *, opened: bool) -> tuple[Message, dict[str, Any]]:
    """Return the reply with its reasoning set apart, and the fields to send back with it.

    `opened` says that the content is known to begin inside a think block.
    """
    wire = json.loads(encodable(json.dumps(wire, ensure_ascii=False)))
    reply = reply_from_wire(wire)
    fields = {key: wire[key] for key in (*REASONING_KEYS, *SIGNATURE_KEYS) if wire.get(key)}
    signatures = [
        {key: call[key] for key in SIGNATURE_KEYS if call.get(key)} for call in wire.get("tool_calls") or ()
    ]
    thought, answer, finished = split_reasoning(reply.content, opened=opened and not reply.reasoning)
    if answer != (wire.get("content") or ""):
        fields["content"] = wire["content"]
    if answer != reply.content:
        reasoning = "\n\n".join(filter(None, (reply.reasoning, thought)))
        # A call that the server found in an unfinished thought is only a draft.
        calls = reply.tool_calls if finished else ()
        reply = Message(role="assistant", content=answer, reasoning=reasoning, tool_calls=calls)
    if reply.tool_calls and any(signatures):
        fields["tool_calls"] = signatures
    return reply, fields


def split_reasoning(text: str, *, opened: bool = False) -> tuple[str, str, bool]:
    """Return the reasoning that a server left in the text, the rest, and whether the reasoning ended.

    A closing tag needs no opening one, which may be the end of the prompt. A tag in code is only text.
    """
    thoughts: list[str] = []
    answer, start, position = "", 0, 0
    while tag := _TAG.search(text, position):
        before, position = text[start : tag.start()], tag.end()
        if tag[1] or tag[3]:
            if thoughts or (_ends_in_code(before) and not opened):
                continue
            thoughts.append(before)
        elif before.rpartition("\n")[2].strip() or _ends_in_code(before) or "<tool_call>" in before:
            continue
        else:
            answer += before
            closing = f"{tag[0][0]}/{tag[0][1:]}"
            thought, closed, _ = text[position:].partition(closing)
            thoughts.append(thought)
            if not closed:
                return "\n\n".join(map(str.strip, thoughts)), answer.strip(), False
            position += len(thought) + len(closing)
        start = position
    if not thoughts:
        return (text.strip(), "", False) if opened else ("", text, True)
    return "\n\n".join(map(str.strip, thoughts)), (answer + text[start:]).strip(), True


def _ends_in_code(text: str) -> bool:
    """Tell whether the text ends inside a fenced block, a span of code or a quotation."""
    line = text.rpartition("\n")[2]
    in_block = len(_FENCE_LINE.findall(text)) % 2
    in_span = line.replace("```", "").count("`") % 2 or line.replace('\\"', "").count('"') % 2
    return bool(in_block or in_span or line.endswith(" '"))


def shows_opened_thinking(wire: dict[str, Any]) -> bool:
    """Tell whether a reply closes a think block that the server's template must have opened."""
    content = wire.get("content")
    tag = _TAG.search(content) if isinstance(content, str) else None
    return bool(tag and (tag[1] or tag[3]) and not _ends_in_code(tag.string[: tag.start()]))


def history_to_wire(request: ModelRequest, *, keep_thinking: bool) -> list[dict[str, Any]]:
    """Return the request's messages, with each reply of this server as it came."""
    # The turns on the path come first, so that replies that read alike keep their own signatures.
    unmatched = [*request.path, *request.recorded]
    history, unreadable = [], set[str | None]()
    for message in request.messages:
        if message.role == "assistant":
            turn = next((turn for turn in unmatched if _same_reply(turn.reply, message)), None)
            if turn:
                unmatched.remove(turn)
            unreadable = {call.id for call in message.tool_calls if not call.name}
            history.append(_reply_to_wire(message, turn, keep_thinking))
        elif message.role == "tool" and message.tool_call_id in unreadable:
            history.append({"role": "user", "content": message.content})
        else:
            history.append(message_to_wire(message))
    return history


def _same_reply(recorded: Message, sent: Message) -> bool:
    calls = [[(call.name, call.arguments) for call in reply.tool_calls] for reply in (recorded, sent)]
    return recorded.content.strip() == sent.content.strip() and calls[0] == calls[1]


def _reply_to_wire(message: Message, turn: Turn | None, keep_thinking: bool) -> dict[str, Any]:
    fields = dict(turn.server_fields) if turn else {}
    # An agent that drops a reply's reasoning means to. Signatures go back all the same.
    if not keep_thinking or (turn and turn.reply.reasoning and not message.reasoning):
        fields = {key: value for key, value in fields.items() if key not in (*REASONING_KEYS, "content")}
    wire = message_to_wire(message)
    if turn or not keep_thinking:
        wire.pop("reasoning_content", None)
    signatures = fields.pop("tool_calls", ())
    for call, signature in zip(wire.get("tool_calls", ()), signatures, strict=False):
        call |= signature
    wire |= fields
    # Servers refuse a call without a name, and a message without content.
    if calls := [call for call in wire.pop("tool_calls", ()) if call["function"]["name"]]:
        wire["tool_calls"] = calls
    elif not str(wire["content"] or "").strip():
        wire["content"] = "\n".join(str(call.arguments) for call in message.tool_calls).strip() or _NO_ANSWER
    return wire
