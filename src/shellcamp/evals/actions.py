"""Read from a rollout what its agent did: each command or call, and the output that came back.

A rollout stores replies and messages, in whichever form its agent uses. This module understands tool calls,
code blocks, and the JSON or XML of Harbor's agent Terminus-2, so that `diagnosis.py` need know none of them.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from shellcamp.agents.fences import PYTHON, SHELL, only_block
from shellcamp.core.records import FINAL_ANSWER, Message, Result, Rollout, ToolCall, latest_action_turn

SUBMIT_MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
"""The agents of TMax and mini-swe-agent hand in their work by printing this."""
_PRINTS_MARKER = re.compile(rf"(?:&&|;)?[ \t]*echo +[\"']?{SUBMIT_MARKER}[\"']?")
_SHELL_LABELS = (*SHELL, "mswea_bash_command")
_COMMAND_ARGUMENTS = ("command", "cmd", "keystrokes")
_JSON_KEYSTROKES = re.compile(r'"keystrokes"\s*:\s*("(?:[^"\\]|\\.)*")')
_XML_KEYSTROKES = re.compile(r"<keystrokes[^>]*>(.*?)</keystrokes>", re.S)
TERMINUS_COMPLETE = re.compile(r'"task_complete"\s*:\s*"?true|<task_complete>\s*true')
_TERMINUS_REPLY = re.compile(r'"commands"\s*:|<commands>')
_EXIT_CODE = re.compile(r"^\[exit (-?\d+)\]$|^\(exit_code=(-?\d+)\)$|<returncode>(-?\d+)<", re.M)
"""Matches the exit code as the agents `bash`, `tmax` and mini-swe-agent show it to the model."""


class AgentAction(NamedTuple):
    """One thing that a reply asked for."""

    turn: int
    """The index of the reply's turn."""
    text: str
    """The command, the code, or a tool's name with its arguments. It is empty for a malformed reply."""
    is_shell: bool = False
    output: str = ""
    failed: bool = False
    """Whether it is known to have ended with an exit code other than 0."""


def actions_of(rollout: Rollout) -> list[AgentAction]:
    """Return a rollout's actions in order, without the line or the call that handed the work in."""
    turns = [index for index, turn in enumerate(rollout.turns) if not turn.aside]
    submissions = set(rollout.submissions)
    if rollout.stop == "submitted":
        submissions.add(latest_action_turn(rollout.turns) or 0)
    failed_turns = {call.turn for call in rollout.calls or () if call.failed}
    actions = []
    for index, following in zip(turns, [*turns[1:], None], strict=False):
        asked = _asked_for(rollout.turns[index].reply, index, submits=index in submissions)
        if following is None:
            results = [rollout.last_result] if rollout.last_result else []
        else:
            results = _results_in(rollout.turns[following].messages)
        if len(results) != len(asked):  # It is not known whose output is whose, so the last gets it all.
            results = [Result(output="")] * (len(asked) - 1) + [_joined(results)]
        for action, result in zip(asked, results, strict=False):
            failed = result.exit_code != 0 or (len(asked) == 1 and index in failed_turns)
            actions.append(action._replace(output=result.output, failed=failed))
    return actions


def result_shown(text: str) -> Result:
    """Make a result of what a model was shown. The exit code is 0 unless the text gives another."""
    codes = _EXIT_CODE.findall(text)
    return Result(output=_EXIT_CODE.sub("", text).strip(), exit_code=int("".join(codes[-1])) if codes else 0)


def _results_in(messages: Sequence[Message]) -> list[Result]:
    """Return the outputs at the end of a turn's messages, which may repeat a whole rewritten history."""
    outputs: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            outputs = []
        else:
            outputs.append(message)
    if any(message.role == "system" for message in outputs):  # A new conversation has begun.
        return []
    return [result_shown(message.content) for message in outputs]


def _joined(results: Sequence[Result]) -> Result:
    output = "\n".join(result.output for result in results)
    return Result(output=output, exit_code=results[-1].exit_code if results else 0)


def _asked_for(reply: Message, turn: int, *, submits: bool) -> list[AgentAction]:
    """Return the actions in a reply, which have no output yet. `submits` says that the reply handed in."""
    if reply.tool_calls:
        actions = [_called(call, turn) for call in reply.tool_calls if call.name != FINAL_ANSWER.name]
    elif _TERMINUS_REPLY.search(reply.content):
        keys = _keystrokes(reply.content).strip()
        return [AgentAction(turn, keys, is_shell=True)] if keys else []
    elif command := only_block(reply.content, _SHELL_LABELS):
        actions = [AgentAction(turn, command.strip(), is_shell=True)]
    else:
        code = only_block(reply.content, PYTHON) or ""
        actions = [AgentAction(turn, code.strip())]
    if not submits:
        return actions
    if actions and actions[-1].is_shell:
        actions[-1] = actions[-1]._replace(text=_without_submit(actions[-1].text))
    return [action for action in actions if action.text]


def _called(call: ToolCall, turn: int) -> AgentAction:
    if isinstance(call.arguments, str) or not call.name:
        return AgentAction(turn, "")
    for name in _COMMAND_ARGUMENTS:
        command = call.arguments.get(name)
        # An editor's tool may have a `command` too, such as "view", and then also has a path.
        if isinstance(command, str) and "path" not in call.arguments:
            return AgentAction(turn, command.strip(), is_shell=True)
    return AgentAction(turn, f"{call.name}({json.dumps(call.arguments, ensure_ascii=False, sort_keys=True)})")


def _keystrokes(reply: str) -> str:
    """Return all the keys that a reply of Terminus-2 types."""
    try:
        typed = [json.loads(quoted, strict=False) for quoted in _JSON_KEYSTROKES.findall(reply)]
    except ValueError:
        return ""
    return "".join(typed or _XML_KEYSTROKES.findall(reply))


def _without_submit(command: str) -> str:
    """Take off the part of a command that handed in, which is the marker or else the last line."""
    if SUBMIT_MARKER in command:
        return _PRINTS_MARKER.sub("", command).strip()
    return command.rpartition("\n")[0].strip()
