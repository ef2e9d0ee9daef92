"""The renderer for a family of models, such as Qwen3, whose chat format the `renderers` package knows.

`Renderer` in `core/protocols.py` documents the methods.
"""

from collections.abc import Sequence
from typing import Any

import renderers  # type: ignore[import-untyped, unused-ignore]

from shellcamp.core.records import Message, Tool
from shellcamp.models.rendering.escaping import ControlTokenEscaper
from shellcamp.models.replies import numbered_calls, opens_thinking, parse_reply, read_call

_ASKED = Message(role="user", content="?")


class _EscapingTokenizer:
    """The tokenizer that `renderers` is given, whose `encode` resolves the escaper's placeholders.

    It has no `__call__`, which keeps the package from computing the tokens' character offsets.
    """

    def __init__(self, tokenizer: Any, escaper: ControlTokenEscaper) -> None:
        self._tokenizer = tokenizer
        self._escaper = escaper
        self.name_or_path = tokenizer.name_or_path
        self.convert_tokens_to_ids = tokenizer.convert_tokens_to_ids
        self.unk_token_id = tokenizer.unk_token_id
        self.eos_token_id = tokenizer.eos_token_id

    def encode(self, text: str, **_: object) -> list[int]:
        return self._escaper.encode(text)

    def decode(self, ids: Sequence[int], **_: object) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


class FamilyRenderer:
    """A `Renderer` that leaves a family's format to the `renderers` package."""

    native_tools = True

    def __init__(self, tokenizer: Any, family: str, *, stop_ids: Sequence[int] = (), thinking: bool) -> None:
        self._escaper = ControlTokenEscaper(tokenizer)
        self._tokenizer = _EscapingTokenizer(tokenizer, self._escaper)
        self._is_llama = family == "llama-3"
        self._thinking = thinking and not self._is_llama
        config = renderers.config_from_name(family)
        # The package is told to keep all reasoning. Where it must be dropped, `ReasoningRetention` does that.
        options: dict[str, object] = {"thinking_retention": "all"}
        if not self._is_llama:
            options["enable_thinking"] = thinking
        self._family = renderers.create_renderer(self._tokenizer, type(config)(**options))
        self.stop_ids = sorted({*self._family.get_stop_token_ids(), *stop_ids})
        self._short_prompt = self.render([_ASKED], ())
        """Every prompt ends as this one does, so it can stand in for a long one."""
        self._opens_thinking = opens_thinking(self.decode, self._short_prompt)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        wire_messages = self._escaper.messages(messages)
        wire_tools = self._escaper.tools(tools)
        return list(self._family.render_ids(wire_messages, tools=wire_tools, add_generation_prompt=True))

    def extend(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int] | None:
        # A reply that was cut short is closed here, its reasoning too, with tokens that are not trained.
        wire = self._escaper.messages(messages)
        bridged = self._family.bridge_to_next_turn(list(self._short_prompt), list(reply_ids), wire)
        before = [*self._short_prompt, *reply_ids]
        if bridged is None or bridged.token_ids[: len(before)] != before:
            return None
        return list(bridged.token_ids[len(before) :])

    def parse(self, prompt: Sequence[int], reply_ids: Sequence[int], tools: Sequence[Tool]) -> Message:
        body = list(reply_ids[:-1] if reply_ids[-1] in self.stop_ids else reply_ids)
        if not tools:  # What looks like a call is then part of the text.
            return parse_reply(self.decode(body), (), thinking=self._opens_thinking)
        if self._is_llama:
            return _parse_llama_reply(self.decode(body), tools)
        try:
            parsed = self._family.parse_response(body, prompt_ids=self._short_prompt)
        except (ValueError, RecursionError):  # The JSON is nested too deeply, or has an endless number.
            return parse_reply(self.decode(body), tools, thinking=self._opens_thinking)
        # The package finds the calls. It would trim their arguments, so they are read here.
        calls = [
            ("", call.raw) if call.status == "unclosed_block" else read_call(call.raw.strip(), tools)
            for call in parsed.tool_calls
        ]
        return Message(
            role="assistant",
            content=parsed.content,
            reasoning=(parsed.reasoning_content or "").strip(),
            tool_calls=numbered_calls(calls),
        )

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        if not self._thinking:
            reply = reply.model_copy(update={"reasoning": ""})
        whole = self._family.render_ids(self._escaper.messages([_ASKED, reply]))
        start = 0
        while start < len(self._short_prompt) and self._short_prompt[start] == whole[start]:
            start += 1
        # The prompt's last token may have merged with the reply's first, as two newlines do. The tokens from
        # `start` to `end` cover the rest of the prompt, and are encoded again without it.
        prompt_rest = self.decode(self._short_prompt[start:])
        end = start
        while end < len(whole) and len(self.decode(whole[start:end])) < len(prompt_rest):
            end += 1
        ids = self._escaper.encode(self.decode(whole[start:end]).removeprefix(prompt_rest)) + list(
            whole[end:]
        )
        first_stop = next(index for index, token in enumerate(ids) if token in self.stop_ids)
        return ids[: first_stop + 1]


def _parse_llama_reply(text: str, tools: Sequence[Tool]) -> Message:
    """Read a reply of Llama's, whose call is its whole text, at times after a tag that the package lacks."""
    text = text.strip()
    if not text.startswith(("<|python_tag|>", "{")):
        return Message(role="assistant", content=text)
    name, arguments = read_call(text.removeprefix("<|python_tag|>").strip(), tools)
    if not name and text.startswith("{") and '"name"' not in text:
        return Message(role="assistant", content=text)
    return Message(role="assistant", tool_calls=numbered_calls([(name, arguments)]))
