"""The conversations of `sft.data` that may be trained on. Needs no torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shellcamp.bridges.chat_data import SUFFIXES, read_conversations
from shellcamp.bridges.conversations import Conversation
from shellcamp.core.errors import InputError
from shellcamp.core.row_files import Unreadable
from shellcamp.core.settings import SftSettings
from shellcamp.factory.sets.canaries import canary_in
from shellcamp.pipeline.task_sets import TaskSets
from shellcamp.train.tally import Tally

_DISTINCT = 80
"""An instruction of this many characters is not part of another text by chance."""


def find_data(settings: SftSettings) -> list[Path]:
    paths = [Path(name).expanduser() for name in settings.data]
    for name, path in zip(settings.data, paths, strict=True):
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"sft.data = {name!r}: no such file or folder; download or write it first")
    return paths


def conversations(settings: SftSettings, tasks: TaskSets, tally: Tally) -> Iterator[Conversation]:
    held_out = _HeldOut(tasks)
    for path in find_data(settings):
        before = tally.read
        for found in read_conversations(path):
            tally.read += 1
            if isinstance(found, Unreadable):
                tally.drop("cannot be read", f"{found.place}: {found.problem}")
                continue
            held_out.refuse(found)
            if flaw := _flaw(found, settings.min_reward):
                tally.drop(flaw, found.origin.place)
            else:
                yield found
        if tally.read == before:
            raise InputError(
                f"sft.data: {path} holds no rows, trajectories or rollouts; "
                f"give {', '.join(SUFFIXES)} files, a Harbor job, or a folder that `eval` wrote"
            )


def _flaw(conversation: Conversation, min_reward: float) -> str:
    origin = conversation.origin
    if origin.flaw:
        return origin.flaw
    if origin.reward is not None and origin.reward < min_reward:
        return "scored below sft.min_reward"
    if canary_in("\n".join(_texts(conversation)).encode(errors="replace")) is not None:
        return "carries a benchmark's canary"
    replies = {index for index, each in enumerate(conversation.messages) if each.role == "assistant"}
    return "" if replies - conversation.untrained - {0} else "has no reply to train on"


def _texts(conversation: Conversation) -> Iterator[str]:
    for message in conversation.messages:
        yield from (message.content, message.reasoning, *(str(call.arguments) for call in message.tool_calls))


def check_sft_data(settings: SftSettings, tasks: TaskSets) -> dict[str, Any]:
    """Read `sft.data` through, and count. What fits the context shows only once a tokenizer is loaded."""
    tally, usable = Tally(), 0
    for _ in conversations(settings, tasks, tally):
        if (usable := usable + 1) == settings.max_examples:
            break
    if settings.data and not usable:
        raise nothing_to_train_on(tally)
    return {"usable": usable} | tally.summary()


def nothing_to_train_on(tally: Tally) -> InputError:
    return InputError(f"sft.data has nothing to train on; mend or replace it: {'. '.join(tally.lines())}")


class _HeldOut:
    """Knows a task by its digest, or by its instruction where no training task has the same one."""

    def __init__(self, tasks: TaskSets) -> None:
        held_out = [*tasks.held_out, *tasks.unseen, *tasks.dev, *tasks.kept_out]
        shared = {"", *(_words([task.instruction]) for task in tasks.train)}
        self._trained = {task.digest for task in tasks.train}
        self._digests = {task.digest: task.name for task in held_out if task.digest}
        self._texts = {
            text: task.name for task in held_out if (text := _words([task.instruction])) not in shared
        }

    def refuse(self, conversation: Conversation) -> None:
        origin = conversation.origin
        name = self._digests.get(origin.task_digest)
        if not name and not (origin.task_digest and origin.task_digest in self._trained):
            name = self._by_instruction(conversation)
        if name:
            raise InputError(
                f"{origin.place}: is an attempt at held-out task {name!r}, so training on it would void "
                "the evaluation; take it out of sft.data, or hold out other tasks"
            )

    def _by_instruction(self, conversation: Conversation) -> str | None:
        opening = []
        for message in conversation.messages:
            if message.role == "assistant":
                break
            opening.append(message.content)
        whole = _words(opening)
        within = (name for text, name in self._texts.items() if len(text) >= _DISTINCT and text in whole)
        return self._texts.get(_words(opening[-1:])) or next(within, None)


def _words(texts: Sequence[str]) -> str:
    return " ".join(word for text in texts for word in text.lower().split())
