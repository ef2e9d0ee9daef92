"""Keep or drop the reasoning of earlier turns, as `model.keep_thinking` says.

Chat templates differ in which reasoning they drop, so the choice is made here for all of them.
"""

from collections.abc import Sequence
from itertools import pairwise

from shellcamp.core.protocols import Renderer
from shellcamp.core.records import Message, Tool


class ReasoningRetention:
    """A `Renderer` that wraps another, and keeps the reasoning of all earlier turns or of none."""

    def __init__(self, renderer: Renderer, *, keep: bool) -> None:
        self._renderer = renderer
        self._keep = keep
        self.native_tools = renderer.native_tools
        self.stop_ids = renderer.stop_ids
        # `parse` needs the prompt before a reply. `extend` is not given that, so this one stands in.
        self._short_prompt = renderer.render([Message(role="user", content="?")], ())

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        if not self._keep:
            messages = [message.model_copy(update={"reasoning": ""}) for message in messages]
        elif any(message.reasoning for message in messages):
            ids = self._render_turn_by_turn(messages, tools)
            if ids:
                return ids
        return self._renderer.render(messages, tools)

    def _render_turn_by_turn(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int] | None:
        """Render a conversation as a rollout would have built it up, or return None if that cannot be done.

        Given all messages at once, a template drops the reasoning before the last user message.
        """
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
        if not replies or replies[0] == 0:
            return None
        ids = self._renderer.render(messages[: replies[0]], tools)
        for index, end in pairwise([*replies, len(messages)]):
            # `write` gives the ids of the reply, and `extend` those of the messages up to the next one.
            written = self._renderer.write(ids, messages[index])
            added = self._renderer.extend(written, messages[index + 1 : end])
            if added is None:
                return None
            ids += written + added
        return ids

    def extend(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int] | None:
        if not self._keep and self.parse(self._short_prompt, reply_ids, ()).reasoning:
            return None  # The reply's ids hold reasoning, which must leave the context.
        return self._renderer.extend(reply_ids, messages)

    def parse(self, prompt: Sequence[int], reply_ids: Sequence[int], tools: Sequence[Tool]) -> Message:
        return self._renderer.parse(prompt, reply_ids, tools)

    def decode(self, ids: Sequence[int]) -> str:
        return self._renderer.decode(ids)

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        return self._renderer.write(prompt, reply)
