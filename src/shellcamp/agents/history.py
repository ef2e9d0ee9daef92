"""An agent's conversation, which it can compact: the model's own summary then replaces the history.

The summary is asked for as an aside, at the end of the conversation, so that turn extends the ids before it.
The next prompt holds only the system prompt, the instruction and the summary. The recorder sees that it
continues no turn, and starts a new branch. So every reply is trained on the prompt that it was sampled after.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shellcamp.agents.tools import opening_messages
from shellcamp.core.errors import LimitReached
from shellcamp.core.protocols import Model
from shellcamp.core.records import Message, Tool
from shellcamp.core.text import cut_longest
from shellcamp.models.recorder import RecordingModel, turn_of
from shellcamp.models.replies import parse_reply

_COMPACT_AT = 0.75
"""The history is compacted once it fills this share of the room that the first prompt leaves."""
_TOO_FULL_TO_ASK = 0.9
"""Beyond this share, the conversation has no room left for a summary."""
_CHARACTERS_PER_TOKEN = 3
"""The estimate for text that the model has not counted yet. Commands' output is denser than prose."""
_LEAST_EXCERPT = 200
"""The fewest characters that are worth showing, of one message or of a whole history."""


@dataclass(frozen=True)
class Compaction:
    """When an agent compacts its history, and what it tells the model about that."""

    request: str
    """The text that asks for a summary."""
    lead_in: str
    """The text between the instruction and the summary, in the next prompt."""
    when_full: bool
    """Whether to compact when the context fills."""
    after_characters: int | None = None
    """The length of the replies and observations beyond which to compact, however much room is left."""


