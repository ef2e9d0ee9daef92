"""The tools agent, which calls the environment's tools until a reply of the model makes no call.

A model without tool calls of its own, which the code calls native ones, writes each call as JSON in a code
block. There is one exception. A server that follows the OpenEnv protocol may take a single string as its
action, and such a model's whole reply is then that string.
"""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from shellcamp.agents.fences import code_blocks
from shellcamp.agents.spec import LOOP_KEYS, AgentSpec, turns_without_calls
from shellcamp.core.errors import InputError
from shellcamp.core.openenv import STEP
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import FINAL_ANSWER, Message, Result, Tool, ToolCall, no_such_tool
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.environments.kind import ToolUse, kind_of
from shellcamp.models.recorder import was_cut_off
from shellcamp.models.replies import read_call
from shellcamp.recipe import AgentSettings

ToolCaller = Callable[[str, dict[str, Any]], Awaitable[Result]]
"""A function that uses a tool, given its name and arguments."""
_SYSTEM = "Do the task with the tools. When it is done, reply without a call."
_SYSTEM_TEXT = "Reply with your next action and nothing else. An empty reply ends the task."
_INLINE_BLOCK = re.compile(r"```(?:\w*[ \t]*\n)?(.*)```", re.S)
_HOW_FENCED = 'To call a tool, write a ```json block that holds {"name": ..., "arguments": {...}}.'
_UNFINISHED = "Format error. That reply was cut off or could not be read, so nothing was done. Be brief."
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.S)


class ToolsAgent:
    """An `Agent` that works on any kind of task, by calling its tools."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def run(self, environment: Environment, model: Model) -> str:
        call_tool = partial(environment.call, timeout=self._settings.command_timeout)
        return await self.work(environment.instruction, environment.tools, call_tool, model)

    async def work(self, instruction: str, tools: Sequence[Tool], call_tool: ToolCaller, model: Model) -> str:
        """Run the loop with tools that `call_tool` reaches, and return the stop reason."""
        native = uses_tools(self._settings, model.native_tools)
        if not native and (field := _only_text_field(tools)):
            return await self._work_in_text(instruction, tools[0], field, call_tool, model)
        names = [tool.name for tool in tools]
        messages = opening_messages(self._system_prompt(() if native else tools), instruction)
        format_errors = 0
        while format_errors < self._settings.max_format_errors:
            reply = await model.reply(messages, tools if native else ())
            messages.append(reply)
            format_errors += 1  # The count goes back to 0 as soon as one of the reply's calls is valid.
            calls = _calls_of(reply, native=native)
            if not calls:
                if reply.tool_calls or was_cut_off(model, reply):
                    messages.append(Message(role="user", content=_UNFINISHED))
                    continue
                if FINAL_ANSWER.name in names and reply.content.strip():
                    await call_tool(FINAL_ANSWER.name, {"answer": reply.content.strip()})
                return "submitted"
            texts = []
            for call in calls:
                arguments = _arguments_or_problem(call, names)
                if isinstance(arguments, str):
                    texts.append(f"Format error. {arguments}")
                    continue
                result = await call_tool(call.name, arguments)
                format_errors = 0
                if ends_the_task(call.name, result):
                    return "submitted"
                texts.append(observation(result, self._settings))
            if native and reply.tool_calls:
                for call, text in zip(calls, texts, strict=True):
                    messages.append(Message(role="tool", content=text, tool_call_id=call.id))
            else:  # The outputs share one message, since many templates insist that the roles alternate.
                messages.append(Message(role="user", content="\n\n".join(texts)))
        return "format_errors"

    async def _work_in_text(
        self, instruction: str, tool: Tool, field: str, call_tool: ToolCaller, model: Model
    ) -> str:
        """Run the loop in which each reply is the bare action, which spares a small model from writing JSON.

        The reply is passed to `tool` as its one argument, whose name is `field`.
        """
        about = tool.parameters["properties"][field].get("description") or field
        system = self._settings.system
        if system is None:
            system = f"{_SYSTEM_TEXT}\nAn action is: {about}"
        messages = opening_messages(system, instruction)
        format_errors = 0
        while format_errors < self._settings.max_format_errors:
            reply = await model.reply(messages)
            action = _action_in(reply.content, field)
            if action:
                result = await call_tool(tool.name, {field: action})
                if result.finished:
                    return "submitted"
                text = observation(result, self._settings)
                format_errors = 0
            elif action is None or reply.tool_calls or was_cut_off(model, reply):
                text = _UNFINISHED
                format_errors += 1
            else:  # An empty reply ends the task.
                return "submitted"
            messages += [reply, Message(role="user", content=text)]
        return "format_errors"

    def _system_prompt(self, listed: Sequence[Tool]) -> str:
        """Write the system prompt, with the tools that it has to list.

        A prompt of the user's replaces the default one, but not the list of tools, which differs by task.
        """
        prompt = self._settings.system
        if prompt is None:
            prompt = f"{_SYSTEM} {_HOW_FENCED}" if listed else _SYSTEM
        lines = [prompt] if prompt else []
        lines += [json.dumps(tool.model_dump(), ensure_ascii=False) for tool in listed]
        return "\n".join(lines)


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
    if not calls or calls[-1][0] != FINAL_ANSWER.name:
        replies.append(Message(role="assistant", content="Done."))
    return replies


def _demonstrate(settings: AgentSettings, task: Task, native_tools: bool) -> list[Message]:
    """Write the task's solution as replies of the tools agent."""
    calls = kind_of(task).solution(task)
    return replies_for_calls(calls, settings, native_tools) if calls else []


