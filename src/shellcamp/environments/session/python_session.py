"""One rollout's Python session: runs cells, serves their calls, and outlives its kernels.

It is used through `Environment.call`, so that it may lie on another machine than its agent:

    call(CELL, {"code": ..., "functions": [...]})    run a cell; `functions` are tools that the agent serves
    call(CELL, {"reply": ...})                       answer the `request` of a result, and let the cell go on
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.protocols import Environment, Sandbox
from shellcamp.core.records import Result, Tool, ToolCall
from shellcamp.environments.session import libraries
from shellcamp.environments.session.kernel_client import Broken, Channel, Report
from shellcamp.environments.session.signatures import bind, described, python_name

CELL = "python-session"
"""Not an identifier, so no task has a tool of this name."""
FINAL_ANSWER = Tool(
    name="final_answer", description="End the task.", parameters={"type": "object", "properties": {}}
)
PYTHON = Tool(
    name="python",
    description="Run Python in a session that keeps its variables, and get the output and the value of the "
    "last expression. Attached files lie in the working directory, and read_file(path) reads text, CSV, "
    "JSON, zip, xlsx, docx, pptx and PDF.",
    parameters={
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The Python to run."}},
        "required": ["code"],
    },
)
START_SECONDS = 60
GRACE_SECONDS = 2.0
"""For a cell to heed an interrupt. It gets two."""
_STOP = {"stop": ""}


def task_functions(environment: Environment) -> list[Tool]:
    tools = [tool for tool in environment.tools if tool != PYTHON]
    return tools if any(tool.name == FINAL_ANSWER.name for tool in tools) else [*tools, FINAL_ANSWER]


@dataclass
class _Cell:
    tools: dict[str, Tool]
    agents: dict[str, Tool]
    """The functions that the agent serves."""
    timeout: float | None
    deadline: float | None = None
    paused_at: float = 0
    finished: bool = False

    @property
    def overdue(self) -> bool:
        return self.deadline is not None and self.deadline <= _now()


def _now() -> float:
    return asyncio.get_running_loop().time()


class Session:
    def __init__(
        self,
        environment: Environment,
        place: Callable[[], Awaitable[tuple[Sandbox, str | None]]],
        *,
        shell: bool = True,
    ) -> None:
        """`place` gives a started sandbox, and the user to run as. `shell`: a tool named bash is one."""
        self._environment, self._place, self._shell = environment, place, shell
        self._channel: Channel | None = None
        self._paused: _Cell | None = None
        self._defined: dict[str, Tool] = {}
        self._lock = asyncio.Lock()
        self.used = False

    async def call(self, tool: str, arguments: Mapping[str, Any], timeout: float | None) -> Result:
        """`tool` is CELL, or PYTHON's name for a cell with only the task's functions."""
        async with self._lock:
            try:
                if tool == CELL and self._paused and "reply" in arguments:
                    return await self._resume(self._paused, arguments)
                if not isinstance(code := arguments.get("code"), str):
                    return Result(output="python(code) needs its code as a string.", exit_code=2)
                tools = task_functions(self._environment)
                theirs = map(Tool.model_validate, arguments.get("functions", ()) if tool == CELL else ())
                named = ({python_name(each.name): each for each in group} for group in (tools, theirs))
                return await self._begin(code, _Cell(next(named), next(named), timeout))
            except (Exception, asyncio.CancelledError):
                await self.drop()
                raise

    async def drop(self) -> str:
        """End the kernel, and return its last output. Earlier cells' programs live on."""
        channel, self._channel, self._paused, self._defined = self._channel, None, None, {}
        if channel is None:
            return ""
        await channel.kill()
        return channel.process.take_output()

    async def _start(self) -> Channel:
        self._channel = channel = await Channel.open(*await self._place())
        try:
            if await channel.receive(_now() + START_SECONDS) is None:
                raise Broken("Python did not start") if self.used else SandboxError("python3 did not start")
        except Broken as error:
            if self.used:  # It ran before, so the agent has broken it.
                raise
            raise InputError(
                "the Python session needs python3 (3.8 or later) on the image's PATH; add it to the image, "
                f"or use --agent bash ({error}: {channel.process.take_output().strip()[-300:]})"
            ) from None
        self.used = True
        return channel

    async def _begin(self, code: str, cell: _Cell) -> Result:
        if self._paused and self._channel:  # Its agent was stopped in the middle of a call.
            self._paused.deadline = _now()
            await self._resume(self._paused, {"reply": _STOP})
        try:
            channel = self._channel or await self._start()
        except Broken as error:
            return await self._lost(cell, str(error))
        offered = cell.agents | cell.tools
        new = {name: described(tool) for name, tool in offered.items() if self._defined.get(name) != tool}
        self._defined |= offered
        cell.deadline = cell.timeout and _now() + cell.timeout
        # A task's own final_answer may take a list or a number, which must stay one.
        wanted = cell.tools[FINAL_ANSWER.name].parameters.get("properties", {}).values()
        as_text = all(isinstance(each, dict) and each.get("type") == "string" for each in wanted)
        channel.send({"code": code, "functions": new, "answer_as_text": as_text})
        return await self._follow(channel, cell)

    async def _resume(self, cell: _Cell, arguments: Mapping[str, Any]) -> Result:
        assert self._channel
        self._paused = None
        if cell.deadline and arguments.get("untimed"):
            cell.deadline += _now() - cell.paused_at
        self._channel.send(_STOP if cell.overdue else arguments["reply"])
        return await self._follow(self._channel, cell)

    async def _follow(self, channel: Channel, cell: _Cell) -> Result:
        try:
            while report := await channel.receive(cell.deadline):
                if report.kind == "done":
                    return self._ended(channel, cell, report)
                order = await self._serve(cell, report)
                if isinstance(order, ToolCall):
                    self._paused, cell.paused_at = cell, _now()
                    return Result(output="", request=order)
                channel.send({"stop": order.get("error", "")} if cell.overdue else order)
        except Broken as error:
            return await self._lost(cell, str(error))
        return await self._interrupt(channel, cell)

    async def _serve(self, cell: _Cell, report: Report) -> Mapping[str, Any] | ToolCall:
        if cell.finished:
            return _STOP
        if report.kind == "load":
            return await libraries.order_for(report.name)
        if (tool := cell.tools.get(report.name) or cell.agents.get(report.name)) is None:
            return {"error": f"there is no function {report.name[:80]!r}"}
        if tool is FINAL_ANSWER:
            cell.finished = True
            return _STOP
        try:
            arguments = bind(tool, report.args, report.kwargs)
        except TypeError as error:
            return {"error": str(error), "misfit": True}
        if report.name not in cell.tools:
            return ToolCall(id="", name=tool.name, arguments=arguments)
        # It has a time limit of its own. The cell's would cut it off halfway through its work.
        result = await self._environment.call(tool.name, arguments, timeout=cell.timeout)
        is_shell = self._shell and tool.name == "bash"
        if result.finished:
            cell.finished = True
            return _STOP
        if result.exit_code or result.timed_out:
            ending = "\n[timed out]" if result.timed_out else f"\n[exit {result.exit_code}]" * is_shell
            return {"error": (result.output.rstrip() + ending).strip()}
        cell.finished = tool.name == FINAL_ANSWER.name
        return _STOP if cell.finished else {"text" if is_shell else "json": result.output}

    async def _interrupt(self, channel: Channel, cell: _Cell) -> Result:
        late = f"timed out after {cell.timeout or 0:g} s"
        try:
            for children in (False, True):
                await channel.interrupt(children=children)
                deadline = _now() + GRACE_SECONDS
                while report := await channel.receive(deadline):
                    if report.kind == "done":
                        result = self._ended(channel, cell, report)
                        output = _lines(result.output, f"[{late}; variables are kept]")
                        return Result(output=output, exit_code=124, timed_out=True, finished=cell.finished)
                    channel.send(_STOP)
        except Broken:
            pass
        return (await self._lost(cell, late)).model_copy(update={"exit_code": 124, "timed_out": True})

    def _ended(self, channel: Channel, cell: _Cell, report: Report) -> Result:
        if cell.finished:
            return Result(output=channel.process.take_output(), finished=True)
        return Result(
            output=_lines(channel.process.take_output(), report.shown), exit_code=int(report.failed)
        )

    async def _lost(self, cell: _Cell, why: str) -> Result:
        channel = self._channel
        output = _lines(await self.drop(), f"[{why}; the session restarts, and its variables are lost]")
        if channel:  # There may be no next cell to find that out.
            await channel.check_sandbox()
        return Result(output=output, exit_code=1, restarted=True, finished=cell.finished)


def _lines(*parts: str) -> str:
    return "\n".join(filter(None, (part.rstrip("\n") for part in parts)))
