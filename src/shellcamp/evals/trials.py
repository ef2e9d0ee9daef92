"""Make a `Rollout` of one trial of Harbor, so that it can be diagnosed like one of ours.

Harbor is an outside framework that runs agents on terminal tasks, and a trial is its word for a rollout. The
agent's conversation is in `agent/trajectory.json`, either in the format ATIF or as a list of chat messages.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from shellcamp.core.records import Key, Message, Rollout, Turn
from shellcamp.core.scoring import Score
from shellcamp.evals.actions import SUBMIT_MARKER, TERMINUS_COMPLETE, result_shown
from shellcamp.formats.atif import is_trajectory, read_trajectory
from shellcamp.formats.chat_rows import read_row
from shellcamp.formats.conversations import Conversation, Origin
from shellcamp.store.index import Row

logger = logging.getLogger(__name__)
_LOG_BYTES = 200_000
_FINISHING_TOOLS = ("finish", "submit", "final_answer", "mark_task_complete")


def trial_rollout(row: Row, trial: Path) -> Rollout:
    """Read the trial in the folder `trial`, whose outcome is `row`.

    Harbor does not record whether an agent that ended by itself had handed in. The stop reason "finished"
    therefore becomes "submitted" or "cut_off", as the end of the conversation shows.
    """
    folders = [trial, *sorted(trial.glob("steps/*"))]
    turns: list[Turn] = []
    unanswered: list[Message] = []
    for folder in folders:
        unanswered = add_turns(turns, [*unanswered, *_messages(folder / "agent" / "trajectory.json")])
    last_output = "\n".join(message.content for message in unanswered)
    stop = row.stop
    if stop == "finished" and turns:
        stop = "submitted" if _hands_in(turns[-1].reply, last_output) else "cut_off"
    log = "\n".join(_tail(folder / "verifier" / "test-stdout.txt") for folder in folders)
    return Rollout(
        key=Key(task=row.task, attempt=row.attempt),
        turns=tuple(turns),
        last_result=result_shown(last_output) if unanswered else None,
        stop=stop,
        scores=(Score(name="reward", value=row.reward, explanation=log),),
        reward=row.reward,
        error=row.error,
    )


def add_turns(turns: list[Turn], messages: Sequence[Message]) -> list[Message]:
    """Append a turn for each reply among the messages. Return the messages after the last reply."""
    parent = None
    unanswered: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            turns.append(Turn(parent=parent, messages=tuple(unanswered), reply=message))
            parent = len(turns) - 1
            unanswered = []
        else:
            unanswered.append(message)
    return unanswered


def conversations_in(file: Path) -> Iterator[Conversation]:
    """Yield the main agent's conversation in a trajectory, and then those of its sub-agents.

    Raise ValueError on reaching one that cannot be read, or has no message.
    """
    try:
        content = json.loads(file.read_bytes())
        is_atif = is_trajectory(content)
        found = read_trajectory(content, Origin(file.name)) if is_atif else [read_row(content, file.name)]
        for conversation in found:
            if not conversation.messages:
                raise ValueError("it has no message")
            yield conversation
    except OSError as error:
        raise ValueError(error.strerror) from error
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _messages(file: Path) -> list[Message]:
    """Return the main agent's messages in a trajectory. A file that is missing or damaged has none."""
    if not file.is_file():
        return []
    try:
        return next(conversations_in(file)).messages
    except ValueError as error:
        logger.warning("%s cannot be read, so only its verifier can show a cause: %s", file, error)
        return []


def _hands_in(reply: Message, answer: str) -> bool:
    """Tell whether an agent's last reply ended its work. `answer` is what came back to that reply."""
    if any(call.name in _FINISHING_TOOLS for call in reply.tool_calls):
        return True
    if TERMINUS_COMPLETE.search(reply.content):
        return True
    if reply.tool_calls or "```" in reply.content:
        return SUBMIT_MARKER in (answer if reply.tool_calls and answer else reply.model_dump_json())
    return not answer  # Most agents end on a reply in prose, which nothing answers.


def _tail(file: Path) -> str:
    """Return the end of a log, or an empty string if it cannot be read."""
    if not file.is_file():
        return ""
    try:
        with file.open("rb") as log:
            log.seek(max(0, file.stat().st_size - _LOG_BYTES))
            return log.read().decode(errors="replace")
    except OSError:
        return ""
