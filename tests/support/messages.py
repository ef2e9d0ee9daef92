"""The messages of a conversation with the `bash` tool."""

from shellcamp import Message, ToolCall


def user(text):
    """Return a user's message."""
    return Message(role="user", content=text)


OPENING = [Message(role="system", content="Be brief."), user("Go left.")]


def calling(*commands, reasoning="", content=""):
    """Return a reply that calls the `bash` tool once for each command."""
    calls = [ToolCall(id=f"call_{n}", name="bash", arguments={"command": c}) for n, c in enumerate(commands)]
    return Message(role="assistant", content=content, reasoning=reasoning, tool_calls=calls)
