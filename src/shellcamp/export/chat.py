"""The formats `sft` and `dpo`: the best attempts at each task, and pairs of a better and a worse attempt.

Both write chat messages as the training library TRL reads them. A rollout is one conversation, or several if
its agent rewrote the history. A reply is called complete if it is neither empty nor cut short by a token
limit. An aside is a reply that is no action, such as a summary that the agent asked its model for. "Wire"
messages and tools are those in the JSON form of a chat API.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shellcamp.core.records import Message, Rollout, Tool
from shellcamp.export.files import Row, write_rows
from shellcamp.export.source import DataExport, IndexedRollout, RolloutSource, UnusableRollout
from shellcamp.formats.conversations import Conversation, Origin, flaw_of, from_rollout, reply_flaw
from shellcamp.models.wire import message_to_wire, tool_to_wire

_ROUNDING = 1e-9
"""The tolerance in comparing rewards. In floating point, 0.7 - 0.2 is a little less than 0.5."""
_INCOMPLETE_REPLY = "reply that is empty or was cut short"


@dataclass(frozen=True)
class _ChatFacts:
    """What the choice among attempts needs to know of a rollout's conversations."""

    prompt_digest: bytes
    replies_digest: bytes
    has_malformed_call: bool
    has_trainable_reply: bool
    is_complete: bool
    """Whether all replies are complete."""


_Entry = IndexedRollout[_ChatFacts]


# Supervised rows.


def export_sft(
    source: RolloutSource, out: Path, per_task: int | None = None, min_reward: float = 1
) -> DataExport:
    """Write the distinct attempts that scored at least `min_reward`, the best of each task first.

    `out` is the JSONL or Parquet file to write, and `per_task` is the most attempts to take from one task.
    """

    def rows() -> Iterator[Row]:
        for task, entries in source.index(_facts_for_sft).items():
            for entry in _best_attempts(source, entries, per_task, min_reward):
                about = {"task": task, "attempt": entry.key.attempt, "reward": entry.reward}
                for row in _sft_rows(source, entry):
                    yield row | about

    return source.finish("sft", out, write_rows(rows(), out, source))


def _facts_for_sft(rollout: Rollout) -> _ChatFacts:
    conversations = _conversations(rollout)
    return _facts(conversations, [_complete_start(conversation) for conversation in conversations])


def _best_attempts(
    source: RolloutSource, entries: Sequence[_Entry], per_task: int | None, min_reward: float
) -> Iterator[_Entry]:
    """Yield the attempts at one task that are exported, and count the others as dropped."""
    kept: set[bytes] = set()
    for entry in sorted(entries, key=lambda entry: (-entry.reward, not entry.facts.is_complete, entry.rank)):
        digest = entry.facts.prompt_digest + entry.facts.replies_digest
        if reason := _why_not_imitate(entry, min_reward):
            source.drop(reason, [entry])
        elif digest in kept:
            source.drop("repeats another attempt", [entry])
        elif len(kept) == per_task:
            source.drop("is beyond --per-task", [entry])
        else:
            kept.add(digest)
            yield entry


def _sft_rows(source: RolloutSource, entry: _Entry) -> Iterator[Row]:
    """Yield a row for each conversation of an attempt. A reply that is only context gets the weight 0."""
    for conversation in map(_complete_start, _conversations(source.load(entry))):
        trained = _trained_replies(conversation)
        if not trained:
            continue
        messages = _wire_messages(conversation.messages)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index not in trained:
                message["weight"] = 0
        yield {"messages": messages, "tools": _wire_tools(conversation.tools)}
    if not entry.facts.is_complete:
        source.tally.change(f"ends before its first {_INCOMPLETE_REPLY}", entry.label)


def _complete_start(conversation: Conversation) -> Conversation:
    """Cut a conversation off before its first incomplete reply, since TRL trains on every reply of a row."""
    end = _first_incomplete_reply(conversation)
    if end is None:
        return conversation
    last = max((index for index in _trained_replies(conversation) if index < end), default=-1)
    return replace(conversation, messages=conversation.messages[: last + 1])


# Preference pairs.


def export_dpo(
    source: RolloutSource,
    out: Path,
    per_task: int | None = None,
    min_reward: float | None = None,
    margin: float = 0,
) -> DataExport:
    """Write pairs of attempts that have the same prompt, and whose rewards differ by at least `margin`.

    `out` is the JSONL or Parquet file to write, and `per_task` is the most pairs to take from one task. The
    better attempt of a pair must have scored at least `min_reward`.
    """

    def rows() -> Iterator[Row]:
        for task, entries in source.index(_facts_for_dpo).items():
            for better, worse in _pairs(source, entries, per_task, min_reward, margin):
                (chosen,) = _conversations(source.load(better), asides=False)
                (rejected,) = _conversations(source.load(worse), asides=False)
                start = _first_own_reply(chosen)
                yield {
                    "prompt": _wire_messages(chosen.messages[:start]),
                    "chosen": _wire_messages(chosen.messages[start:]),
                    "rejected": _wire_messages(rejected.messages[start:]),
                    "tools": _wire_tools(chosen.tools),
                    "task": task,
                    "chosen_reward": better.reward,
                    "rejected_reward": worse.reward,
                }

    return source.finish("dpo", out, write_rows(rows(), out, source))


def _facts_for_dpo(rollout: Rollout) -> _ChatFacts:
    conversations = _conversations(rollout, asides=False)
    if len(conversations) != 1:
        raise UnusableRollout("rewrote its history, so no one conversation shows the attempt")
    return _facts(conversations, conversations)


