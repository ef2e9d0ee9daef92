"""The bash agent as TMax ran it: a new bash for each call, and any output can submit."""

import shlex

from shellcamp.agents.bash import called, fenced, uses_tools
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Message, Result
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
_SLIP = "Nothing was run, as that reply held no valid command. Give your THOUGHT. {how} `{submit}` hands in."

_STATE, _STDERR = '"/tmp/.bash-state-$UID"', '"/tmp/.bash-stderr-$UID"'
_RESTORE = f"builtin source {_STATE} 2>/dev/null\n"
# The empty line resets the parser after an unclosed quote.
_SAVE = (
    "\n\n{ __code=$?; { builtin printf 'cd -- %q\\n' \"${PWD-}\"; builtin declare -px; }"
    f' >|{_STATE}; builtin exit "$__code"; }} 2>/dev/null\n'
)
_TAKE_STDERR = f"{{ command -p cat {_STDERR}; command -p rm -f {_STDERR}; }} 2>/dev/null"


class TmaxAgent:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._marker = settings.submit.removeprefix("echo ").strip("'\" ") or settings.submit

    async def run(self, environment: Environment, model: Model) -> str:
        settings, native = self._settings, uses_tools(self._settings, model.native_tools)
        words = {"how": _HOW_TOOLS if native else _HOW_FENCED, "submit": settings.submit}
        system = settings.system
        if system is None:
            system = _SYSTEM.format(**words, seconds=settings.command_timeout)
        messages = [Message(role="system", content=system)] if system else []
        messages.append(Message(role="user", content=environment.instruction))
        slips, first = 0, True
        while slips < settings.max_format_errors:
            reply = await model.reply(messages, environment.tools if native else ())
            messages.append(reply)
            actions = called(reply) if native else fenced(reply)
            for call_id, command in actions:
                text = _SLIP.format(**words)
                if command is not None:
                    result, first = await self._run(environment, command, first), False
                    if self._marker in result.output:
                        return "submitted"
                    text = self._observe(result)
                messages.append(
                    Message(role="tool" if call_id else "user", content=text, tool_call_id=call_id)
                )
            slips = slips + 1 if all(command is None for _, command in actions) else 0
        return "format_errors"

    async def _run(self, environment: Environment, command: str, first: bool) -> Result:
        """The live shell only starts the new ones, so nothing that a command sets can reach it."""
        script = f"{'' if first else _RESTORE}builtin eval -- {shlex.quote(command)} </dev/null{_SAVE}"
        # Piped, since an argument's length is limited. Without a usable /tmp, the two streams mix.
        launch = (
            f"printf %s {shlex.quote(script)} | {{ {{ true >{_STDERR}; }} 2>/dev/null && exec 2>{_STDERR}; "
            'exec -a bash "$BASH" --noprofile --norc; }'
        )
        seconds = self._settings.command_timeout
        result = await environment.call("bash", {"command": launch}, timeout=seconds)
        errors = await environment.call("bash", {"command": _TAKE_STDERR}, timeout=seconds)
        return result.model_copy(update={"output": "\n".join(filter(None, (result.output, errors.output)))})

    def _observe(self, result: Result) -> str:
        text = head_and_tail(result.output.rstrip(), self._settings.max_output) or "(no output)"
        if result.timed_out:
            text += f"\n[killed after {self._settings.command_timeout:g} s]"
        return f"{text}\n\n(exit_code={result.exit_code})"
