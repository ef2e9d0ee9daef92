"""The bash agent: a command, its output, and again until the model submits."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from shellcamp.agents.shell import SHELL_KEYS, ShellAgent, ShellRules, demonstrate_commands
from shellcamp.agents.spec import AgentSpec, turns_without_calls
from shellcamp.agents.tools import ToolCaller
from shellcamp.core.protocols import Environment
from shellcamp.core.records import FINAL_ANSWER, Result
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
_NEEDS_SHELL = re.compile(r"""["'`]|\$[A-Za-z_({]""")
"""A quote, a variable or a substitution, which the shell has to expand."""


class Submitter:
    """Runs commands, and hands the work in when a command's last line says so."""

    def __init__(self, call: ToolCaller, settings: AgentSettings, *, wants_answer: bool) -> None:
        """Set up the commands of one instruction.

        `call` uses one of the environment's tools. With `wants_answer`, the line that submits may carry an
        answer, as in `submit 42`.
        """
        self._call = call
        self._submit = settings.submit
        self._submit_on_failure = settings.submit_on_failure
        self._wants_answer = wants_answer
        self._last_output = ""

    async def run(self, command: str) -> tuple[Result, bool]:
        """Run all but a last line that submits. Return the result, and whether the work is handed in."""
        script, submits, answer = split_submit(command, self._submit, with_answer=self._wants_answer)
        result = Result(output="")
        if script.strip():
            result = await self._bash(script)
            self._last_output = result.output
        if (result.exit_code or result.timed_out) and not self._submit_on_failure:
            submits = False
        if submits and self._wants_answer:
            answer = await read_answer(answer, self._last_output, self._bash)
            await self._call(FINAL_ANSWER.name, {"answer": answer})
        return result, submits

    async def _bash(self, script: str) -> Result:
        return await self._call("bash", {"command": script})


class _BashRules(ShellRules):
    """The `ShellRules` of the bash agent."""

    def __init__(self, settings: AgentSettings, environment: Environment, *, native: bool) -> None:
        super().__init__(settings, environment, native=native)
        self._how = _HOW_TOOLS if native else _HOW_FENCED
        self._wants_answer = any(tool.name == FINAL_ANSWER.name for tool in environment.tools)
        call = partial(environment.call, timeout=settings.command_timeout)
        self._submitter = Submitter(call, settings, wants_answer=self._wants_answer)

    def system_prompt(self) -> str:
        template = _SYSTEM + _HOW_TO_ANSWER if self._wants_answer else _SYSTEM
        return template.format(how=self._how, submit=self.settings.submit)

    def format_error(self) -> str:
        return f"Format error. {self._how} To finish, give `{self.settings.submit}` as the command."

    async def execute(self, command: str) -> str | None:
        result, submitted = await self._submitter.run(command)
        if submitted:
            return None
        lines = [head_and_tail(result.output.rstrip("\n"), self.settings.max_output)]
        if result.timed_out:
            lines.append(f"[killed after {self.settings.command_timeout:g} s]")
        else:
            lines.append(f"[exit {result.exit_code}]")
        if result.restarted:
            lines.append("[new shell, with the earlier directory and exports]")
        return "\n".join(line for line in lines if line)


class BashAgent(ShellAgent):
    """The shell agent that runs each command in one live shell. Only a command's last line can submit."""

    rules = _BashRules


BASH = AgentSpec(
    BashAgent,
    SHELL_KEYS | {"submit_on_failure"},
    needs="shell",
    demonstrate=demonstrate_commands,
    user_messages_are_output=True,
    unread_turns=turns_without_calls,
)


class SplitCommand(NamedTuple):
    """A command, apart from a last line that submits."""

    script: str
    submits: bool
    answer: str = ""


def split_submit(command: str, submit: str, *, with_answer: bool = False) -> SplitCommand:
    """Take a last line that submits off a command. If `with_answer`, that line may be `submit ANSWER`.

    Only the command can submit. Output cannot, or printing a file could end the episode.
    """
    script, _, last = command.rstrip().rpartition("\n")
    if last.strip() == submit:
        return SplitCommand(script, submits=True)
    if with_answer and (found := re.fullmatch(rf"\s*{re.escape(submit)}\s+(.+)", last)):
        return SplitCommand(script, submits=True, answer=found[1])
    return SplitCommand(command, submits=False)


async def read_answer(given: str, last_output: str, run: Callable[[str], Awaitable[Result]]) -> str:
    """Return the answer that the line `submit GIVEN` hands in. If `given` is empty, that is `last_output`.

    `run` runs a command in the agent's shell, which expands the quotes, variables and `$(...)` of the answer.
    What the shell cannot read, such as a lone apostrophe, is taken as it stands.
    """
    if not given:
        return last_output
    if not _NEEDS_SHELL.search(given):
        return given
    result = await run(f"builtin echo {given}")
    return given if result.exit_code else result.output
