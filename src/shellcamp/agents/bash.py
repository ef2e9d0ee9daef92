"""The bash agent: a command, its output, and again until the model submits."""

import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from shellcamp.agents.fences import SHELL, fenced_replies, only_block
from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import FINAL_ANSWER, Message, Result, ToolCall
from shellcamp.core.text import head_and_tail
from shellcamp.recipe import AgentSettings

_SYSTEM = (
    "You are working in a Linux shell. {how} You then see the output and the exit code. "
    "The shell keeps its state, and commands get no input. "
    "When the task is done, give `{submit}` as a command, alone on the last line."
)
_HOW_TO_ANSWER = (
    " This task wants an answer. Give it as `{submit} ANSWER`, with nothing but the number or the words that"
    " were asked for. Without one, the output of your last command is your answer."
)
_HOW_TOOLS = "In each reply, call the bash tool with a command."
_HOW_FENCED = "In each reply, write exactly one ```bash code block, which is run."


class BashAgent:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def run(self, environment: Environment, model: Model) -> str:
        settings, native = self._settings, uses_tools(self._settings, model.native_tools)
        how = _HOW_TOOLS if native else _HOW_FENCED
        wants_answer = any(tool.name == FINAL_ANSWER.name for tool in environment.tools)
        tools = [tool for tool in environment.tools if tool.name != FINAL_ANSWER.name]
        system = settings.system
        if system is None:
            template = _SYSTEM + _HOW_TO_ANSWER if wants_answer else _SYSTEM
            system = template.format(how=how, submit=settings.submit)
        messages = [Message(role="system", content=system)] if system else []
        messages.append(Message(role="user", content=environment.instruction))
        slips, last_output = 0, ""
        while slips < settings.max_format_errors:
            reply = await model.reply(messages, tools if native else ())
            messages.append(reply)
            actions = called(reply) if native else fenced(reply)
            for call_id, command in actions:
                if command is None:
                    text = f"Format error. {how} To finish, give `{settings.submit}` as the command."
                else:
                    answer = ""
                    if wants_answer:
                        command, answer = split_answer(command, settings.submit)
                    script, submitted = split_submit(command, settings.submit)
                    result = await self._run(environment, script)
                    if script.strip():
                        last_output = result.output
                    if submitted:
                        if wants_answer:
                            answer = await read_answer(answer, last_output, partial(self._run, environment))
                            await environment.call(FINAL_ANSWER.name, {"answer": answer})
                        return "submitted"
                    text = self._observe(result)
                messages.append(
                    Message(role="tool" if call_id else "user", content=text, tool_call_id=call_id)
                )
            slips = slips + 1 if all(command is None for _, command in actions) else 0
        return "format_errors"

    async def _run(self, environment: Environment, script: str) -> Result:
        if not script.strip():
            return Result(output="")
        return await environment.call("bash", {"command": script}, timeout=self._settings.command_timeout)

    def _observe(self, result: Result) -> str:
        lines = [head_and_tail(result.output.rstrip("\n"), self._settings.max_output)]
        if result.timed_out:
            lines.append(f"[killed after {self._settings.command_timeout:g} s]")
        else:
            lines.append(f"[exit {result.exit_code}]")
        if result.restarted:
            lines.append("[new shell, with the earlier directory and exports]")
        return "\n".join(filter(None, lines))

    def demonstrate(self, commands: Sequence[str], native_tools: bool) -> list[Message]:
        """The replies that make this agent run the commands, a turn for each, and submit."""
        commands = [*commands[:-1], f"{commands[-1]}\n{self._settings.submit}"]
        if uses_tools(self._settings, native_tools):
            calls = [ToolCall(id="call_0", name="bash", arguments={"command": text}) for text in commands]
            return [Message(role="assistant", tool_calls=(call,)) for call in calls]
        return fenced_replies("bash", commands)


def split_submit(command: str, submit: str) -> tuple[str, bool]:
    """Only the command can submit. Output cannot, or printing a file could end the episode."""
    script, _, last = command.rstrip().rpartition("\n")
    return (script, True) if last.strip() == submit else (command, False)


def split_answer(command: str, submit: str) -> tuple[str, str]:
    """Take the answer off a last line `submit ANSWER`. Return the command that is left, and the answer."""
    script, _, last = command.rstrip().rpartition("\n")
    if found := re.fullmatch(rf"\s*{re.escape(submit)}\s+(.+)", last):
        return f"{script}\n{submit}", found[1]
    return command, ""


async def read_answer(given: str, last_output: str, run: Callable[[str], Awaitable[Result]]) -> str:
    """Give the answer that `submit GIVEN` hands in. Without one, it is the output of the last command.

    `run` runs a command in the agent's shell, which reads the quotes, variables and `$(...)` of the answer.
    What the shell cannot read, such as a lone apostrophe, is taken as it stands.
    """
    if not given:
        return last_output
    if not re.search(r"""["'`]|\$[A-Za-z_({]""", given):
        return given
    result = await run(f"builtin echo {given}")
    return given if result.exit_code else result.output


def uses_tools(settings: AgentSettings, native_tools: bool) -> bool:
    if settings.format == "tools" and not native_tools:
        raise InputError("agent.format = 'tools', but the model's template has no tool calls; use 'fenced'")
    return native_tools and settings.format != "fenced"


def called(reply: Message) -> list[tuple[str | None, str | None]]:
    """Each call's id and its command, which is None if the call is malformed."""
    actions: list[tuple[str | None, str | None]] = []
    for call in reply.tool_calls:
        command = call.arguments.get("command") if isinstance(call.arguments, dict) else None
        actions.append((call.id, command if call.name == "bash" and isinstance(command, str) else None))
    return actions or [(None, None)]


def fenced(reply: Message) -> list[tuple[str | None, str | None]]:
    return [(None, only_block(reply.content, SHELL))]
