"""Read the conversations of `sft.data`, and drop those that must not be trained on. This needs no torch.

Those are attempts at held-out tasks, conversations that scored too little or are flawed, and those with a
canary, the string by which a benchmark asks not to be trained on.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.row_files import Unreadable
from shellcamp.core.tally import Tally
from shellcamp.core.task import Task
from shellcamp.formats.chat_data import SUFFIXES, read_conversations
from shellcamp.formats.conversations import Conversation
from shellcamp.recipe import SftSettings
from shellcamp.tasks.canaries import canary_in
from shellcamp.tasks.held_out import HeldOutIndex

HELD_OUT_ATTEMPT = "is an attempt at a held-out task"
"""The reason under which a `Tally` counts the conversations that would leak a held-out task."""


def find_data(settings: SftSettings) -> list[Path]:
    """Return the files and folders of `sft.data`, and refuse one that does not exist."""
    paths = [Path(name).expanduser() for name in settings.data]
    for name, path in zip(settings.data, paths, strict=True):
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"sft.data = {name!r}: no such file or folder; download or write it first")
    return paths


def conversations(
    settings: SftSettings, tally: Tally, protected: Sequence[HeldOutIndex] = (), train: Sequence[Task] = ()
) -> Iterator[Conversation]:
    """Yield the conversations that are fit to train on, and count the others in `tally`.

    An attempt at a task of the `protected` sets is dropped, unless that task is also among `train`.
    """
    trained = {task.digest for task in train}
    for path in find_data(settings):
        before = tally.read
        for found in read_conversations(path):
            tally.read += 1
            if isinstance(found, Unreadable):
                tally.drop("cannot be read", f"{found.place}: {found.problem}")
                continue
            if task := _held_out_task(found, protected, trained):
                tally.drop(HELD_OUT_ATTEMPT, f"{found.origin.place} at {task.name!r}")
            elif flaw := _flaw(found, settings.min_reward):
                tally.drop(flaw, found.origin.place)
            else:
                yield found
        if tally.read == before:
            raise InputError(
                f"sft.data: {path} holds no rows, trajectories or rollouts; "
                f"give {', '.join(SUFFIXES)} files, a Harbor job, or a folder that `eval` wrote"
            )


def _flaw(conversation: Conversation, min_reward: float) -> str:
    """Return why a conversation is unfit to train on, or "" if it is fit."""
    origin = conversation.origin
    if origin.flaw:
        return origin.flaw
    if origin.reward is not None and origin.reward < min_reward:
        return "scored below sft.min_reward"
    if canary_in("\n".join(_texts(conversation)).encode(errors="replace")) is not None:
        return "carries a benchmark's canary"
    replies = {index for index, message in enumerate(conversation.messages) if message.role == "assistant"}
    trainable = replies - conversation.untrained - {0}  # A reply that opens the conversation has no prompt.
    return "" if trainable else "has no reply to train on"


def _texts(conversation: Conversation) -> Iterator[str]:
    for message in conversation.messages:
        yield from (message.content, message.reasoning, *(str(call.arguments) for call in message.tool_calls))


def nothing_to_train_on(tally: Tally) -> InputError:
    """Make the error for data of which every conversation was dropped, with the reasons."""
    return InputError(f"sft.data has nothing to train on; mend or replace it: {'. '.join(tally.lines())}")


def opening(conversation: Conversation) -> list[str]:
    """Return the texts of the messages before the first reply."""
    prompts = takewhile(lambda message: message.role != "assistant", conversation.messages)
    return [message.content for message in prompts]


def _held_out_task(
    conversation: Conversation, protected: Sequence[HeldOutIndex], trained: Collection[str]
) -> Task | None:
    """Return the held-out task that a conversation attempts. `trained` has the training tasks' digests."""
    digest = conversation.origin.task_digest
    if digest and digest in trained:
        return None
    prompts = opening(conversation)
    for index in protected:
        if task := index.attempted(digest, prompts):
            return task
    return None
