"""The loop of the shell agents: a reply gives a command, and gets its output, until the model submits.

The two shell agents, `bash` and `tmax`, differ only in their prompts, in how they run a command, and in what
submits. Each says that in a subclass of `ShellRules`. Throughout, `native` means that the model gives
commands as tool calls, and not as code blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from shellcamp.agents.fences import SHELL, fenced_replies, only_block
from shellcamp.agents.history import Compaction, History
from shellcamp.agents.spec import LOOP_KEYS
from shellcamp.agents.tools import uses_tools
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import FINAL_ANSWER, Message, ToolCall
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.recipe import AgentSettings

SHELL_KEYS = LOOP_KEYS | {"format", "submit", "compact"}
"""The keys of `[agent]` that a shell agent reads."""
_ASK_SUMMARY = (
    "This conversation is about to be replaced by your summary of it. Give no command now. Say what you have "
    "done and found, with the exact paths and values that you still need, and what is left to do."
)
_GO_ON = "You have already begun, and the files and the shell are as you left them. Your summary so far:"


class ShellRules(ABC):
    """What is particular to one shell agent. An instance serves one instruction."""

    def __init__(self, settings: AgentSettings, environment: Environment, *, native: bool) -> None:
        """With `native`, the model gives commands as tool calls, and otherwise as code blocks."""
        self.settings = settings
        self.environment = environment
        self.native = native

    @abstractmethod
    def system_prompt(self) -> str:
        """Return the prompt that is used unless `agent.system` is set."""

    @abstractmethod
    def format_error(self) -> str:
        """Return what the model is told after a reply without a valid command."""

    @abstractmethod
    async def execute(self, command: str) -> str | None:
        """Run a command, and return what the model is shown. Return None if the command submitted."""


class ShellAction(NamedTuple):
    """One command that a reply asks for."""

    call_id: str | None
    """The tool call that the output answers, or None for a code block."""
    command: str | None
    """The command, or None if the call or the block is malformed."""


class ShellAgent:
    """An `Agent` whose only tool is a shell. A subclass names its `rules`."""

    rules: ClassVar[type[ShellRules]]

    def __init__(self, settings: AgentSettings, on_command: Callable[[str], None] = lambda _: None) -> None:
        """`on_command` is given each command as the model wrote it, just before it runs."""
        self._settings = settings
        self._on_command = on_command

    async def run(self, environment: Environment, model: Model) -> str:
        settings = self._settings
        native = uses_tools(settings, model.native_tools)
        rules = self.rules(settings, environment, native=native)
        # An answer is handed in with the command that submits, so the model is not shown that tool.
        tools = [tool for tool in environment.tools if tool.name != FINAL_ANSWER.name] if native else []
        system = rules.system_prompt() if settings.system is None else settings.system
        compaction = Compaction(_ASK_SUMMARY, _GO_ON, when_full=settings.compact)
        history = History(model, system, environment.instruction, tools, compaction)
        format_errors = 0
        while format_errors < settings.max_format_errors:
            actions = actions_in(await history.next_reply(), native=native)
            for call_id, command in actions:
                if command is not None:
                    self._on_command(command)
                text = rules.format_error() if command is None else await rules.execute(command)
                if text is None:
                    return "submitted"
                history.add(Message(role="tool" if call_id else "user", content=text, tool_call_id=call_id))
            all_malformed = all(action.command is None for action in actions)
            format_errors = format_errors + 1 if all_malformed else 0
        return "format_errors"


def actions_in(reply: Message, *, native: bool) -> list[ShellAction]:
    """Read the commands in a reply's calls or in its block. A reply with none is one malformed action."""
    if not native:
        return [ShellAction(None, only_block(reply.content, SHELL))]
    actions = []
    for call in reply.tool_calls:
        command = call.arguments.get("command") if isinstance(call.arguments, dict) else None
        is_valid = call.name == "bash" and isinstance(command, str)
        actions.append(ShellAction(call.id, command if is_valid else None))
    return actions or [ShellAction(None, None)]


def demonstrate_commands(settings: AgentSettings, task: Task, native_tools: bool) -> list[Message]:
    """Write the replies that make a shell agent run the task's solution, a turn at a time, and submit."""
    commands = [arguments["command"] for _, arguments in kind_of(task).solution(task)]
    if not commands:
        return []
    commands[-1] += f"\n{settings.submit}"
    if not settings.submit_on_failure:
        # This reply is used only if the solution fails on purpose, as diff does.
        commands.append(settings.submit)
    if uses_tools(settings, native_tools):
        calls = [ToolCall(id="call_0", name="bash", arguments={"command": text}) for text in commands]
        return [Message(role="assistant", tool_calls=(call,)) for call in calls]
    return fenced_replies("bash", commands)
