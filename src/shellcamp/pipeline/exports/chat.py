"""`sft` and `dpo`: the best attempts at each task, and pairs of a better and a worse one."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shellcamp.bridges.conversations import Conversation, Origin, flaw_of, from_rollout, reply_flaw
from shellcamp.core.records import Message, Rollout, Tool
from shellcamp.models.wire import message_to_wire, tool_to_wire
from shellcamp.pipeline.exports.files import Row, write_rows
from shellcamp.pipeline.exports.source import DataExport, Entry, Source, Unfit

_ROUNDING = 1e-9
"""0.7 - 0.2 is a little less than 0.5."""
_MALFORMED = "has a malformed tool call, which a chat row cannot hold"


@dataclass(frozen=True)
class _Facts:
    prompt: bytes
    replies: bytes
    malformed: bool
    teaches: bool


def export_sft(source: Source, out: Path, per_task: int | None = None, min_reward: float = 1) -> DataExport:
    def rows() -> Iterator[Row]:
        for task, entries in source.index(lambda rollout: _facts(_lines(rollout))).items():
            kept: set[bytes] = set()
            for entry in sorted(entries, key=lambda each: each.rank):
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
    weighted = False
    for line in _lines(source.load(entry)):
        if trained := _trained(line):
            messages = _wire(line.messages)
            for index, message in enumerate(messages):
                if message["role"] == "assistant" and index not in trained:
                    message["weight"], weighted = 0, True
            yield {"messages": messages, "tools": _schemas(line.tools)}
    if weighted:
        source.tally.change("a copied, empty or cut reply has `weight` 0, which TRL ignores", entry.place)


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
    return "" if entry.facts.teaches else "has only replies that are empty or were cut short"


def _lines(rollout: Rollout, *, asides: bool = True) -> list[Conversation]:
    return list(from_rollout(rollout, Origin(""), asides=asides))


def _facts_of_one_line(rollout: Rollout) -> _Facts:
    if len(lines := _lines(rollout, asides=False)) != 1:
        raise Unfit("rewrote its history, so no one conversation shows the attempt")
    return _facts(lines)


def _facts(lines: Sequence[Conversation]) -> _Facts:
    """Attempts that differ only in the ids of calls, or in what commands printed, are the same."""
    first = lines[0]
    replies = [message for line in lines for message in line.messages if message.role == "assistant"]
    return _Facts(
        prompt=_digest(first.messages[: _first_reply(first)], first.tools),
        replies=_digest(replies, ()),
        malformed=any(isinstance(call.arguments, str) for reply in replies for call in reply.tool_calls),
        teaches=any(map(_trained, lines)),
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
