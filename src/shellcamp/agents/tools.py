"""The tools agent: function calls on the environment's tools, until a reply has none."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from shellcamp.agents.fences import code_blocks
from shellcamp.agents.spec import LOOP_KEYS, AgentSpec
from shellcamp.core.errors import InputError
from shellcamp.core.openenv import STEP
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Message, Result, Tool, ToolCall, no_such_tool
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.environments.kind import ToolUse, kind_of
from shellcamp.models.recorder import was_cut_off
from shellcamp.models.replies import read_call
from shellcamp.recipe import AgentSettings

ToolCaller = Callable[[str, dict[str, Any]], Awaitable[Result]]
_FINAL = "final_answer"
_SYSTEM = "Do the task with the tools. When it is done, reply without a call."
_SYSTEM_TEXT = "Reply with your next action and nothing else. An empty reply ends the task."
_INLINE_BLOCK = re.compile(r"```(?:\w*[ \t]*\n)?(.*)```", re.S)
_HOW_FENCED = 'To call a tool, write a ```json block that holds {"name": ..., "arguments": {...}}.'
_UNFINISHED = "Format error. That reply was cut off or could not be read, so nothing was done. Be brief."
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.S)


class ToolsAgent:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def run(self, environment: Environment, model: Model) -> str:
        call = partial(environment.call, timeout=self._settings.command_timeout)
        return await self.work(environment.instruction, environment.tools, call, model)

    async def work(self, instruction: str, tools: Sequence[Tool], call: ToolCaller, model: Model) -> str:
        native, names = uses_tools(self._settings, model.native_tools), [tool.name for tool in tools]
        if not native and (field := _only_text(tools)):
            return await self._work_in_text(instruction, tools[0], field, call, model)
        system = self._system(() if native else tools)
        messages = opening_messages(system, instruction)
        slips = 0
        while slips < self._settings.max_format_errors:
            reply = await model.reply(messages, tools if native else ())
            messages.append(reply)
            # A server leaves a call that it cannot read in the text, which must not end the episode.
            in_text = _tagged_calls if native else fenced_calls
            if not (calls := (reply.tool_calls if native else ()) or in_text(reply.content)):
                if reply.tool_calls or was_cut_off(model, reply):
                    messages.append(Message(role="user", content=_UNFINISHED))
                    slips += 1
                    continue
                if _FINAL in names and reply.content.strip():
                    await call(_FINAL, {"answer": reply.content.strip()})
                return "submitted"
            texts, slips = [], slips + 1
            for each in calls:
                if isinstance(arguments := _checked(each, names), str):
                    texts.append(f"Format error. {arguments}")
                    continue
                result, slips = await call(each.name, arguments), 0
                if ends_the_task(each.name, result):
                    return "submitted"
                texts.append(observation(result, self._settings))
            if native and reply.tool_calls:
                answered = zip(calls, texts, strict=True)
                messages += [Message(role="tool", content=text, tool_call_id=c.id) for c, text in answered]
            else:  # Many templates insist that the roles alternate.
                messages.append(Message(role="user", content="\n\n".join(texts)))
        return "format_errors"

    async def _work_in_text(
        self, instruction: str, tool: Tool, field: str, call: ToolCaller, model: Model
    ) -> str:
        """The reply is the action, with nothing around it: a small model has no tokens for JSON."""
        about = tool.parameters["properties"][field].get("description") or field
        own = self._settings.system
        system = f"{_SYSTEM_TEXT}\nAn action is: {about}" if own is None else own
        messages = opening_messages(system, instruction)
        slips = 0
        while slips < self._settings.max_format_errors:
            reply = await model.reply(messages)
            action = _action_in(reply.content, field)
            if action is None or (not action and (reply.tool_calls or was_cut_off(model, reply))):
                text, slips = _UNFINISHED, slips + 1
            elif not action or (result := await call(tool.name, {field: action})).finished:
                return "submitted"
            else:
                text, slips = observation(result, self._settings), 0
            messages += [reply, Message(role="user", content=text)]
        return "format_errors"

    def _system(self, listed: Sequence[Tool]) -> str:
        """A prompt of the user's replaces ours, but not the list of tools, which differs by task."""
        own = self._settings.system
        lines = [f"{_SYSTEM} {_HOW_FENCED}" if listed else _SYSTEM] if own is None else [own]
        lines += [json.dumps(tool.model_dump(), ensure_ascii=False) for tool in listed]
        return "\n".join(filter(None, lines))


