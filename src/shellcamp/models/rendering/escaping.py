"""Keep ordinary text from being encoded as a control token, such as `<|im_end|>`.

Control tokens mark the structure of a conversation. If the agent prints a file that spells one, the model
must see the characters, and not the end of a message.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from shellcamp.core.records import Message, Tool
from shellcamp.models.wire import message_to_wire, tool_to_wire

# A placeholder is a number between two noncharacters, which Unicode sets aside for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_PLACEHOLDER = re.compile(rf"{_OPEN}(\d+)[^{_CLOSE}]*{_CLOSE}")
# Qwen has tokens for these, but does not mark them as special.
_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"}


class ControlTokenEscaper:
    """Swaps text that spells a control token for a placeholder, which a chat template leaves alone.

    `encode` then turns each placeholder in the template's output back into ordinary tokens.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self.special = {token.content for token in added if token.special}
        """The text of each of the tokenizer's special tokens."""
        self._tags = {token.content for token in added if not token.special} & _TAGS
        self._escaped = sorted({*self.special, *self._tags, _OPEN}, key=lambda text: (-len(text), text))
        """The texts that are swapped, longest first. A placeholder holds an index into this list."""
        self._pattern = re.compile("|".join(map(re.escape, self._escaped)))

    def messages(self, messages: Sequence[Message]) -> list[Any]:
        """Return the messages as a template takes them, with placeholders."""
        # A system prompt is the user's own, and may name the tags to say how they are used.
        return [
            self._escape(message_to_wire(message, for_template=True), tags_too=message.role != "system")
            for message in messages
        ]

    def tools(self, tools: Sequence[Tool]) -> list[Any] | None:
        """Return the tools as a template takes them, with placeholders. For no tools that is None."""
        return [self._escape(tool_to_wire(tool), tags_too=True) for tool in tools] or None

    def _escape(self, wire: object, *, tags_too: bool) -> Any:
        """Put placeholders into all the strings of some JSON data."""

        def placeholder(found: re.Match[str]) -> str:
            if not tags_too and found[0] in self._tags:
                return found[0]
            # A bracket stays in sight, since MiniCPM5's template wraps an argument in CDATA if it has one.
            bracket = "<" if "<" in found[0] else ""
            return f"{_OPEN}{self._escaped.index(found[0])}{bracket}{_CLOSE}"

        return json.loads(self._pattern.sub(placeholder, json.dumps(wire, ensure_ascii=False)))

    def encode(self, text: str) -> list[int]:
        """Encode a template's output. Each placeholder becomes ordinary tokens that spell its text."""
        ids: list[int] = []
        # The pieces alternate between plain text and the number of a placeholder.
        for index, piece in enumerate(_PLACEHOLDER.split(text)):
            is_escaped = index % 2 == 1
            parts = [piece]
            if is_escaped:
                original = self._escaped[int(piece)]
                # A tokenizer splits only special tokens on request, so a tag goes in two parts.
                parts = [original[0], original[1:]] if original in self._tags else [original]
            for part in parts:
                ids += self._tokenizer.encode(part, add_special_tokens=False, split_special_tokens=is_escaped)
        return ids
