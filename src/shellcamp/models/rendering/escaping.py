"""Text that spells a control token, say in a file that the agent printed, must stay text."""

import json
import re
from collections.abc import Sequence
from typing import Any

from shellcamp.core.records import Message, Tool
from shellcamp.models.wire import message_to_wire, tool_to_wire

# Noncharacters, set aside by Unicode for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_SHIELDED = re.compile(rf"{_OPEN}(\d+){_CLOSE}")
# Qwen has tokens for these, but does not mark them as special.
_TAGS = {f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")}


class ControlTokenEscaper:
    """Swaps such text for placeholders before a template sees it, and back when its output is encoded."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self.special = {token.content for token in added if token.special}
        self._tags = {token.content for token in added if not token.special} & _TAGS
        self._hidden = sorted({*self.special, *self._tags, _OPEN}, key=lambda text: (-len(text), text))
        self._pattern = re.compile("|".join(map(re.escape, self._hidden)))

    def messages(self, messages: Sequence[Message]) -> list[Any]:
        # A system prompt is the user's own, and may name the tags to say how they are used.
        return [
            self._hide(message_to_wire(each, for_template=True), tags=each.role != "system")
            for each in messages
        ]

    def tools(self, tools: Sequence[Tool]) -> list[Any] | None:
        return [self._hide(tool_to_wire(tool), tags=True) for tool in tools] or None

    def _hide(self, wire: object, *, tags: bool) -> Any:
        def placeholder(hit: re.Match[str]) -> str:
            spared = not tags and hit[0] in self._tags
            return hit[0] if spared else f"{_OPEN}{self._hidden.index(hit[0])}{_CLOSE}"

        return json.loads(self._pattern.sub(placeholder, json.dumps(wire, ensure_ascii=False)))

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(_SHIELDED.split(text)):
            shielded = index % 2 == 1
            piece = self._hidden[int(piece)] if shielded else piece
            # A tokenizer splits only special tokens on request, so a tag goes in two halves.
            for part in (piece[0], piece[1:]) if shielded and piece in self._tags else (piece,):
                ids += self._tokenizer.encode(part, add_special_tokens=False, split_special_tokens=shielded)
        return ids
