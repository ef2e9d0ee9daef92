"""A Renderer for a model family that the `renderers` package knows."""

from collections.abc import Sequence
from typing import Any

import renderers  # type: ignore[import-untyped, unused-ignore]

from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.models.rendering.escaping import ControlTokenEscaper
from shellcamp.models.replies import parse_reply, read_call

_ASKED = Message(role="user", content="?")


class _ShieldedTokenizer:
    """All that the package needs of a tokenizer. It cannot be called, so no offsets are worked out."""

    def __init__(self, tokenizer: Any, shield: ControlTokenEscaper) -> None:
        self._tokenizer, self._shield = tokenizer, shield
        self.name_or_path, self.convert_tokens_to_ids = (
            tokenizer.name_or_path,
            tokenizer.convert_tokens_to_ids,
        )
        self.unk_token_id, self.eos_token_id = tokenizer.unk_token_id, tokenizer.eos_token_id

    def encode(self, text: str, **_: object) -> list[int]:
        return self._shield.encode(text)

    def decode(self, ids: Sequence[int], **_: object) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


class FamilyRenderer:
    native_tools = True

    def __init__(self, tokenizer: Any, family: str, *, stop_ids: Sequence[int] = (), thinking: bool) -> None:
        self._shield = ControlTokenEscaper(tokenizer)
        self._tokenizer = _ShieldedTokenizer(tokenizer, self._shield)
        self._bare_calls = family == "llama-3"
        self._thinking = thinking and not self._bare_calls
        config = renderers.config_from_name(family)
        # Reasoning is dropped in one place for all renderers, so the package is to bridge whenever it can.
        options = {"thinking_retention": "all"} | ({} if self._bare_calls else {"enable_thinking": thinking})
        self._family = renderers.create_renderer(self._tokenizer, type(config)(**options))
        self.stop_ids = sorted({*self._family.get_stop_token_ids(), *stop_ids})
        # Every prompt ends as this one does, so it can stand in for a long one.
        self._opening = self.render([_ASKED], ())
        self._opens_thinking = self._tokenizer.decode(self._opening).rstrip().endswith("<think>")

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        wire, offered = self._shield.messages(messages), self._shield.tools(tools)
        return list(self._family.render_ids(wire, tools=offered, add_generation_prompt=True))

    def extend(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int] | None:
        """A reply that was cut short is closed here, its reasoning too, with tokens that are not trained."""
        wire, before = self._shield.messages(messages), [*self._opening, *reply_ids]
        bridged = self._family.bridge_to_next_turn(list(self._opening), list(reply_ids), wire)
        if bridged is None or bridged.token_ids[: len(before)] != before:
            return None
        return list(bridged.token_ids[len(before) :])

    def parse(self, prompt: Sequence[int], reply_ids: Sequence[int], tools: Sequence[Tool]) -> Message:
        body = list(reply_ids[:-1] if reply_ids[-1] in self.stop_ids else reply_ids)
        if not tools:  # What looks like a call is then part of the text.
            return parse_reply(self._tokenizer.decode(body), (), thinking=self._opens_thinking)
        if self._bare_calls:
            return self._parse_bare(self._tokenizer.decode(body), tools)
        try:
            parsed = self._family.parse_response(body, prompt_ids=self._opening)
        except (ValueError, RecursionError):  # JSON that is nested too deeply, or has an endless number.
            return parse_reply(self._tokenizer.decode(body), tools, thinking=self._opens_thinking)
        # The package finds the calls. It would trim their arguments, so they are read here.
        calls = [
            ("", call.raw) if call.status == "unclosed_block" else read_call(call.raw.strip(), tools)
            for call in parsed.tool_calls
        ]
        return Message(
            role="assistant",
            content=parsed.content,
            reasoning=(parsed.reasoning_content or "").strip(),
            tool_calls=tuple(
                ToolCall(id=f"call_{index}", name=name, arguments=arguments)
                for index, (name, arguments) in enumerate(calls)
            ),
        )

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def _parse_bare(self, text: str, tools: Sequence[Tool]) -> Message:
        """Llama's call is its whole reply, at times after a tag that the package does not expect."""
        text = text.strip()
        if not text.startswith(("<|python_tag|>", "{")):
            return Message(role="assistant", content=text)
        name, arguments = read_call(text.removeprefix("<|python_tag|>").strip(), tools)
        if not name and text.startswith("{") and '"name"' not in text:
            return Message(role="assistant", content=text)
        return Message(role="assistant", tool_calls=(ToolCall(id="call_0", name=name, arguments=arguments),))

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        reply = reply if self._thinking else reply.model_copy(update={"reasoning": ""})
        whole = self._family.render_ids(self._shield.messages([_ASKED, reply]))
        differ = (index for index, token in enumerate(self._opening) if token != whole[index])
        start = end = next(differ, len(self._opening))
        # The prompt's last token may have merged with the reply's first, as two newlines do.
        owed, decode = self._tokenizer.decode(self._opening[start:]), self._tokenizer.decode
        while end < len(whole) and len(decode(whole[start:end])) < len(owed):
            end += 1
        ids = self._shield.encode(decode(whole[start:end]).removeprefix(owed)) + list(whole[end:])
        return ids[: next(index for index, token in enumerate(ids) if token in self.stop_ids) + 1]
