"""A Renderer for any transformers tokenizer with a chat template."""

import json
import re
from collections.abc import Sequence
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.models.replies import parse_reply
from shellcamp.models.wire import message_to_wire, tool_to_wire

_MARK = "3f9c1e7a"
_ASKED = Message(role="user", content="?")
_ANSWERED = Message(role="assistant", content=_MARK)
# Noncharacters, set aside by Unicode for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_SHIELDED = re.compile(rf"{_OPEN}(\d+){_CLOSE}")


class TemplateRenderer:
    """Reasoning always stays in the context, since earlier turns are never rendered again."""

    def __init__(self, tokenizer: Any, *, stop_ids: Sequence[int] = (), thinking: bool | None = None) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path}: has no chat template; use an instruct or chat model")
        self._tokenizer = tokenizer
        self._options = {} if thinking is None else {"enable_thinking": thinking}
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = [*sorted(special, key=lambda text: (-len(text), text)), _OPEN]
        self._special_pattern = re.compile("|".join(map(re.escape, self._special)))
        closing = self._encode(self._apply([_ASKED, _ANSWERED], prompt=False).rpartition(_MARK)[2])
        ends = [token for token in closing if tokenizer.convert_ids_to_tokens(token) in special]
        self._end_of_turn: int = ends[0] if ends else tokenizer.eos_token_id
        self.stop_ids = sorted({self._end_of_turn, tokenizer.eos_token_id, *stop_ids} - {None})
        self.native_tools = self._round_trips_a_call()

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, prompt: bool) -> str:
        # Text that spells a control token, say in a file that the agent printed, must stay text.
        wire = json.dumps([message_to_wire(each, for_template=True) for each in messages], ensure_ascii=False)
        wire = self._special_pattern.sub(lambda hit: f"{_OPEN}{self._special.index(hit[0])}{_CLOSE}", wire)
        text: str = self._tokenizer.apply_chat_template(
            json.loads(wire),
            tools=[tool_to_wire(tool) for tool in tools] or None,
            tokenize=False,
            add_generation_prompt=prompt,
            **self._options,
        )
        return text

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(_SHIELDED.split(text)):
            shielded = index % 2 == 1
            piece = self._special[int(piece)] if shielded else piece
            ids += self._tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=shielded)
        return ids

    def _round_trips_a_call(self) -> bool:
        """A model has native tool calls if its template shows tools, and writes calls that we can read."""
        schema = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
        tool = Tool(name="probe", description=_MARK, parameters=schema)
        call = ToolCall(id="call_0", name=tool.name, arguments={"text": "a b"})
        try:
            prompt = self.render([_ASKED], [tool])
            written = self.write(prompt, Message(role="assistant", tool_calls=(call,)))
        except Exception:  # Templates raise whatever they like at what they do not support.
            return False
        shown = _MARK in self._tokenizer.decode(prompt)
        return shown and self.parse(prompt, written, [tool]).tool_calls == (call,)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        return self._encode(self._apply(messages, tools, prompt=True))

    def extend(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int] | None:
        if not messages or any(message.role in ("system", "assistant") for message in messages):
            return None
        _, mark, rest = self._apply([_ASKED, _ANSWERED, *messages], prompt=True).partition(_MARK)
        ids = self._encode(rest)
        if not mark or self._end_of_turn not in ids:
            return None
        # A reply that was cut short is closed here, with a token that is not trained.
        return ids[ids.index(self._end_of_turn) + 1 :] if reply_ids[-1] in self.stop_ids else ids

    def parse(self, prompt: Sequence[int], reply_ids: Sequence[int], tools: Sequence[Tool]) -> Message:
        body = reply_ids[:-1] if reply_ids[-1] in self.stop_ids else reply_ids
        text = self._tokenizer.decode(list(body), clean_up_tokenization_spaces=False)
        return parse_reply(text, tools, thinking=self._opens_thinking(prompt))

    def _opens_thinking(self, prompt: Sequence[int]) -> bool:
        return bool(self._tokenizer.decode(list(prompt[-8:])).rstrip().endswith("<think>"))

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        opening, whole = self._apply([_ASKED], prompt=True), self._apply([_ASKED, reply], prompt=False)
        if whole.startswith(opening):
            text = whole.removeprefix(opening)
        else:  # The template heads a finished turn differently, so find where the content starts.
            text = whole[self._apply([_ASKED, _ANSWERED], prompt=False).rindex(_MARK) :]
            text = f"{reply.reasoning}\n</think>\n\n{text}" if self._opens_thinking(prompt) else text
        ids = self._encode(text)
        end = next((index for index, token in enumerate(ids) if token in self.stop_ids), None)
        return [*ids, self._end_of_turn] if end is None else ids[: end + 1]
