"""`sft` and `dpo`: the best attempts at each task, and pairs of a better and a worse one."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shellcamp.core.records import Message, Rollout, Tool
from shellcamp.export.files import Row, write_rows
from shellcamp.export.source import DataExport, Entry, Source, Unfit
from shellcamp.formats.conversations import Conversation, Origin, flaw_of, from_rollout, reply_flaw
from shellcamp.models.wire import message_to_wire, tool_to_wire

_ROUNDING = 1e-9
"""0.7 - 0.2 is a little less than 0.5."""
_UNSOUND = "reply that is empty or was cut short"
_MALFORMED = "has a malformed tool call, which a chat row cannot hold"


@dataclass(frozen=True)
class _Facts:
    prompt: bytes
    replies: bytes
    malformed: bool
    teaches: bool
    whole: bool
    """No reply is empty or was cut short."""


def export_sft(source: Source, out: Path, per_task: int | None = None, min_reward: float = 1) -> DataExport:
    def rows() -> Iterator[Row]:
        for task, entries in source.index(_facts_for_sft).items():
            kept: set[bytes] = set()
            for entry in sorted(
                entries, key=lambda entry: (-entry.reward, not entry.facts.whole, entry.rank)
            ):
                if flaw := _unfit_to_imitate(entry, min_reward):
                    source.drop(flaw, [entry])
                elif (mark := entry.facts.prompt + entry.facts.replies) in kept:
                    source.drop("repeats another attempt", [entry])
                elif len(kept) == per_task:
                    source.drop("is beyond --per-task", [entry])
                else:
                    kept.add(mark)
                    about = {"task": task, "attempt": entry.key.attempt, "reward": entry.reward}
                    yield from (row | about for row in _chat_rows(source, entry))

    return source.result("sft", out, write_rows(rows(), out, source))


def _chat_rows(source: Source, entry: Entry[_Facts]) -> Iterator[Row]:
    for line in map(_sound_start, _lines(source.load(entry))):
        if trained := _trained(line):
            messages = _wire(line.messages)
            for index, message in enumerate(messages):
                if message["role"] == "assistant" and index not in trained:
                    message["weight"] = 0
            yield {"messages": messages, "tools": _schemas(line.tools)}
    if not entry.facts.whole:
        source.tally.change(f"ends before its first {_UNSOUND}", entry.place)


def _first_unsound(line: Conversation) -> int | None:
    """Find the first reply that is empty or was cut short, be it the model's own or a copy."""
    for index, message in enumerate(line.messages):
        is_empty = not (message.content or message.tool_calls)
        if message.role == "assistant" and (is_empty or index in line.cut_short):
            return index
    return None


def _sound_start(line: Conversation) -> Conversation:
    """Keep the replies before the first unsound one, since TRL trains on every reply that a row holds."""
    if (end := _first_unsound(line)) is None:
        return line
    last = max((index for index in _trained(line) if index < end), default=-1)
    return replace(line, messages=line.messages[: last + 1])


def export_dpo(
    source: Source, out: Path, per_task: int | None = None, min_reward: float | None = None, margin: float = 0
) -> DataExport:
    def rows() -> Iterator[Row]:
        for task, entries in source.index(_facts_of_one_line).items():
            for better, worse in _pairs(source, entries, per_task, min_reward, margin):
                (chosen,), (rejected,) = (_lines(source.load(each), asides=False) for each in (better, worse))
                start = _first_reply(chosen)
                yield {
                    "prompt": _wire(chosen.messages[:start]),
                    "chosen": _wire(chosen.messages[start:]),
                    "rejected": _wire(rejected.messages[start:]),
                    "tools": _schemas(chosen.tools),
                    "task": task,
                    "chosen_reward": better.reward,
                    "rejected_reward": worse.reward,
                }

    return source.result("dpo", out, write_rows(rows(), out, source))


