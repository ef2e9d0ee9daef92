"""Terminus-2, an agent that types into a tmux terminal and reads its screen.

It belongs to Harbor, another framework for running agents on tasks, and runs in a worker process that has
Harbor installed. Whenever it wants a command run or a reply from the model, the worker returns a request, and
this module sends the answer with its next call. So the rollout's own sandbox and model do all the work.
"""

import asyncio
import logging
import os
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import PositiveInt, ValidationError

from shellcamp.agents import tmux
from shellcamp.agents.spec import AgentSpec
from shellcamp.core import clock
from shellcamp.core.errors import InputError, LimitReached, SetupError, suggest
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Message, Rollout
from shellcamp.core.text import head_and_tail
from shellcamp.core.validation import invalid_values
from shellcamp.environments.terminal.environment import BASH, TerminalEnvironment, local_terminal
from shellcamp.formats.terminus_replies import PARSE_ERROR
from shellcamp.models.recorder import RecordingModel
from shellcamp.models.wire import encodable
from shellcamp.recipe import AgentSettings
from shellcamp.recipe.section import AnyCase, Count, Section
from shellcamp.sandbox.harbor import worker

logger = logging.getLogger(__name__)
_SETUP_SECONDS = 360
_READING_COMMANDS = ("tmux capture-pane", "tmux has-session")
"""The commands with which Terminus-2 only looks at its terminal."""
_MOST_OVERFLOWS = 3
"""The agent is stopped once this many requests for an action in a row have found the context full."""
_SMALL_CONTEXT = 32_000
"""A context of fewer tokens than this gets a lower threshold for summarising.

With Harbor's default of 8,000 tokens, Terminus-2 would summarise at every turn.
"""


class _Options(Section):
    """The keys of `agent.options`: the options of Terminus-2 that are not about reaching a model.

    One that is not given keeps Harbor's default.
    """

    parser_name: Annotated[Literal["json", "xml"], AnyCase] | None = None
    enable_summarize: bool | None = None
    proactive_summarization_threshold: Count | None = None
    interleaved_thinking: bool | None = None
    tmux_pane_width: PositiveInt | None = None
    tmux_pane_height: PositiveInt | None = None