class History:
    """The conversation on one instruction. An agent takes `next_reply`, and adds what came of it."""

    def __init__(
        self, model: Model, system: str, instruction: str, tools: Sequence[Tool], compaction: Compaction
    ) -> None:
        self._model = model
        self._context = model.context if isinstance(model, RecordingModel) else None
        self._system = system
        self._instruction = instruction
        self._tools = tools
        self._compaction = compaction
        self._summary = ""
        self._recent: list[Message] = []
        """The replies and observations since the last summary."""

    def add(self, observation: Message) -> None:
        """Add what the model is shown after its last reply."""
        self._recent.append(observation)

    async def next_reply(self) -> Message:
        """Ask the model for its next action, after compacting the history if that is due."""
        may_compact = self._compaction.when_full and bool(self._recent)
        fill = self._fill() if may_compact else 0
        if fill >= _COMPACT_AT:
            await self._compact(has_room=fill < _TOO_FULL_TO_ASK)
        elif self._is_long():
            await self._compact_if_summarised()
        reply = await self._reply_if_it_fits(self._messages(), self._tools)
        # The estimate may have been too low, and a chat server's context may be unknown.
        if reply is None and may_compact and self._recent:
            await self._compact(has_room=False)
            reply = await self._reply_if_it_fits(self._messages(), self._tools)
        if reply is None:
            raise LimitReached("context")
        self._recent.append(reply)
        return reply

    def _messages(self) -> list[Message]:
        asked = self._instruction
        if self._summary:
            asked += f"\n\n{self._compaction.lead_in}\n{self._summary}"
        return [*opening_messages(self._system, asked), *self._recent]

    async def _reply_if_it_fits(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, aside: bool = False
    ) -> Message | None:
        """Return the model's reply, or None if the context is full."""
        try:
            return await self._model.reply(messages, tools, aside=aside)
        except LimitReached as limit:
            if limit.stop != "context":
                raise
            return None

    # When to compact.

    def _is_long(self) -> bool:
        most = self._compaction.after_characters
        length = sum(len(message.content) + len(message.reasoning) for message in self._recent)
        return most is not None and length > most

    def _fill(self) -> float:
        """Estimate the share of its room that the history takes, or return 0 if the context is unknown."""
        if not self._context:
            return 0
        last_reply = max(index for index, message in enumerate(self._recent) if message.role == "assistant")
        first, last = turn_of(self._model, self._recent[0]), turn_of(self._model, self._recent[last_reply])
        if first and last and first.prompt_tokens and last.prompt_tokens:
            opening = first.prompt_tokens
            whole = last.prompt_tokens + last.tokens + _estimate_tokens(self._recent[last_reply + 1 :])
        else:  # The server counts no tokens.
            whole = _estimate_tokens(self._messages())
            opening = whole - _estimate_tokens(self._recent)
        return (whole - opening) / max(1, self._context - opening)

    # How to compact.

    async def _compact_if_summarised(self) -> None:
        """Compact a history that still fits. If the model gives no summary, the history is kept."""
        reply = await self._ask_in_conversation()
        if reply is None and not self._compaction.when_full:
            raise LimitReached("context")
        if reply and (summary := _summary_in(reply, self._tools)):
            self._summary, self._recent = summary, []

    async def _compact(self, *, has_room: bool) -> None:
        """Compact a history that fills the context. If the model gives no summary, an excerpt stands in.

        Without room in the conversation, the model is asked in a new one, which shows it an excerpt.
        """
        texts = [_as_text(message) for message in self._recent]
        limit = (len(self._summary) + sum(map(len, texts))) // 2
        if self._context:
            limit = min(limit, self._context * _CHARACTERS_PER_TOKEN // 2)
        reply = await self._ask_in_conversation() if has_room else None
        if reply and self._ran_out_of_room(reply):
            reply = None
        while reply is None:
            reply = await self._ask_about(_excerpt(self._summary, texts, limit))
            if reply is None:
                if limit <= _LEAST_EXCERPT:
                    raise LimitReached("context")
                limit //= 2
        self._summary = _summary_in(reply, self._tools) or _excerpt(self._summary, texts, limit // 2)
        self._recent = []

    def _ran_out_of_room(self, reply: Message) -> bool:
        """Tell whether a reply was cut off by the end of the context."""
        turn = turn_of(self._model, reply)
        if not (turn and turn.truncated and self._context):
            return False
        return turn.prompt_tokens + turn.tokens >= self._context

    async def _ask_in_conversation(self) -> Message | None:
        """Ask for a summary after the last observation. Return None if that does not fit."""
        messages = self._messages()
        request = self._compaction.request
        if messages[-1].role == "user":  # Some templates refuse two user messages in a row.
            request = f"{messages.pop().content}\n\n{request}"
        # The tools stay, since they are part of the prompt that this turn extends.
        asked = Message(role="user", content=request)
        return await self._reply_if_it_fits([*messages, asked], self._tools, aside=True)

    async def _ask_about(self, excerpt: str) -> Message | None:
        """Ask for a summary in a new conversation. Return None if that does not fit."""
        parts = (self._instruction, "Your work on this so far, shortened:", excerpt, self._compaction.request)
        return await self._reply_if_it_fits(
            [Message(role="user", content="\n\n".join(parts))], (), aside=True
        )


def _summary_in(reply: Message, tools: Sequence[Tool]) -> str:
    """Return a reply's text, or "" if the model acted instead of summarising."""
    text = reply.content.strip()
    # Where the request offered no tools, a call is left in the text.
    calls = reply.tool_calls or parse_reply(text, tools).tool_calls
    return "" if calls or text.startswith("```") else text


def _as_text(message: Message) -> str:
    """Write a reply or an observation as plain text, without reasoning."""
    lines = ["You:" if message.role == "assistant" else "Output:", message.content]
    for call in message.tool_calls:
        lines += map(str, call.arguments.values()) if isinstance(call.arguments, dict) else [call.arguments]
    return "\n".join(line for line in lines if line)


def _excerpt(summary: str, texts: Sequence[str], limit: int) -> str:
    """Join an earlier summary and the texts that followed it, within about `limit` characters.

    The longest are cut first, so that commands stay whole. If that is not enough, the oldest are left out.
    """
    kept = list(texts)
    while len(kept) > 2 and sum(min(len(text), _LEAST_EXCERPT) for text in (summary, *kept)) > limit:
        kept.pop(0)
    return "\n".join(cut_longest([summary, *kept], limit)).strip()


def _estimate_tokens(messages: Sequence[Message]) -> int:
    return sum(len(_as_text(message)) for message in messages) // _CHARACTERS_PER_TOKEN
