"""Harbor's Terminus-2. It runs in Harbor's process, and this side serves its model and its terminal."""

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
from shellcamp.core.records import Message
from shellcamp.core.text import head_and_tail
from shellcamp.core.validation import invalid_values
from shellcamp.environments.terminal.environment import BASH, TerminalEnvironment, local_terminal
from shellcamp.models.recorder import RecordingModel
from shellcamp.models.wire import encodable
from shellcamp.recipe import AgentSettings
from shellcamp.recipe.section import AnyCase, Count, Section
from shellcamp.sandbox.harbor import worker

logger = logging.getLogger(__name__)
_SETUP_SECONDS = 360
_LOOKS = ("tmux capture-pane", "tmux has-session")
_MOST_OVERFLOWS = 3


class _Options(Section):
    """Those of Terminus-2 that are not about reaching a model. What is not given keeps Harbor's default."""

    parser_name: Annotated[Literal["json", "xml"], AnyCase] | None = None
    enable_summarize: bool | None = None
    proactive_summarization_threshold: Count | None = None
    interleaved_thinking: bool | None = None
    tmux_pane_width: PositiveInt | None = None
    tmux_pane_height: PositiveInt | None = None


class TerminusAgent:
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
        if model.context and model.context < 32_000:  # Harbor's 8,000 would have it summarise at every turn.
            options = {"proactive_summarization_threshold": model.context // 4} | options
        session = _Session(environment, terminal, model, options, self._seconds)
        try:
            try:
                with clock.stopped():  # As in Harbor, set-up has its own time.
                    await session.set_up()
            except SetupError as error:
                if not model.turns:
                    raise
                return _crashed(error)  # The terminal worked before the agent's earlier steps.
            return await session.play()
        finally:
            session.close()


TERMINUS = AgentSpec(
    TerminusAgent,
    frozenset({"options", "command_timeout"}),
    needs="sandbox",
    hands_in_answers=False,
    runs_single_commands=False,
)


def _crashed(reason: object) -> str:
    logger.warning("Terminus-2 stopped early: %s", head_and_tail(str(reason), 300))
    return "crashed"


class _Session:
    """One instruction. Faults of the model or the sandbox are raised here, unseen by Terminus-2."""

    def __init__(
        self,
        environment: Environment,
        terminal: TerminalEnvironment,
        model: RecordingModel,
        options: dict[str, Any],
        seconds: float,
    ) -> None:
        self._environment, self._model, self._options, self._seconds = environment, model, options, seconds
        self._sandbox, self._phase = terminal.sandbox, terminal.step.agent
        self._user = self._phase.user
        self._worker, self._name = worker.shared(), os.urandom(8).hex()
        self._replies: dict[tuple[str, ...], Message] = {}
        self._overflows, self._alive = 0, True

    async def _step(self, **answer: Any) -> Any:
        return await self._worker.call("terminus.step", name=self._name, answer=answer)

    async def set_up(self) -> None:
        offline = self._phase.network.mode == "no-network"
        if not await tmux.provide(self._sandbox) and offline and not self._model.turns:
            raise InputError(
                "terminus-2 needs tmux, and the task has no network to install it; "
                "add it to the image, or install it on this machine"
            )
        if self._model.turns:  # What runs in the last step's terminal lives on.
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
        return "context" if request["kind"] == "full" else "submitted" if self._alive else "exited"

    async def _exec(self, command: str) -> dict[str, Any]:
        if command.startswith(_LOOKS):
            result = await self._sandbox.exec(tmux.ON_PATH + command, timeout=self._seconds, user=self._user)
            self._alive = not result.exit_code
        else:  # Keystrokes are the agent's actions, and the environment must know of them.
            arguments = {"command": f"({tmux.ON_PATH}{command})"}
            result = await self._environment.call(BASH.name, arguments, timeout=self._seconds)
        return {"output": result.output, "code": result.exit_code}

    async def _reply(self, history: list[dict[str, str]], aside: bool) -> dict[str, Any]:
        # Its complaints quote the model's JSON.
        history = [each | {"content": encodable(each["content"])} for each in history]
        texts = tuple(each["content"] for each in history)
        messages = [
            self._replies.get(texts[: index + 1]) or Message.model_validate(_renamed(each))
            for index, each in enumerate(history)
        ]
        try:
            reply = await self._model.reply(messages, aside=aside)
        except LimitReached as limit:
            self._overflows += not aside
            if limit.stop != "context" or self._overflows >= _MOST_OVERFLOWS:
                raise
            return {"full": True}
        turn = self._model.turns[-1]
        self._overflows *= aside
        # Terminus-2 sends back only the text, by which a reply with reasoning would not be known again.
        if turn.sampled_ids:
            self._replies[(*texts, reply.content)] = reply
        return {"content": reply.content, "reasoning": reply.reasoning, "truncated": turn.truncated}

    def close(self) -> None:
        self._worker.submit("terminus.end", name=self._name)


def _renamed(message: dict[str, str]) -> dict[str, str]:
    return message | {"reasoning": message.get("reasoning_content", "")}
