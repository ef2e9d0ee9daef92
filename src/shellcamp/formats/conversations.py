"""The record of a conversation to train on, whatever it was read from, and the reasons not to train on it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from shellcamp.core.records import Message, Rollout, Tool

UNSCORED = "has no score"
"""The flaw of an attempt that has no reward."""


@dataclass(frozen=True)
class Origin:
    """What a source knows about the attempt behind a conversation."""

    place: str
    """The file, and the line or row."""
    task_digest: str = ""
    reward: float | None = None
    flaw: str = ""
    """Why the conversation must not be trained on. It is empty if nothing speaks against that."""


@dataclass
class Conversation:
    """A list of messages whose replies are trained on, apart from those in `untrained` or `cut_short`."""

    origin: Origin
    messages: list[Message] = field(default_factory=list)
    tools: tuple[Tool, ...] = ()
    untrained: set[int] = field(default_factory=set)
    """The indices of the replies that are only context."""
    cut_short: set[int] = field(default_factory=set)
    """The indices of the replies that ran into a limit on tokens."""


def flaw_of(reward: object, tampering: object) -> str:
    """Say why an attempt must not be trained on, or return an empty string."""
    if reward is None:
        return UNSCORED
    return "tampered with the tests" if tampering else ""


def reply_flaw(reply: Message, *, cut_short: bool) -> str:
    """Say why a reply must not be trained on, or return an empty string."""
    if cut_short:
        return "was cut short"
    if any(isinstance(call.arguments, str) for call in reply.tool_calls):
        return "has a malformed tool call"
    return "" if reply.content or reply.tool_calls else "is empty"


def from_rollout(
    rollout: Rollout, origin: Origin, *, asides: bool = True, skip: Collection[int] = ()
) -> Iterator[Conversation]:
    """Yield a conversation for each branch of a rollout, with each reply trained in exactly one of them.

    A turn joins a conversation if its messages continue it, whatever its recorded parent. The model that
    played the rollout may have had to start a new token sequence where the model to be trained does not. If
    `asides` is false, replies that are text and not an action, such as summaries, are left out. One that
    calls a tool instead, which is never run, is always left out. The turns whose indices are in `skip` are
    only context.
    """
    branches: list[Conversation] = []
    histories: list[tuple[list[Message], tuple[Tool, ...]]] = []
    cut_off_texts = {turn.reply.content for turn in rollout.turns if turn.truncated} - {""}
    for number, turn in enumerate(rollout.turns):
        before, tools = ([], turn.tools) if turn.parent is None else histories[turn.parent]
        prompt = [*before, *turn.messages]
        messages = [*prompt, turn.reply]
        histories.append((messages, tools))
        if turn.aside and (not asides or turn.reply.tool_calls):
            continue
        branch = _continued_branch(branches, prompt, tools)
        if branch is None:
            branch = Conversation(origin, tools=tools)
            branches.append(branch)
        for index in range(len(branch.messages), len(prompt)):
            branch.untrained.add(index)
            if prompt[index].role == "assistant" and prompt[index].content in cut_off_texts:
                branch.cut_short.add(index)  # This is a copy of a reply that was cut off.
        branch.messages = messages
        if number in skip:
            branch.untrained.add(len(prompt))
        if turn.truncated:
            branch.cut_short.add(len(prompt))
    yield from branches


def _continued_branch(
    branches: list[Conversation], prompt: list[Message], tools: tuple[Tool, ...]
) -> Conversation | None:
    """Find the first conversation that the prompt begins with."""
    for branch in branches:
        if branch.tools == tools and prompt[: len(branch.messages)] == branch.messages:
            return branch
    return None
