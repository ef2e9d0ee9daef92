"""A program outside in the agent's place. Its calls are recorded as a model's turns."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from shellcamp.agents.tools import ends_the_task, observation
from shellcamp.core.errors import LimitReached
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Message, Result, Tool, ToolCall, Turn
from shellcamp.models.recorder import ModelRequest
from shellcamp.recipe import AgentSettings

_OVER = Result(output="The task is over: it was handed in, or a limit was reached.", exit_code=1)
_HANDED_IN = Result(output="Handed in. If the task has another step, reading the task now gives it.")


class ExternalClientAgent:
    """The Agent and the Responder of one rollout. To its client it looks like the environment."""

    native_tools = True

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self.instruction, self.tools = "", list[Tool]()
        self.ready, self.used = asyncio.Event(), False
        self._calls: asyncio.Queue[tuple[ToolCall, asyncio.Future[Result]] | None] = asyncio.Queue()
        self._over: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._reply = Message(role="assistant")
        self._count = 0

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """The rollout does the work, so that its limits hold."""
        self.used, self._count = True, self._count + 1
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._calls.put_nowait(
            (ToolCall(id=f"call_{self._count}", name=tool, arguments=dict(arguments)), answer)
        )
        await asyncio.wait([answer, self._over], return_when=asyncio.FIRST_COMPLETED)
        return (answer if answer.done() else self._over).result()

    def leave(self) -> None:
        self._calls.put_nowait(None)

    def close(self) -> None:
        """For when the rollout has ended."""
        self._over.set_result(_OVER)

    async def respond(self, request: ModelRequest) -> Turn:
        return Turn(reply=self._reply)

    async def run(self, environment: Environment, model: Model) -> str:
        tools = environment.tools
        read = _added("read_task", "Read what you are asked to do. Call this first.", tools)
        finish = _added("finish_task", "Hand your work in, to be graded.", tools)
        self.instruction, self.tools = environment.instruction, [read, *tools, finish]
        self.ready.set()
        messages = [Message(role="user", content=environment.instruction)]

        async def record(*calls: ToolCall) -> None:
            self._reply = Message(role="assistant", content="" if calls else "Done.", tool_calls=calls)
            messages.append(await model.reply(messages, tools))

        while asked := await self._calls.get():
            call, answer = asked
            assert isinstance(call.arguments, dict)
            if call.name == read.name:
                answer.set_result(Result(output=environment.instruction))
                continue
            if call.name == finish.name:
                answer.set_result(_HANDED_IN)
                break
            await record(call)
            result = await environment.call(call.name, call.arguments, timeout=self._settings.command_timeout)
            answer.set_result(result)
            if ends_the_task(call.name, result):
                return "submitted"
            text = observation(result, self._settings)
            messages.append(Message(role="tool", content=text, tool_call_id=call.id))
        else:
            self.leave()  # For the steps that are left.
        with suppress(LimitReached):  # A turn holds the results before it, so the last needs one more.
            await record()
        return "submitted" if asked else "client_left"


def _added(name: str, description: str, tools: Sequence[Tool]) -> Tool:
    while any(tool.name == name for tool in tools):
        name += "_"
    return Tool(name=name, description=description, parameters={"type": "object", "properties": {}})