def replies_for_calls(calls: Sequence[ToolUse], settings: AgentSettings, native_tools: bool) -> list[Message]:
    """Write the replies that make the tools agent make these calls, a turn for each, and finish."""
    replies = []
    for name, arguments in calls:
        if uses_tools(settings, native_tools):
            call = ToolCall(id="call_0", name=name, arguments=arguments)
            replies.append(Message(role="assistant", tool_calls=(call,)))
        else:
            body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
            replies.append(Message(role="assistant", content=f"```json\n{body}\n```"))
    if not calls or calls[-1][0] != _FINAL:
        replies.append(Message(role="assistant", content="Done."))
    return replies


def _demonstrate(settings: AgentSettings, task: Task, native_tools: bool) -> list[Message]:
    calls = kind_of(task).solution(task)
    return replies_for_calls(calls, settings, native_tools) if calls else []


TOOLS = AgentSpec(ToolsAgent, LOOP_KEYS | {"format"}, demonstrate=_demonstrate, user_messages_are_output=True)


def opening_messages(system: str, instruction: str) -> list[Message]:
    """Start a conversation. An empty system prompt is left out."""
    asked = Message(role="user", content=instruction)
    return [Message(role="system", content=system), asked] if system else [asked]


def uses_tools(settings: AgentSettings, native_tools: bool) -> bool:
    """Tell whether the model is to act by tool calls, and not by code blocks."""
    if settings.format == "tools" and not native_tools:
        raise InputError("agent.format = 'tools', but the model's template has no tool calls; use 'fenced'")
    return native_tools and settings.format != "fenced"


def _only_text(tools: Sequence[Tool]) -> str | None:
    """The field, if the tools are an OpenEnv action that is one string."""
    fields = tools[0].parameters.get("properties", {}) if [tool.name for tool in tools] == [STEP] else {}
    texts = [name for name, each in fields.items() if isinstance(each, dict) and each.get("type") == "string"]
    return texts[0] if texts and len(fields) == 1 else None


def _action_in(reply: str, field: str) -> str | None:
    """Return the action in a reply, or None if it is in a block that never ends.

    A model that is used to a fence or to a call in JSON may keep its habit.
    """
    for call in fenced_calls(reply):
        if call.name == STEP and isinstance(call.arguments, dict) and field in call.arguments:
            return str(call.arguments[field])
    reply = reply.replace("\r\n", "\n")
    blocks = code_blocks(reply, "python")
    if blocks and blocks[0].complete:
        return blocks[0].text.strip()
    if blocks and not (reply.count("```") == 2 and reply.rstrip().endswith("```")):
        return None
    inline = _INLINE_BLOCK.search(reply)
    return (inline[1] if inline else reply).strip()


def ends_the_task(tool: str, result: Result) -> bool:
    return result.finished or (tool == _FINAL and not result.exit_code)


def observation(result: Result, settings: AgentSettings) -> str:
    text = head_and_tail(result.output.rstrip("\n"), settings.max_output)
    if result.timed_out:
        return f"{text}\n[stopped after {settings.command_timeout:g} s]".lstrip()
    return f"{text}\n[failed]".lstrip() if result.exit_code else text or "[no output]"


def fenced_calls(text: str) -> tuple[ToolCall, ...]:
    """A ```json block is a call, if only a malformed one. Other text is a call only if it reads as one."""
    before_tag, tag, _ = text.partition("<tool_call>")
    if bare := [call for call in _calls_in(text) if call.name]:
        return tuple(bare)
    if tag and "```" not in before_tag:  # Any fence is part of the call's arguments.
        return _tagged_calls(text)
    found = [
        call
        for block in code_blocks(text, "json", loose=True)
        for call in _calls_in(block.text)
        if block.language == "json" or (call.name and not block.language)
    ]
    return tuple(found) or _tagged_calls(text)


def _tagged_calls(text: str) -> tuple[ToolCall, ...]:
    return tuple(call for body in _TAGGED.findall(text) for call in _calls_in(body))


def _calls_in(body: str) -> list[ToolCall]:
    """One, or a JSON list of them."""
    bodies = [body.strip()]
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(body), list) and listed:
            bodies = list(map(json.dumps, listed))
    read = (read_call(each, ()) for each in bodies)
    return [ToolCall(id="", name=name, arguments=arguments) for name, arguments in read]


def _checked(call: ToolCall, names: Sequence[str]) -> dict[str, Any] | str:
    """The arguments, or what is wrong with the call."""
    if not call.name:
        return 'A call is one JSON object: {"name": ..., "arguments": {...}}.'
    if call.name not in names:
        return no_such_tool(call.name, names).output
    if isinstance(call.arguments, dict):
        return call.arguments
    if call.arguments.strip() in ("", "None", "null"):  # As servers give a call without arguments.
        return {}
    return f"The arguments of {call.name} must be one JSON object."