def _pairs(
    source: RolloutSource,
    entries: Sequence[_Entry],
    per_task: int | None,
    min_reward: float | None,
    margin: float,
) -> Iterator[tuple[_Entry, _Entry]]:
    """Pair the best attempt at a task with the worst, the second best with the second worst, and so on."""
    unpaired = _without_repeats(source, sorted(entries, key=lambda entry: entry.rank))
    count = 0
    while unpaired:
        better = unpaired.pop(0)
        if reason := _why_not_imitate(better, min_reward):
            source.drop(reason, [better])
            continue
        if not better.facts.is_complete:
            source.drop(f"has a {_INCOMPLETE_REPLY}, which must not be the chosen side", [better])
            continue
        worse = _pop_worst_partner(better, unpaired, margin)
        if worse is None:
            gap = f"by --margin {margin:g} or more" if margin else "and differs"
            source.drop(f"no attempt with the same prompt is left that scored less {gap}", [better])
        elif count == per_task:
            source.drop("is beyond --per-task", [better, worse])
        else:
            count += 1
            yield better, worse


def _without_repeats(source: RolloutSource, entries: Sequence[_Entry]) -> list[_Entry]:
    """Keep the first of the attempts that have the same prompt, replies and reward."""
    distinct: dict[tuple[bytes, bytes, float], _Entry] = {}
    for entry in entries:
        identity = entry.facts.prompt_digest, entry.facts.replies_digest, entry.reward
        if identity in distinct:
            source.drop("repeats another attempt", [entry])
        else:
            distinct[identity] = entry
    return list(distinct.values())


def _pop_worst_partner(better: _Entry, unpaired: list[_Entry], margin: float) -> _Entry | None:
    """Take the last attempt out of `unpaired` that can be the rejected side beside `better`."""
    for index in reversed(range(len(unpaired))):
        worse = unpaired[index]
        if (
            better.reward - worse.reward > max(_ROUNDING, margin - _ROUNDING)
            and worse.facts.prompt_digest == better.facts.prompt_digest
            and worse.facts.replies_digest != better.facts.replies_digest
        ):
            return unpaired.pop(index)
    return None


# What both formats share.


def _why_not_imitate(entry: _Entry, min_reward: float | None) -> str:
    """Return the reason why a model should not learn to repeat this attempt, or "" if there is none."""
    if flaw := flaw_of(entry.reward, entry.tampered):
        return flaw
    if min_reward is not None and entry.reward < min_reward:
        return f"scored below --min-reward {min_reward:g}"
    if entry.facts.has_malformed_call:
        return "has a malformed tool call, which a chat row cannot hold"
    if not entry.facts.has_trainable_reply:
        return f"has nothing to learn from before its first {_INCOMPLETE_REPLY}"
    return ""


def _conversations(rollout: Rollout, *, asides: bool = True) -> list[Conversation]:
    return list(from_rollout(rollout, Origin(""), asides=asides))


def _facts(conversations: Sequence[Conversation], exported: Sequence[Conversation]) -> _ChatFacts:
    """Gather the facts of an attempt. `exported` holds the parts of its conversations that would be written.

    Two attempts get the same digests if those parts differ only in ids, or in what commands printed.
    """
    first = conversations[0]
    replies: list[Message] = []
    for conversation in exported:
        replies += (message for message in conversation.messages if message.role == "assistant")
    return _ChatFacts(
        prompt_digest=_digest(first.messages[: _first_own_reply(first)], first.tools),
        replies_digest=_digest(replies, ()),
        has_malformed_call=any(map(_has_malformed_call, replies)),
        has_trainable_reply=any(map(_trained_replies, exported)),
        is_complete=all(_first_incomplete_reply(conversation) is None for conversation in conversations),
    )


def _has_malformed_call(reply: Message) -> bool:
    return any(isinstance(call.arguments, str) for call in reply.tool_calls)


def _digest(messages: Iterable[Message], tools: Sequence[Tool]) -> bytes:
    """Hash messages in the form in which they are exported, without the ids of their tool calls.

    That form does not keep what a malformed call held, so two malformed calls can get the same hash.
    """
    contents = []
    for message in _wire_messages(messages):
        calls = [call["function"] for call in message.get("tool_calls", ())]
        contents.append((message["role"], message["content"], message.get("reasoning_content"), calls))
    return hashlib.sha256(ascii((contents, tools)).encode()).digest()


def _first_own_reply(conversation: Conversation) -> int:
    """Return the index of the model's first reply. Example replies in the prompt do not count."""
    return min(set(range(len(conversation.messages))) - conversation.untrained)


def _first_incomplete_reply(conversation: Conversation) -> int | None:
    """Return the index of the first incomplete reply, be it the model's own or a copy in the history."""
    for index, message in enumerate(conversation.messages):
        is_empty = not (message.content or message.tool_calls)
        if message.role == "assistant" and (is_empty or index in conversation.cut_short):
            return index
    return None


def _trained_replies(conversation: Conversation) -> set[int]:
    """Return the indices of the model's own replies that have no flaw."""
    return {
        index
        for index, message in enumerate(conversation.messages)
        if index not in conversation.untrained
        and not reply_flaw(message, cut_short=index in conversation.cut_short)
    }


def _wire_messages(messages: Iterable[Message]) -> list[dict[str, Any]]:
    return [message_to_wire(message, for_template=True) for message in messages]


def _wire_tools(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [tool_to_wire(tool) for tool in tools]
