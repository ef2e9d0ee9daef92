"""A Renderer for any transformers tokenizer with a chat template."""

from collections.abc import Sequence
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.models.rendering.escaping import ControlTokenEscaper
from shellcamp.models.replies import parse_reply

_MARK = "3f9c1e7a"
_ASKED = Message(role="user", content="?")
_ANSWERED = Message(role="assistant", content=_MARK)


class TemplateRenderer:
    def __init__(self, tokenizer: Any, *, stop_ids: Sequence[int] = (), thinking: bool | None = None) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path}: has no chat template; use an instruct or chat model")
        self._tokenizer = tokenizer
        self._options = {} if thinking is None else {"enable_thinking": thinking}
        self._shield = ControlTokenEscaper(tokenizer)
        self._encode, special = self._shield.encode, self._shield.special
        closing = self._encode(self._apply([_ASKED, _ANSWERED], prompt=False).rpartition(_MARK)[2])
        ends = [token for token in closing if tokenizer.convert_ids_to_tokens(token) in special]
        self._end_of_turn: int = ends[0] if ends else tokenizer.eos_token_id
        self.stop_ids = sorted({self._end_of_turn, tokenizer.eos_token_id, *stop_ids} - {None})
        self.native_tools = self._round_trips_a_call()

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, prompt: bool) -> str:
        text: str = self._tokenizer.apply_chat_template(
            self._shield.messages(messages),
            tools=self._shield.tools(tools),
            tokenize=False,
            add_generation_prompt=prompt,
            **self._options,
        )
        return text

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
        return parse_reply(self.decode(body), tools, thinking=self._opens_thinking(prompt))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _opens_thinking(self, prompt: Sequence[int]) -> bool:
        return bool(self._tokenizer.decode(list(prompt[-8:])).rstrip().endswith("<think>"))

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        opening = self._apply([_ASKED], prompt=True)
        if opening.rstrip().endswith("</think>"):  # The prompt has closed the block.
            reply = reply.model_copy(update={"reasoning": ""})
        whole = self._apply([_ASKED, reply], prompt=False)
        if whole.startswith(opening):
            text = whole.removeprefix(opening)
        else:  # The template heads a finished turn differently, so find where the content starts.
            text = whole[self._apply([_ASKED, _ANSWERED], prompt=False).rindex(_MARK) :]
            reasoning = self._shield.messages([reply])[0].get("reasoning_content", "")
            text = f"{reasoning}\n</think>\n\n{text}" if self._opens_thinking(prompt) else text
        ids = self._encode(text)
        end = next((index for index, token in enumerate(ids) if token in self.stop_ids), None)
        return [*ids, self._end_of_turn] if end is None else ids[: end + 1]
