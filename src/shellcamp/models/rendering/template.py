"""The renderer for any transformers tokenizer that has a chat template.

A template is opaque code, so its format is learnt by trying it: it is applied to a short conversation whose
reply is a marker, and what follows the marker shows how a reply ends and the next turn begins.
"""

from collections.abc import Sequence
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.models.rendering.escaping import ControlTokenEscaper
from shellcamp.models.replies import opens_thinking, parse_reply

_MARK = "3f9c1e7a"
"""A text that no template writes by itself."""
_ASKED = Message(role="user", content="?")
_ANSWERED = Message(role="assistant", content=_MARK)


class TemplateRenderer:
    """A `Renderer` that applies the model's own chat template."""

    def __init__(self, tokenizer: Any, *, stop_ids: Sequence[int] = (), thinking: bool | None = None) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{tokenizer.name_or_path}: has no chat template; use an instruct or chat model")
        self._tokenizer = tokenizer
        self._options = {} if thinking is None else {"enable_thinking": thinking}
        self._escaper = ControlTokenEscaper(tokenizer)
        self._end_of_turn = self._find_end_of_turn()
        self.stop_ids = sorted({self._end_of_turn, tokenizer.eos_token_id, *stop_ids} - {None})
        self.native_tools = self._round_trips_a_call()

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, prompt: bool) -> str:
        """Return the template's text for the messages. With `prompt`, it goes on to ask for a reply."""
        text: str = self._tokenizer.apply_chat_template(
            self._escaper.messages(messages),
            tools=self._escaper.tools(tools),
            tokenize=False,
            add_generation_prompt=prompt,
            **self._options,
        )
        return text

    def _find_end_of_turn(self) -> int:
        """Return the first special token that the template puts after a reply, or else the end of text."""
        after_reply = self._apply([_ASKED, _ANSWERED], prompt=False).rpartition(_MARK)[2]
        for token in self._escaper.encode(after_reply):
            if self._tokenizer.convert_ids_to_tokens(token) in self._escaper.special:
                return token
        end_of_text: int = self._tokenizer.eos_token_id
        return end_of_text

    def _round_trips_a_call(self) -> bool:
        """Tell whether the template shows tools, and writes calls that `parse` can read back."""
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
        return self._escaper.encode(self._apply(messages, tools, prompt=True))

    def extend(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int] | None:
        if not messages or any(message.role in ("system", "assistant") for message in messages):
            return None
        _, mark, rest = self._apply([_ASKED, _ANSWERED, *messages], prompt=True).partition(_MARK)
        ids = self._escaper.encode(rest)
        if not mark or self._end_of_turn not in ids:
            return None
        if reply_ids[-1] in self.stop_ids:
            return ids[ids.index(self._end_of_turn) + 1 :]
        return ids  # These close the reply that was cut short, with a token that is not trained.

    def parse(self, prompt: Sequence[int], reply_ids: Sequence[int], tools: Sequence[Tool]) -> Message:
        body = reply_ids[:-1] if reply_ids[-1] in self.stop_ids else reply_ids
        return parse_reply(self.decode(body), tools, thinking=opens_thinking(self._tokenizer.decode, prompt))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        opening = self._apply([_ASKED], prompt=True)
        if opening.rstrip().endswith("</think>"):  # The prompt has closed the think block.
            reply = reply.model_copy(update={"reasoning": ""})
        whole = self._apply([_ASKED, reply], prompt=False)
        if whole.startswith(opening):
            text = whole.removeprefix(opening)
        else:  # The template heads a finished turn differently, so find where the content starts.
            text = whole[self._apply([_ASKED, _ANSWERED], prompt=False).rindex(_MARK) :]
            if opens_thinking(self._tokenizer.decode, prompt):
                reasoning = self._escaper.messages([reply])[0].get("reasoning_content", "")
                text = f"{reasoning}\n</think>\n\n{text}"
        ids = self._escaper.encode(text)
        for index, token in enumerate(ids):
            if token in self.stop_ids:
                return ids[: index + 1]
        return [*ids, self._end_of_turn]
