"""Conversations to train on, whatever they were read from."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from shellcamp.core.records import Message, Rollout, Tool

UNSCORED = "has no score"


@dataclass(frozen=True)
class Origin:
    """What a source knows about the attempt behind a conversation."""

    place: str
    """The file, and the line or row."""
    task_digest: str = ""
    reward: float | None = None
    flaw: str = ""
    """Why it must not be trained on."""


@dataclass
class Conversation:
    origin: Origin
    messages: list[Message] = field(default_factory=list)
    tools: tuple[Tool, ...] = ()
    untrained: set[int] = field(default_factory=set)
    """The indices of replies that are only context."""
    cut_short: set[int] = field(default_factory=set)
    """Those of replies that ran into a token limit."""


def flaw_of(reward: object, tampering: object) -> str:
    return UNSCORED if reward is None else "tampered with the tests" if tampering else ""


def reply_flaw(reply: Message, *, cut_short: bool) -> str:
    if cut_short:
        return "was cut short"
    if any(isinstance(call.arguments, str) for call in reply.tool_calls):
        return "has a malformed tool call"
    return "" if reply.content or reply.tool_calls else "is empty"


def from_rollout(rollout: Rollout, origin: Origin, *, asides: bool = True) -> Iterator[Conversation]:
    """One for each branch, with each reply trained in exactly one of them.

    Turns are joined by their messages, since where one model had to start a new sample another may not.
    """
    lines: list[Conversation] = []
    histories: list[tuple[list[Message], tuple[Tool, ...]]] = []
    cut_off = {turn.reply.content for turn in rollout.turns if turn.truncated} - {""}
    for turn in rollout.turns:
        before, tools = ([], turn.tools) if turn.parent is None else histories[turn.parent]
        messages = [*before, *turn.messages, turn.reply]
        histories.append((messages, tools))
        if turn.aside and not asides:
            continue
        asked = messages[:-1]
        fits = (
            each for each in lines if each.tools == tools and asked[: len(each.messages)] == each.messages
        )
        if (line := next(fits, None)) is None:
            lines.append(line := Conversation(origin, tools=tools))
        for index in range(len(line.messages), len(asked)):
            line.untrained.add(index)
            if asked[index].role == "assistant" and asked[index].content in cut_off:  # A copy of one.
                line.cut_short.add(index)
        line.messages = messages
        if turn.truncated:
            line.cut_short.add(len(asked))
    yield from lines
