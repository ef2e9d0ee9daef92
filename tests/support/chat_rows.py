"""One conversation with a tool call, as messages and as a row of a data file."""

import copy
from pathlib import Path

from shellcamp import Message
from shellcamp.environments.terminal.environment import BASH
from shellcamp.formats.chat_data import read_conversations
from shellcamp.models.wire import message_to_wire, tool_to_wire
from tests.support.messages import OPENING, calling

DONE = Message(role="assistant", content="Done: é")
MESSAGES = [*OPENING, calling("ls", reasoning="Why."), Message(role="tool", content="a"), DONE]
ROW = {"messages": [message_to_wire(each) for each in MESSAGES], "tools": [tool_to_wire(BASH)]}
CALL = {"name": "bash", "arguments": {"command": "ls"}}


def read(text, name="data.jsonl"):
    """Write a data file, and return the conversations that are read from it."""
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(read_conversations(Path(name)))


def with_reply(**reply):
    """Return the row with these fields in place of its first reply."""
    row = copy.deepcopy(ROW)
    row["messages"][2] = {"role": "assistant"} | reply
    return row