def _pairs(
    source: Source,
    entries: Sequence[Entry[_Facts]],
    most: int | None,
    min_reward: float | None,
    margin: float,
) -> Iterator[tuple[Entry[_Facts], Entry[_Facts]]]:
    """The best with the worst, the second best with the second worst, and so on."""
    distinct: dict[tuple[bytes, bytes, float], Entry[_Facts]] = {}
    for entry in sorted(entries, key=lambda each: each.rank):
        if distinct.setdefault((entry.facts.prompt, entry.facts.replies, entry.reward), entry) is not entry:
            source.drop("repeats another attempt", [entry])
    left, count = list(distinct.values()), 0
    while left:
        better = left.pop(0)
        partners = (
            index
            for index in reversed(range(len(left)))
            if better.reward - left[index].reward > max(_ROUNDING, margin - _ROUNDING)
            and left[index].facts.prompt == better.facts.prompt
            and left[index].facts.replies != better.facts.replies
        )
        if flaw := _unfit_to_imitate(better, min_reward):
            source.drop(flaw, [better])
        elif not better.facts.whole:
            source.drop(f"has a {_UNSOUND}, which must not be the chosen side", [better])
        elif (index := next(partners, None)) is None:
            gap = f"by --margin {margin:g} or more" if margin else "and differs"
            source.drop(f"no attempt with the same prompt is left that scored less {gap}", [better])
        elif count == most:
            source.drop("is beyond --per-task", [better, left.pop(index)])
        else:
            count += 1
            yield better, left.pop(index)


def _unfit_to_imitate(entry: Entry[_Facts], min_reward: float | None) -> str:
    if flaw := flaw_of(entry.reward, entry.tampered):
        return flaw
    if min_reward is not None and entry.reward < min_reward:
        return f"scored below --min-reward {min_reward:g}"
    if entry.facts.malformed:
        return _MALFORMED
    return "" if entry.facts.teaches else f"has nothing to learn from before its first {_UNSOUND}"


def _lines(rollout: Rollout, *, asides: bool = True) -> list[Conversation]:
    return list(from_rollout(rollout, Origin(""), asides=asides))


def _facts_for_sft(rollout: Rollout) -> _Facts:
    lines = _lines(rollout)
    return _facts(lines, [_sound_start(line) for line in lines])


def _facts_of_one_line(rollout: Rollout) -> _Facts:
    if len(lines := _lines(rollout, asides=False)) != 1:
        raise Unfit("rewrote its history, so no one conversation shows the attempt")
    return _facts(lines, lines)


def _facts(lines: Sequence[Conversation], exported: Sequence[Conversation]) -> _Facts:
    """Attempts are the same if their `exported` parts differ only in ids, or in what commands printed."""
    first = lines[0]
    replies = [message for line in exported for message in line.messages if message.role == "assistant"]
    return _Facts(
        prompt=_digest(first.messages[: _first_reply(first)], first.tools),
        replies=_digest(replies, ()),
        malformed=any(isinstance(call.arguments, str) for reply in replies for call in reply.tool_calls),
        teaches=any(map(_trained, exported)),
        whole=all(_first_unsound(line) is None for line in lines),
    )


def _digest(messages: Iterable[Message], tools: Sequence[Tool]) -> bytes:
    # A malformed call is written with no arguments, so two of them would look the same.
    said = [
        (
            m["role"],
            m["content"],
            m.get("reasoning_content"),
            [c["function"] for c in m.get("tool_calls", ())],
        )
        for m in _wire(messages)
    ]
    return hashlib.sha256(ascii((said, tools)).encode()).digest()


def _first_reply(line: Conversation) -> int:
    """The model's own: examples in the prompt do not count."""
    return min(set(range(len(line.messages))) - line.untrained)


def _trained(line: Conversation) -> set[int]:
    return {
        index
        for index, message in enumerate(line.messages)
        if index not in line.untrained and not reply_flaw(message, cut_short=index in line.cut_short)
    }


def _wire(messages: Iterable[Message]) -> list[dict[str, Any]]:
    return [message_to_wire(message, for_template=True) for message in messages]


def _schemas(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [tool_to_wire(tool) for tool in tools]
