"""Made-up turns and rollouts, for tests that need no agent."""

from pathlib import Path

from shellcamp import Message, Rollout, Tool, ToolCall, Turn
from shellcamp.core.records import Key
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, begin

ASK = Message(role="user", content="Go on.")
BASH = Tool(name="bash", description="Run.", parameters={"properties": {"command": {"type": "string"}}})
ADD = Tool(name="add", description="Add.", parameters={"properties": {"n": {}}, "required": ["n"]})


def turn(text, parent=None, *messages, ids=7, **fields):
    """Return a turn with one sampled id. Its reply is a message, or the text of one."""
    reply = text if isinstance(text, Message) else Message(role="assistant", content=text)
    sampled = {"prompt_ids": (1, 2), "sampled_ids": (ids,), "logprobs": (-ids / 8,)} if ids else {}
    return Turn(parent=parent, messages=messages or (ASK,), reply=reply, tokens=1, **sampled | fields)


def calling(tool, arguments, call_id="c", reasoning=""):
    """Return two turns: a call of the tool, and a last word after its result."""
    calls = [ToolCall(id=call_id, name=tool.name, arguments=arguments)]
    first = turn(Message(role="assistant", tool_calls=calls, reasoning=reasoning), tools=(tool,))
    return [first, turn("Done.", 0, Message(role="tool", content="ok", tool_call_id=call_id), ids=9)]


def store(attempts, folder="out", task="t", group=None, kind="eval", stage=""):
    """Store attempts at one task, and return the folder.

    Each attempt is a reward, then its turns or the text of its only reply, and perhaps more fields.
    """
    if not Path(folder).exists():
        Path(folder).mkdir(parents=True)
        begin(Path(folder), Manifest(kind=kind, settings={"sampling.temperature": 0.7}))
    for number, (reward, turns, *more) in enumerate(attempts):
        fields = {"turns": [turn(turns)] if isinstance(turns, str) else turns, "stop": "submitted"}
        key = Key(task=task, attempt=number, group=group)
        RolloutStore(Path(folder, stage, "rollouts")).put(
            Rollout(key=key, reward=reward, **fields | dict(*more))
        )
    return folder


def rollout_of(reward, *turns, stop="submitted"):
    """Return a rollout with this reward and these turns."""
    return Rollout(key=Key(task="t"), stop=stop, reward=reward, turns=turns)


def turn_of(content="", **fields):
    """Return a turn that has only a reply and the given fields."""
    return Turn(reply=Message(role="assistant", content=content), **fields)