class TerminusAgent:
    """An `Agent` that runs Terminus-2 on a terminal task."""

    def __init__(self, settings: AgentSettings) -> None:
        self._seconds = settings.command_timeout
        try:
            self._options = _Options.model_validate(settings.options).model_dump(exclude_none=True)
        except ValidationError as error:
            invalid = invalid_values(error)[0]
            hint = f"; {suggest(invalid.key, _Options.model_fields)}" if invalid.is_unknown else ""
            in_recipe = replace(invalid, key=f"agent.options.{invalid.key}")
            raise InputError(in_recipe.message() + hint) from error
        worker.find_python()

    async def run(self, environment: Environment, model: Model) -> str:
        terminal = local_terminal(environment)
        if not (terminal and isinstance(model, RecordingModel)):
            raise InputError("terminus-2 needs a terminal task that this machine runs, so not [ray]")
        options = self._options
        if model.context and model.context < _SMALL_CONTEXT:
            options = {"proactive_summarization_threshold": model.context // 4} | options
        session = _TerminusSession(environment, terminal, model, options, self._seconds)
        try:
            try:
                with clock.stopped():  # As in Harbor, set-up has its own time.
                    await session.set_up()
            except SetupError as error:
                if not model.turns:
                    raise
                # The terminal worked for an earlier instruction, so the agent may have broken it, and is
                # graded.
                return _crashed(error)
            return await session.play()
        finally:
            session.close()


def _unparsed_turns(rollout: Rollout) -> set[int]:
    """Return the turns that Terminus-2 answered with its complaint about a reply that it cannot parse."""
    return {
        index - 1
        for index, turn in enumerate(rollout.turns)
        if index and turn.messages and turn.messages[-1].content.startswith(PARSE_ERROR)
    }


TERMINUS = AgentSpec(
    TerminusAgent,
    frozenset({"options", "command_timeout"}),
    needs="sandbox",
    hands_in_answers=False,
    runs_single_commands=False,
    unread_turns=_unparsed_turns,
)


def _crashed(reason: object) -> str:
    """Warn that Terminus-2 ended early, and return the stop reason for that."""
    logger.warning("Terminus-2 stopped early: %s", head_and_tail(str(reason), 300))
    return "crashed"


class _TerminusSession:
    """Terminus-2's work on one instruction.

    Faults of the model or the sandbox are raised on this side, so Terminus-2 cannot swallow them.
    """

    def __init__(
        self,
        environment: Environment,
        terminal: TerminalEnvironment,
        model: RecordingModel,
        options: dict[str, Any],
        seconds: float,
    ) -> None:
        self._environment = environment
        self._model = model
        self._options = options
        self._seconds = seconds
        self._sandbox = terminal.sandbox
        self._phase = terminal.step.agent
        self._user = self._phase.user
        self._worker = worker.shared()
        self._name = os.urandom(8).hex()
        self._replies: dict[tuple[str, ...], Message] = {}
        """Each sampled reply, by the texts of the conversation that ends with it."""
        self._overflows = 0
        self._terminal_is_open = True

    async def _step(self, **answer: Any) -> Any:
        """Send Terminus-2 the answer to its last request, and return its next request."""
        return await self._worker.call("terminus.step", name=self._name, answer=answer)

    async def set_up(self) -> None:
        """Start Terminus-2, and run its commands until its terminal is ready."""
        offline = self._phase.network.mode == "no-network"
        if not await tmux.provide(self._sandbox) and offline and not self._model.turns:
            raise InputError(
                "terminus-2 needs tmux, and the task has no network to install it; "
                "add it to the image, or install it on this machine"
            )
        # The previous instruction's tmux session is renamed and not killed, so that its programs keep
        # running.
        if self._model.turns:
            await self._sandbox.exec(
                f"{tmux.ON_PATH}tmux rename-session -t =terminus-2 {self._name}", timeout=60, user=self._user
            )
        try:
            async with asyncio.timeout(_SETUP_SECONDS):
                request = await self._worker.call(
                    "terminus.begin",
                    name=self._name,
                    folder=self._worker.folder / self._name,
                    instruction=self._environment.instruction,
                    context=self._model.context,
                    output=self._model.sampling.max_tokens,
                    options=self._options,
                )
                while request["kind"] == "exec":
                    user = "0" if request["root"] else self._user
                    result = await self._sandbox.exec(
                        tmux.ON_PATH + request["command"], timeout=request["seconds"], user=user
                    )
                    request = await self._step(output=result.output, code=result.exit_code)
        except TimeoutError:
            request = {"kind": "crash", "reason": f"not ready after {_SETUP_SECONDS} s"}
        if request["kind"] != "ready":
            raise SetupError(f"Terminus-2 could not set up its terminal: {request['reason']}")

    async def play(self) -> str:
        """Answer the requests of Terminus-2 until it ends, and return the stop reason."""
        request = await self._step()
        while request["kind"] in ("exec", "model"):
            if request["kind"] == "exec":
                request = await self._step(**await self._exec(request["command"]))
            else:
                request = await self._step(**await self._reply(request["messages"], request["aside"]))
        if not self._model.turns:  # The model has done nothing that could be to blame.
            raise SetupError(f"Terminus-2 did not begin: {request.get('reason', 'its terminal closed')}")
        if request["kind"] == "crash":
            return _crashed(request["reason"])
        if request["kind"] == "full":
            return "context"
        return "submitted" if self._terminal_is_open else "exited"

    async def _exec(self, command: str) -> dict[str, Any]:
        """Run one of Terminus-2's tmux commands, and return the answer for it."""
        if command.startswith(_READING_COMMANDS):
            result = await self._sandbox.exec(tmux.ON_PATH + command, timeout=self._seconds, user=self._user)
            self._terminal_is_open = result.exit_code == 0
        else:  # Keystrokes are the agent's actions, and the environment must know of them.
            arguments = {"command": f"({tmux.ON_PATH}{command})"}
            result = await self._environment.call(BASH.name, arguments, timeout=self._seconds)
        return {"output": result.output, "code": result.exit_code}

    async def _reply(self, history: list[dict[str, str]], aside: bool) -> dict[str, Any]:
        """Ask the model, and return the answer for Terminus-2: the reply, or that the context is full.

        `history` is the conversation, as dictionaries with a `role` and a `content`. `aside` says that
        Terminus-2 asks for text, such as a summary, and not for its next action.
        """
        # Terminus-2's complaints quote the model's JSON, which may spell half of a surrogate pair.
        texts = tuple(encodable(wire["content"]) for wire in history)
        messages = []
        for index, wire in enumerate(history):
            fields = wire | {"content": texts[index], "reasoning": wire.get("reasoning_content", "")}
            messages.append(self._replies.get(texts[: index + 1]) or Message.model_validate(fields))
        try:
            reply = await self._model.reply(messages, aside=aside)
        except LimitReached as limit:
            if not aside:
                self._overflows += 1
            if limit.stop != "context" or self._overflows >= _MOST_OVERFLOWS:
                raise
            return {"full": True}
        if not aside:
            self._overflows = 0
        turn = self._model.turns[-1]
        # Terminus-2 sends a reply back without its reasoning. The whole reply is kept and put back into later
        # requests, so that the recorder recognises the turn.
        if turn.sampled_ids:
            self._replies[(*texts, reply.content)] = reply
        return {"content": reply.content, "reasoning": reply.reasoning, "truncated": turn.truncated}

    def close(self) -> None:
        """Have the worker drop this session, without waiting for that."""
        self._worker.submit("terminus.end", name=self._name)
