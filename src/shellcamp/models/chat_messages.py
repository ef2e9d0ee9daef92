"""Read a chat server's reply, and send it back in later requests as it came.

A `Message` holds reasoning as plain text. Servers want it back under the key that they used, or inside the
content. Some also attach signatures, which are opaque data about the reasoning, and refuse a history without
them. A turn keeps those parts in `server_fields`. "Wire" means OpenAI's JSON form of a message.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from shellcamp.core.records import Message, Turn
from shellcamp.models.recorder import ModelRequest, same_calls
from shellcamp.models.wire import REASONING_KEYS, encodable, message_to_wire, reply_from_wire

SIGNATURE_KEYS = (
    "reasoning_details",
    "reasoning_opaque",
    "thinking_blocks",
    "extra_content",
    "provider_specific_fields",
    "thought_signature",
)
"""The keys under which servers give opaque data about their reasoning, which must go back to them."""
_NO_ANSWER = "[no answer]"
_TAG = re.compile(r"<(/?)(think|thinking|thought|seed:think)>|\[(/?)(THINK)\]")
"""A tag that opens or closes a model's reasoning."""
_FENCE_LINE = re.compile(r"^[ \t]*```", re.M)


def read_reply(wire: dict[str, Any], *, opened: bool) -> tuple[Message, dict[str, Any]]:
    """Return the reply with its reasoning set apart, and the fields to send back with it.

    `opened` says that the content is known to begin inside a think block.
    """
    # The round trip through JSON lets `encodable` mend every string in the message, at any depth.
    wire = json.loads(encodable(json.dumps(wire, ensure_ascii=False)))
    reply = reply_from_wire(wire)
    fields = {key: wire[key] for key in (*REASONING_KEYS, *SIGNATURE_KEYS) if wire.get(key)}
    signatures = []
    for call in wire.get("tool_calls") or ():
        signatures.append({key: call[key] for key in SIGNATURE_KEYS if call.get(key)})
    thought, answer, finished = split_reasoning(reply.content, opened=opened and not reply.reasoning)
    if answer != (wire.get("content") or ""):
        fields["content"] = wire["content"]
    if answer != reply.content:
        reasoning = "\n\n".join(text for text in (reply.reasoning, thought) if text)
        # A call that the server found in an unfinished thought is only a draft.
        calls = reply.tool_calls if finished else ()
        reply = Message(role="assistant", content=answer, reasoning=reasoning, tool_calls=calls)
    if reply.tool_calls and any(signatures):
        fields["tool_calls"] = signatures
    return reply, fields


def split_reasoning(text: str, *, opened: bool = False) -> tuple[str, str, bool]:
    """Return the reasoning that a server left in the text, the rest, and whether the reasoning ended.

    `opened` says that the prompt ended with an opening tag such as `<think>`, so the text begins as
    reasoning. Even without it, a closing tag needs no opening one. An opening tag counts only at the start of
    a line, and a tag inside code is ordinary text.
    """
    thoughts: list[str] = []
    answer = ""
    # The text before `start` has been classified as reasoning or answer. The search for the next tag begins
    # at `position`.
    start = position = 0
    while tag := _TAG.search(text, position):
        before = text[start : tag.start()]
        position = tag.end()
        if _is_closing(tag):
            if thoughts or (_ends_in_code(before) and not opened):
                continue
            thoughts.append(before)
        else:
            is_within_line = bool(before.rpartition("\n")[2].strip())
            if is_within_line or _ends_in_code(before) or "<tool_call>" in before:
                continue
            answer += before
            closing_tag = f"{tag[0][0]}/{tag[0][1:]}"
            thought, closed, _ = text[position:].partition(closing_tag)
            thoughts.append(thought)
            if not closed:
                return "\n\n".join(map(str.strip, thoughts)), answer.strip(), False
            position += len(thought) + len(closing_tag)
        start = position
    if thoughts:
        return "\n\n".join(map(str.strip, thoughts)), (answer + text[start:]).strip(), True
    if opened:
        return text.strip(), "", False
    return "", text, True


def _is_closing(tag: re.Match[str]) -> bool:
    """Tell whether a match of `_TAG` ends the reasoning."""
    return tag[0].startswith(("</", "[/"))


def _ends_in_code(text: str) -> bool:
    """Tell whether the text ends inside a fenced block, a span of code or a quotation."""
    line = text.rpartition("\n")[2]
    in_block = len(_FENCE_LINE.findall(text)) % 2 == 1
    in_span = line.replace("```", "").count("`") % 2 == 1
    in_quotes = line.replace('\\"', "").count('"') % 2 == 1 or line.endswith(" '")
    return in_block or in_span or in_quotes


