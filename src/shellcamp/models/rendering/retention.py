"""Whether earlier reasoning stays in the context: one rule, whatever a template would do."""

from collections.abc import Sequence
from itertools import pairwise

from shellcamp.core.protocols import Renderer
from shellcamp.core.records import Message, Tool


class ReasoningRetention:
    """A Renderer that keeps the reasoning of all earlier turns, or of none."""

    def __init__(self, renderer: Renderer, *, keep: bool) -> None:
        self._renderer, self._keep = renderer, keep
        self.native_tools, self.stop_ids = renderer.native_tools, renderer.stop_ids
        self._opening = renderer.render([Message(role="user", content="?")], ())

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        if not self._keep:
            messages = [message.model_copy(update={"reasoning": ""}) for message in messages]
        elif any(message.reasoning for message in messages) and (ids := self._turn_by_turn(messages, tools)):
            return ids
        return self._renderer.render(messages, tools)

    def _turn_by_turn(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int] | None:
        """Given all at once, a template drops the reasoning before the last user message."""
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
        if not replies or not replies[0]:
            return None
        ids = self._renderer.render(messages[: replies[0]], tools)
        for index, end in pairwise([*replies, len(messages)]):
            written = self._renderer.write(ids, messages[index])
            if (added := self._renderer.extend(written, messages[index + 1 : end])) is None:
                return None
            ids += written + added
        return ids

    def extend(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int] | None:
        if not self._keep and self.parse(self._opening, reply_ids, ()).reasoning:
            return None
        return self._renderer.extend(reply_ids, messages)

    def parse(self, prompt: Sequence[int], reply_ids: Sequence[int], tools: Sequence[Tool]) -> Message:
        return self._renderer.parse(prompt, reply_ids, tools)

    def decode(self, ids: Sequence[int]) -> str:
        return self._renderer.decode(ids)

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        return self._renderer.write(prompt, reply)
