"""Give Terminus-2's replies back the form in which the model wrote them.

Terminus-2 is the terminal agent of Harbor, a framework for running agents on tasks. It has no tools: its
model replies in JSON or XML, and gets the terminal's screen as a user's message. By default Harbor stores
each reply as prose and made-up tool calls instead. A model that is trained on those writes replies that
Terminus-2 cannot parse.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from shellcamp.core.records import Message
from shellcamp.formats.conversations import Conversation

# These are the tools that Harbor makes up.
_KEYSTROKES = "bash_command"
_COMPLETE = "mark_task_complete"
_PROSE = re.compile(r"(?:Analysis: (?P<analysis>.*?))?(?:(?:^|\n)Plan: (?P<plan>.*))?", re.S)
"""The text that Harbor makes of a reply's analysis and plan."""
PARSE_ERROR = "Previous response had parsing errors"


def restore_terminus_replies(conversation: Conversation, agent: Mapping[str, Any]) -> None:
    """Rebuild the conversation's replies in place, if they are Terminus-2's.

    `agent` is what the data says of its agent, such as `{"name": "terminus-2", "extra": {"parser": "xml"}}`,
    and may be empty. A reply that Terminus-2 could not parse stays as it is, and is not trained on.
    """
    messages = conversation.messages
    prompt = next((message.content for message in messages if message.role == "user"), "")
    if conversation.tools or not _is_terminus(agent, prompt, messages):
        return
    extra = agent.get("extra")
    parser = extra.get("parser") if isinstance(extra, dict) else None
    is_xml = parser == "xml" if parser else "<keystrokes" in prompt
    write = _as_xml if is_xml else _as_json
    for index, message in enumerate(messages):
        answer = messages[index + 1].content if index + 1 < len(messages) else ""
        if message.role == "tool":
            messages[index] = Message(role="user", content=message.content)
        elif message.role == "assistant" and answer.startswith(PARSE_ERROR):
            conversation.untrained.add(index)
        elif message.role == "assistant" and _is_rewritten(message):
            messages[index] = Message(
                role="assistant", content=write(_parts(message)), reasoning=message.reasoning
            )


def _is_terminus(agent: Mapping[str, Any], prompt: str, messages: list[Message]) -> bool:
    """Tell whether Terminus-2 had this conversation.

    The agent's name decides. Chat rows may have none, so their prompt and their calls must both fit.
    """
    called = {call.name for message in messages for call in message.tool_calls}
    if not called <= {_KEYSTROKES, _COMPLETE}:
        return False
    if str(agent.get("name")).startswith("terminus"):
        return True
    return bool(called) and all(word in prompt for word in ("analysis", "plan", "commands"))


def _is_rewritten(reply: Message) -> bool:
    """Tell whether Harbor stored a reply as prose and calls, and not as the model wrote it."""
    if reply.tool_calls:
        return True
    is_raw = '"commands"' in reply.content or "<response>" in reply.content
    return reply.content.startswith(("Analysis: ", "Plan: ")) and not is_raw


def _parts(reply: Message) -> dict[str, Any]:
    """Take a rewritten reply apart, into the fields of Terminus-2's JSON."""
    prose = _PROSE.fullmatch(reply.content)
    texts = prose.groupdict("") if prose else {"analysis": reply.content, "plan": ""}
    commands = []
    for call in reply.tool_calls:
        if call.name != _KEYSTROKES:
            continue
        if not (isinstance(call.arguments, dict) and isinstance(call.arguments.get("keystrokes"), str)):
            raise ValueError(f"a {_KEYSTROKES} call of Terminus-2 has no `keystrokes`")
        commands.append(
            {"keystrokes": call.arguments["keystrokes"], "duration": call.arguments.get("duration", 1.0)}
        )
    complete = any(call.name == _COMPLETE for call in reply.tool_calls)
    return texts | {"commands": commands, "task_complete": complete}


def _as_json(parts: Mapping[str, Any]) -> str:
    """Write a reply in Terminus-2's JSON."""
    return json.dumps(parts, ensure_ascii=False, indent=2)


def _as_xml(parts: Mapping[str, Any]) -> str:
    """Write a reply in Terminus-2's XML. Nothing is escaped, since it takes the text in its tags as it is."""
    commands = "".join(
        f'<keystrokes duration="{command["duration"]}">{command["keystrokes"]}</keystrokes>\n'
        for command in parts["commands"]
    )
    return (
        f"<response>\n<analysis>\n{parts['analysis']}\n</analysis>\n<plan>\n{parts['plan']}\n</plan>\n"
        f"<commands>\n{commands}</commands>\n"
        f"<task_complete>{json.dumps(parts['task_complete'])}</task_complete>\n</response>"
    )
