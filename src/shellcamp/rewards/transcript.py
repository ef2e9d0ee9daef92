"""A rollout as the judge reads it: bounded, with no text that a chat template would take for its own."""

import json
import re
from collections.abc import Iterator

from shellcamp.core.records import Message, Rollout
from shellcamp.core.text import head_and_tail
from shellcamp.models.wire import encodable

_ROLES = {"system": "system prompt", "assistant": "agent", "user": "to the agent", "tool": "to the agent"}
# The judge's tokenizer is unknown, so this goes by shape: <|end|>, </think>, <end_of_turn>, [INST].
_ANGLE = re.compile(r"<(?=[|\uff5c]|[^\s<>]{1,60}>)")
_SQUARE = re.compile(r"\[(?=/?g?[A-Z_]{3,40}\]|\|\w+\|\]|e~\[)")
_FRAME = 100
"""Room for a block's title and marks."""
_LEAST = 400


def transcript(rollout: Rollout, limit: int) -> dict[str, str]:
    """A text for each message, by its title. With their frames they take about `limit` characters at most."""
    blocks = [(f"{n}. {role}", text) for n, (role, text) in enumerate(_messages(rollout), 1)]
    if sum(min(len(text), _LEAST) + _FRAME for _, text in blocks) > limit:
        side = (limit - 2 * _FRAME) // (_LEAST + _FRAME) // 2
        blocks[side:-side] = [("left out", f"{len(blocks) - 2 * side} messages")]
    blocks.append(("stop reason", rollout.stop))
    # Only the longest are cut, so that one flood of output does not crowd out the rest.
    room = limit - _FRAME * len(blocks)
    for left, size in zip(range(len(blocks), 0, -1), sorted(len(text) for _, text in blocks), strict=True):
        if size * left > room:
            blocks = [(title, head_and_tail(text, room // left)) for title, text in blocks]
            break
        room -= size
    return {title: _defused(text) for title, text in blocks}


def _messages(rollout: Rollout) -> Iterator[tuple[str, str]]:
    """Without asides, and without the model's reasoning, which should not be written for a judge."""
    history: list[Message] = []
    for turn in rollout.turns:
        if turn.aside:
            continue
        if turn.tools and not history:
            yield "tools", json.dumps([tool.model_dump() for tool in turn.tools], ensure_ascii=False)
        known = 0
        if turn.parent is None:  # A new root may repeat what was said.
            while known < min(len(history), len(turn.messages)) and history[known] == turn.messages[known]:
                known += 1
            del history[known:]
        for message in (*turn.messages[known:], turn.reply):
            history.append(message)
            calls = [f"{c.name}({json.dumps(c.arguments, ensure_ascii=False)})" for c in message.tool_calls]
            yield _ROLES[message.role], "\n".join(filter(None, [message.content, *calls]))


def _defused(text: str) -> str:
    """With look-alike brackets, which Unicode normalisation does not turn back."""
    return _SQUARE.sub("\u27e6", _ANGLE.sub("\u2039", encodable(text)))
