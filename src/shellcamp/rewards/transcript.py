"""Write a rollout out for the judge: bounded in size, and free of a chat template's special tokens."""

import json
import re
from collections.abc import Iterator

from shellcamp.core.records import Message, Rollout
from shellcamp.core.text import cut_longest
from shellcamp.models.wire import encodable

_ROLES = {"system": "system prompt", "assistant": "agent", "user": "to the agent", "tool": "to the agent"}
# The judge's tokenizer is unknown, so special tokens are recognised by their shape.
_OPENS_ANGLE_TOKEN = re.compile(r"<(?=[|\uff5c]|[^\s<>]{1,60}>)")
"""Matches the first bracket of tokens such as `<|end|>`, `</think>` and `<end_of_turn>`."""
_OPENS_SQUARE_TOKEN = re.compile(r"\[(?=/?g?[A-Z_]{3,40}\]|\|\w+\|\]|e~\[)")
"""Matches the first bracket of tokens such as `[INST]`, `[gMASK]` and `[|user|]`."""
_FRAME_CHARACTERS = 100
"""The room that a block's title and delimiters take."""
_LEAST_CHARACTERS = 400
"""Whole messages are left out before any message is cut to fewer characters than this."""


def transcript(rollout: Rollout, limit: int) -> dict[str, str]:
    """Return the text of each message by its title, such as "2. to the agent", and then the stop reason.

    The result has about `limit` characters at most. That includes each message's frame, which is the title
    and the delimiters that the judge's prompt puts around it.
    """
    blocks = [(f"{number}. {role}", text) for number, (role, text) in enumerate(_messages(rollout), 1)]
    least_needed = sum(min(len(text), _LEAST_CHARACTERS) + _FRAME_CHARACTERS for _, text in blocks)
    if least_needed > limit:
        # Two frames are set aside, for the note on what is left out and for the stop reason.
        per_end = (limit - 2 * _FRAME_CHARACTERS) // (_LEAST_CHARACTERS + _FRAME_CHARACTERS) // 2
        blocks[per_end:-per_end] = [("left out", f"{len(blocks) - 2 * per_end} messages")]
    blocks.append(("stop reason", rollout.stop))
    titles, texts = zip(*blocks, strict=True)
    shortened = cut_longest(texts, limit - _FRAME_CHARACTERS * len(blocks))
    return dict(zip(titles, map(_without_special_tokens, shortened), strict=True))


def _messages(rollout: Rollout) -> Iterator[tuple[str, str]]:
    """Yield the role and the text of each message, once.

    Asides, which are requests for text such as a summary, are left out. So is the model's reasoning, since
    the model should not learn to write its reasoning for a judge.
    """
    history: list[Message] = []
    for turn in rollout.turns:
        if turn.aside:
            continue
        if turn.tools and not history:
            yield "tools", json.dumps([tool.model_dump() for tool in turn.tools], ensure_ascii=False)
        known = 0
        if turn.parent is None:  # A turn that starts anew may repeat the beginning of the history.
            while known < min(len(history), len(turn.messages)) and history[known] == turn.messages[known]:
                known += 1
            del history[known:]
        for message in (*turn.messages[known:], turn.reply):
            history.append(message)
            yield _ROLES[message.role], _text_of(message)


def _text_of(message: Message) -> str:
    lines = [message.content] if message.content else []
    for call in message.tool_calls:
        lines.append(f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})")
    return "\n".join(lines)


def _without_special_tokens(text: str) -> str:
    """Replace the first bracket of each token by a look-alike that Unicode normalisation does not undo."""
    text = _OPENS_ANGLE_TOKEN.sub("\u2039", encodable(text))
    return _OPENS_SQUARE_TOKEN.sub("\u27e6", text)
