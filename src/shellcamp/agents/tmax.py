"""The bash agent as TMax ran it: a new bash for each call, and any output can submit.

TMax is a published project that trained Qwen3.5 models on terminal tasks with RL. The working directory and
the exported variables pass from one bash to the next through a file in /tmp. A command's stderr is collected
in another file, and shown after its stdout.
"""

import shlex

from shellcamp.agents.shell import SHELL_KEYS, ShellAgent, ShellRules, demonstrate_commands
from shellcamp.agents.spec import AgentSpec, Defaults, turns_without_calls
from shellcamp.core.protocols import Environment
from shellcamp.core.records import Result
from shellcamp.core.text import head_and_tail
from shellcamp.recipe import AgentSettings

_SYSTEM = """You get work done on a Linux machine through its shell, a step at a time, with nobody to ask.

Open each reply with a THOUGHT section that says what you will do next and why. {how}

Each command gets a new bash, which inherits the working directory and the exported variables and \
nothing else. It cannot read input, and it is killed after {seconds:g} seconds. You then see what it \
printed, cut in the middle if that is long, and its exit code.

Look around before you change anything, and check your result. Once you are sure of it, run `{submit}` \
by itself. That hands in the machine as it stands, and no step follows."""
_HOW_TOOLS = "Then call the bash tool, once."
_HOW_FENCED = "Then write one ```bash code block, which is run."
_FORMAT_ERROR = (
    "Nothing was run, as that reply held no valid command. Give your THOUGHT. {how} `{submit}` hands in."
)

_STATE, _STDERR = '"/tmp/.bash-state-$UID"', '"/tmp/.bash-stderr-$UID"'
_RESTORE = f"builtin source {_STATE} 2>/dev/null\n"
# The empty line resets the parser after an unclosed quote.
_SAVE = (
    "\n\n{ __code=$?; { builtin printf 'cd -- %q\\n' \"${PWD-}\"; builtin declare -px; }"
    f' >|{_STATE}; builtin exit "$__code"; }} 2>/dev/null\n'
)
_TAKE_STDERR = f"{{ command -p cat {_STDERR}; command -p rm -f {_STDERR}; }} 2>/dev/null"


class _TmaxRules(ShellRules):
    """The `ShellRules` of the tmax agent."""

    def __init__(self, settings: AgentSettings, environment: Environment, *, native: bool) -> None:
        super().__init__(settings, environment, native=native)
        self._how = _HOW_TOOLS if native else _HOW_FENCED
        self._marker = settings.submit.removeprefix("echo ").strip("'\" ") or settings.submit
        """The text that submits when it appears in any output."""
        self._has_state = False

    def system_prompt(self) -> str:
        settings = self.settings
        return _SYSTEM.format(how=self._how, submit=settings.submit, seconds=settings.command_timeout)

    def format_error(self) -> str:
        return _FORMAT_ERROR.format(how=self._how, submit=self.settings.submit)

    async def execute(self, command: str) -> str | None:
        result = await self._run(command)
        return None if self._marker in result.output else self._observe(result)

    async def _run(self, command: str) -> Result:
        """Run a command in a new bash.

        The live shell only starts the new ones, so nothing that a command sets can reach it.
        """
        restore = _RESTORE if self._has_state else ""
        self._has_state = True
        script = f"{restore}builtin eval -- {shlex.quote(command)} </dev/null{_SAVE}"
        # The script is piped, since an argument's length is limited. Without a usable /tmp, the streams mix.
        launch = (
            f"printf %s {shlex.quote(script)} | {{ {{ true >{_STDERR}; }} 2>/dev/null && exec 2>{_STDERR}; "
            'exec -a bash "$BASH" --noprofile --norc; }'
        )
        seconds = self.settings.command_timeout
        result = await self.environment.call("bash", {"command": launch}, timeout=seconds)
        errors = await self.environment.call("bash", {"command": _TAKE_STDERR}, timeout=seconds)
        output = "\n".join(text for text in (result.output, errors.output) if text)
        return result.model_copy(update={"output": output})

    def _observe(self, result: Result) -> str:
        """Write what the model is shown of a command's result."""
        text = head_and_tail(result.output.rstrip(), self.settings.max_output) or "(no output)"
        if result.timed_out:
            text += f"\n[killed after {self.settings.command_timeout:g} s]"
        return f"{text}\n\n(exit_code={result.exit_code})"


class TmaxAgent(ShellAgent):
    """The shell agent that runs each command in a new bash.

    It submits as soon as any output holds the text that the command in `agent.submit` prints.
    """

    rules = _TmaxRules


TMAX = AgentSpec(
    TmaxAgent,
    SHELL_KEYS,
    needs="shell",
    demonstrate=demonstrate_commands,
    hands_in_answers=False,
    user_messages_are_output=True,
    unread_turns=turns_without_calls,
    defaults=Defaults(
        agent={
            "submit": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
            "max_turns": 64,
            "max_tokens": 65536,
            "max_format_errors": 1,
            "max_output": 10_000,
            "command_timeout": 120.0,
        },
        sampling={"temperature": 1.0, "top_p": 1.0, "max_tokens": 16384},
        eval_agent={"max_format_errors": 64},
        eval_sampling={"temperature": 0.7, "top_p": 0.95},
        model={"keep_thinking": True},
        rl={"unsubmitted": "zero", "min_agent_seconds": 86400.0, "min_verifier_seconds": 600.0},
    ),
)