TOOLS = AgentSpec(
    ToolsAgent,
    LOOP_KEYS | {"format"},
    demonstrate=_demonstrate,
    user_messages_are_output=True,
    unread_turns=turns_without_calls,
)


def opening_messages(system: str, instruction: str) -> list[Message]:
    """Start a conversation. An empty system prompt is left out."""
    asked = Message(role="user", content=instruction)
    return [Message(role="system", content=system), asked] if system else [asked]


def uses_tools(settings: AgentSettings, native_tools: bool) -> bool:
    """Tell whether the model is to act by tool calls, and not by code blocks."""
    if settings.format == "tools" and not native_tools:
        raise InputError("agent.format = 'tools', but the model's template has no tool calls; use 'fenced'")
    return native_tools and settings.format != "fenced"


def _only_text_field(tools: Sequence[Tool]) -> str | None:
    """Return the name of the one field, if the only tool is an OpenEnv action that is one string."""
    if [tool.name for tool in tools] != [STEP]:
        return None
    fields: dict[str, Any] = tools[0].parameters.get("properties", {})
    if len(fields) != 1:
        return None
    ((name, schema),) = fields.items()
    return name if isinstance(schema, dict) and schema.get("type") == "string" else None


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
    # The closing fence may share the last line of the code.
    is_closed_inline = reply.count("```") == 2 and reply.rstrip().endswith("```")
    if blocks and not is_closed_inline:
        return None
    inline = _INLINE_BLOCK.search(reply)
    return (inline[1] if inline else reply).strip()


def ends_the_task(tool: str, result: Result) -> bool:
    """Tell whether a call has finished the task, by its result or by handing in an answer."""
    return result.finished or (tool == FINAL_ANSWER.name and result.exit_code == 0)


def observation(result: Result, settings: AgentSettings) -> str:
    """Write what the model is shown of a tool's result."""
    text = head_and_tail(result.output.rstrip("\n"), settings.max_output)
    if result.timed_out:
        return f"{text}\n[stopped after {settings.command_timeout:g} s]".lstrip()
    if result.exit_code:
        return f"{text}\n[failed]".lstrip()
    return text or "[no output]"


def _calls_of(reply: Message, *, native: bool) -> tuple[ToolCall, ...]:
    """Return the calls that a reply makes, including malformed ones."""
    if not native:
        return fenced_calls(reply.content)
    # A server leaves a call that it cannot read in the text, and such a reply must not end the episode.
    return reply.tool_calls or _tagged_calls(reply.content)


def fenced_calls(text: str) -> tuple[ToolCall, ...]:
    """Find the calls in the reply of a model without native tool calls.

    A ```json block is a call, if only a malformed one. Other text is a call only if it reads as one.
    """
    if bare := [call for call in _calls_in(text) if call.name]:
        return tuple(bare)
    before_tag, tag, _ = text.partition("<tool_call>")
    if tag and "```" not in before_tag:  # Any fence is part of the call's arguments.
        return _tagged_calls(text)
    calls = []
    for block in code_blocks(text, "json", loose=True):
        if block.language == "json":
            calls += _calls_in(block.text)
        elif not block.language:
            calls += [call for call in _calls_in(block.text) if call.name]
    return tuple(calls) or _tagged_calls(text)


def _tagged_calls(text: str) -> tuple[ToolCall, ...]:
    """Find the calls in `<tool_call>` tags. The last tag need not be closed."""
    calls = []
    for body in _TAGGED.findall(text):
        calls += _calls_in(body)
    return tuple(calls)


def _calls_in(body: str) -> list[ToolCall]:
    """Read a text as one call, or as a JSON list of calls. What is no call gets no name."""
    bodies = [body.strip()]
    with suppress(ValueError, RecursionError):
        listed = json.loads(body)
        if isinstance(listed, list) and listed:
            bodies = [json.dumps(item) for item in listed]
    parsed = (read_call(text, ()) for text in bodies)
    return [ToolCall(id="", name=name, arguments=arguments) for name, arguments in parsed]


def _arguments_or_problem(call: ToolCall, names: Sequence[str]) -> dict[str, Any] | str:
    """Return the arguments of a valid call, or else a text that tells the model what is wrong."""
    if not call.name:
        return 'A call is one JSON object: {"name": ..., "arguments": {...}}.'
    if call.name not in names:
        return no_such_tool(call.name, names).output
    if isinstance(call.arguments, dict):
        return call.arguments
    if call.arguments.strip() in ("", "None", "null"):  # Servers give these for no arguments.
        return {}
    return f"The arguments of {call.name} must be one JSON object."