def shows_opened_thinking(wire: dict[str, Any]) -> bool:
    """Tell whether a reply closes a think block that the server's template must have opened."""
    content = wire.get("content")
    if not isinstance(content, str):
        return False
    tag = _TAG.search(content)
    return tag is not None and _is_closing(tag) and not _ends_in_code(content[: tag.start()])


class _SentHistory(NamedTuple):
    """A rollout's latest request, and its messages as they were sent."""

    path: tuple[Turn, ...]
    messages: tuple[Message, ...]
    wire: list[dict[str, Any]]


def history_to_wire(request: ModelRequest, *, keep_thinking: bool) -> list[dict[str, Any]]:
    """Return the request's messages, with each reply of this server as it came. Do not edit the result.

    If the request only adds to the one before, as most do, only the new messages are written.
    """
    sent: _SentHistory | None = request.cache.get("history")
    if sent and _adds_one_turn(request, sent):
        new_messages = request.messages[len(sent.messages) :]
        wire = sent.wire + _messages_to_wire(new_messages, [request.path[-1]], keep_thinking)
    else:
        # The turns that this request continues are matched first. If two replies have the same text, each
        # then gets its own signatures.
        wire = _messages_to_wire(request.messages, [*request.path, *request.recorded], keep_thinking)
    request.cache["history"] = _SentHistory(request.path, request.messages, wire)
    return wire


def _adds_one_turn(request: ModelRequest, sent: _SentHistory) -> bool:
    """Tell whether a request is the one that was sent, then its reply, and then no other reply."""
    new_messages = request.messages[len(sent.messages) :]
    return (
        bool(request.path)
        and request.path[:-1] == sent.path
        and request.messages[: len(sent.messages)] == sent.messages
        and new_messages == (request.path[-1].reply, *request.added)
        and all(message.role != "assistant" for message in request.added)
    )


def _messages_to_wire(
    messages: Sequence[Message], unmatched: list[Turn], keep_thinking: bool
) -> list[dict[str, Any]]:
    """Write messages for the history. Each reply takes its turn out of `unmatched`."""
    history = []
    malformed_ids: set[str] = set()
    for message in messages:
        if message.role == "assistant":
            turn = _take_turn_of(message, unmatched)
            malformed_ids = {call.id for call in message.tool_calls if not call.name}
            history.append(_reply_to_wire(message, turn, keep_thinking))
        elif message.role == "tool" and message.tool_call_id in malformed_ids:
            # The call is not sent back, so its result cannot be a tool's message.
            history.append({"role": "user", "content": message.content})
        else:
            history.append(message_to_wire(message))
    return history


def _take_turn_of(reply: Message, turns: list[Turn]) -> Turn | None:
    """Remove from `turns` the first whose reply has this text and these calls, and return it."""
    for index, turn in enumerate(turns):
        if turn.reply.content.strip() == reply.content.strip() and same_calls(turn.reply, reply):
            return turns.pop(index)
    return None


def _reply_to_wire(message: Message, turn: Turn | None, keep_thinking: bool) -> dict[str, Any]:
    """Write a reply for the history. `turn` is where it was recorded, or None if the agent made it up."""
    fields = dict(turn.server_fields) if turn else {}
    # If the agent removed a reply's reasoning, it is not put back. The signatures are still sent.
    agent_dropped_reasoning = turn and turn.reply.reasoning and not message.reasoning
    if not keep_thinking or agent_dropped_reasoning:
        fields = {key: value for key, value in fields.items() if key not in (*REASONING_KEYS, "content")}
    wire = message_to_wire(message)
    if turn or not keep_thinking:  # A recorded reply has its reasoning in `fields`, as the server wrote it.
        wire.pop("reasoning_content", None)
    signatures = fields.pop("tool_calls", ())
    for call, signature in zip(wire.get("tool_calls", ()), signatures, strict=False):
        call.update(signature)
    wire |= fields
    # Servers refuse a call without a name, and a message without content.
    named_calls = [call for call in wire.pop("tool_calls", ()) if call["function"]["name"]]
    if named_calls:
        wire["tool_calls"] = named_calls
    elif not str(wire["content"] or "").strip():
        wire["content"] = "\n".join(str(call.arguments) for call in message.tool_calls).strip() or _NO_ANSWER
    return wire
