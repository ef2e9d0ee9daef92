"""Let a client outside shellcamp act in the agent's place, such as one of the Model Context Protocol (MCP).

The client's calls go into a queue, from which an ordinary rollout takes them. So the rollout's limits hold,
and each call is recorded as if a model had made it.
"""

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
    """Both the `Agent` and the `Responder` of one rollout. To its client it looks like the environment.

    The client gets the task's tools, and two more: one to read the task, and one to hand it in.
    """

    native_tools = True

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self.instruction = ""
        self.tools: list[Tool] = []
        self.ready = asyncio.Event()
        """Set once the rollout has started, and `instruction` and `tools` are known."""
        self.used = False
        """Whether the client has made any call."""
        self._calls: asyncio.Queue[tuple[ToolCall, asyncio.Future[Result]] | None] = asyncio.Queue()
        """Each call with the future for its result. None means that the client has left."""
        self._over: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._reply = Message(role="assistant")
        self._count = 0

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """Have the rollout use a tool for the client. The agent's own time limit holds, and not `timeout`."""
        self.used = True
        self._count += 1
        call = ToolCall(id=f"call_{self._count}", name=tool, arguments=dict(arguments))
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._calls.put_nowait((call, answer))
        await asyncio.wait([answer, self._over], return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else self._over.result()

    def leave(self) -> None:
        """Note that the client has gone, so that the rollout stops and is graded."""
        self._calls.put_nowait(None)

    def close(self) -> None:
        """Note that the rollout has ended, so that every call from now on is told that the task is over."""
        self._over.set_result(_OVER)

    async def respond(self, request: ModelRequest) -> Turn:
        return Turn(reply=self._reply)

    async def run(self, environment: Environment, model: Model) -> str:
        tools = environment.tools
        read = _extra_tool("read_task", "Read what you are asked to do. Call this first.", tools)
        finish = _extra_tool("finish_task", "Hand your work in, to be graded.", tools)
        self.instruction = environment.instruction
        self.tools = [read, *tools, finish]
        self.ready.set()
        messages = [Message(role="user", content=environment.instruction)]

        async def record(*calls: ToolCall) -> None:
            """Record a turn with these calls. The model gets its reply from `respond`."""
            self._reply = Message(role="assistant", content="" if calls else "Done.", tool_calls=calls)
            messages.append(await model.reply(messages, tools))

        while True:
            queued = await self._calls.get()
            if queued is None:
                # The notice is queued again, so that the task's later instructions end at once too.
                self.leave()
                stop = "client_left"
                break
            call, answer = queued
            assert isinstance(call.arguments, dict)
            if call.name == read.name:
                answer.set_result(Result(output=environment.instruction))
                continue
            if call.name == finish.name:
                answer.set_result(_HANDED_IN)
                stop = "submitted"
                break
            await record(call)
            result = await environment.call(call.name, call.arguments, timeout=self._settings.command_timeout)
            answer.set_result(result)
            if ends_the_task(call.name, result):
                return "submitted"
            text = observation(result, self._settings)
            messages.append(Message(role="tool", content=text, tool_call_id=call.id))
        # A tool's result is stored with the next turn, so one more turn is recorded to keep the last result.
        with suppress(LimitReached):
            await record()
        return stop


def _extra_tool(name: str, description: str, tools: Sequence[Tool]) -> Tool:
    """Make a tool without arguments, whose name is lengthened until none of `tools` has it."""
    while any(tool.name == name for tool in tools):
        name += "_"
    return Tool(name=name, description=description, parameters={"type": "object", "properties": {}})
