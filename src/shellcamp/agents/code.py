"""The code agent: a thought, a block of Python, its output, and again until `final_answer` is called.

Each block is a cell, as in a notebook: it runs in a Python session that keeps its variables. A cell may call
host functions, which run outside the sandbox (see `code_functions.py`).
"""

import re
import textwrap
from collections.abc import Sequence

from shellcamp.agents.code_functions import HostFunctions
from shellcamp.agents.fences import PYTHON, fenced_replies, only_block
from shellcamp.agents.history import Compaction, History
from shellcamp.agents.spec import LOOP_KEYS, AgentSpec, turns_without_calls
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Message, Result, Tool
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.environments.kind import kind_of, offers
from shellcamp.environments.session.python_session import CELL
from shellcamp.environments.session.signatures import described, python_name, signature
from shellcamp.recipe import AgentSettings

_HOW = "In each reply, write exactly one ```python code block, which is run."
_SYSTEM = (
    f'You work in a Python session that keeps its variables. {_HOW} Before it, write "Thought: " and say '
    "briefly what you will do. You then see what was printed, and the value of the last expression. "
    "When the task is done, call final_answer.\n\nThese functions are defined:\n\n{functions}"
)
_FORMAT_ERROR = f"Format error. {_HOW} To finish, call final_answer in it."
_ASK_SUMMARY = (
    "This conversation is about to be replaced by your summary of it. Write no code now. Say what you have "
    "done and found, which variables hold what, and what is left to do."
)
_GO_ON = "You have already begun, and the session still holds your variables. Your summary so far:"
_PLACEHOLDER = re.compile(r"\{(functions|signatures|names)\}")


def code_in(reply: str) -> str | None:
    """Return the Python in a reply, or None unless it has just one block of it."""
    code = (only_block(reply, PYTHON, loose=True) or "").strip("\n")
    if not code.strip():
        return None
    # Only indented code is dedented, since that also empties the blank lines inside strings.
    return textwrap.dedent(code) if code[:1].isspace() else code


def system_prompt(template: str | None, tools: Sequence[Tool]) -> str:
    """Write the system prompt from the user's template, or from the default one if that is None.

    `{functions}`, `{signatures}` and `{names}` in it list the tools, in ever less detail.
    """
    if template is None:
        template = _SYSTEM
    if template and not _PLACEHOLDER.search(template):  # A model cannot guess its functions.
        template += "\n\n{functions}"

    def listing(placeholder: re.Match[str]) -> str:
        if placeholder[1] == "names":
            return ", ".join(python_name(tool.name) for tool in tools)
        if placeholder[1] == "signatures":
            return "\n".join(signature(tool, types=False) for tool in tools)
        return "\n".join(described(tool) for tool in tools)

    return _PLACEHOLDER.sub(listing, template)


class CodeAgent:
    """An `Agent` that acts by writing Python, in which the task's tools are functions."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._functions = HostFunctions(settings)

    async def run(self, environment: Environment, model: Model) -> str:
        settings = self._settings
        system = system_prompt(settings.system, self._functions.listed(environment))
        compaction = Compaction(_ASK_SUMMARY, _GO_ON, settings.compact, settings.compact_after)
        history = History(model, system, environment.instruction, (), compaction)
        format_errors = 0
        while format_errors < settings.max_format_errors:
            reply = await history.next_reply()
            code = code_in(reply.content)
            if code is None:
                text = _FORMAT_ERROR
                format_errors += 1
            else:
                result = await self._run_cell(environment, model, code)
                if result.finished:
                    return "submitted"
                text = self._observation(result)
                format_errors = 0
            history.add(Message(role="user", content=text))
        return "format_errors"

    async def _run_cell(self, environment: Environment, model: Model, code: str) -> Result:
        """Run code in the session, and answer its calls of host functions until it has ended."""
        cell = {"code": code, "functions": self._functions.served}
        result = await environment.call(CELL, cell, timeout=self._settings.command_timeout)
        while result.request:
            result = await environment.call(CELL, await self._functions.answer(result.request, model))
        return result

    def _observation(self, result: Result) -> str:
        """Write what the model is shown of a cell's result."""
        output, note = result.output, ""
        if result.timed_out or result.restarted:  # The last line says what became of the variables.
            output, _, note = output.rpartition("\n")
        parts = (head_and_tail(output, self._settings.max_output), note)
        return "\n".join(part for part in parts if part.strip()) or "[no output]"


def replies_for_cells(cells: Sequence[str]) -> list[Message]:
    """Write the replies that make the code agent run these cells, a turn for each, and end."""
    if "final_answer(" not in cells[-1]:
        cells = [*cells[:-1], f"{cells[-1]}\nfinal_answer()"]
    return fenced_replies("python", cells)


def _demonstrate(settings: AgentSettings, task: Task, native_tools: bool) -> list[Message]:
    """Write the task's solution as cells: its own Python, or else its tool calls as calls of functions."""
    cells = []
    for name, arguments in kind_of(task).solution(task):
        if offers(task, "python"):
            cells.append(arguments["code"])
        else:
            given = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
            cells.append(f"{python_name(name)}({given})")
    return replies_for_cells(cells) if cells else []


def _idle_keys(settings: AgentSettings) -> dict[str, str]:
    """Return the web settings that have no effect here, each with the function that it needs."""
    readers = {"search_url": "web_search", "search_key_env": "web_search", "fetch_hosts": "fetch_page"}
    given = settings.functions or ()
    return {
        key: f"{function!r} in agent.functions" for key, function in readers.items() if function not in given
    }


CODE = AgentSpec(
    CodeAgent,
    LOOP_KEYS | {"functions", "compact", "compact_after", "search_url", "search_key_env", "fetch_hosts"},
    idle_keys=_idle_keys,
    demonstrate=_demonstrate,
    runs_single_commands=False,
    user_messages_are_output=True,
    unread_turns=turns_without_calls,
    runs_python=True,
    asks_for_thought=lambda settings: settings.system is None or "Thought:" in settings.system,
)
