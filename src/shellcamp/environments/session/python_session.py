"""One rollout's Python session. It runs cells, serves their function calls, and restarts a lost kernel.

A cell is a piece of Python, as in a notebook. The kernel is the process in the sandbox that runs the cells
and keeps their variables. The session is used through `Environment.call`, so that it may be on another
machine than its agent:

    call(CELL, {"code": ..., "functions": [...]})    run a cell; `functions` are tools that the agent serves
    call(CELL, {"reply": ...})                       answer the `request` of a result, and let the cell go on

When a cell calls one of the task's tools, the session calls the environment. When it calls one of the agent's
functions, the cell is paused, and the call goes back to the agent as the result's `request`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.protocols import Environment, Sandbox
from shellcamp.core.records import Result, Tool, ToolCall
from shellcamp.environments.session.kernel_client import KernelClient, KernelLost, KernelMessage, code_to_load
from shellcamp.environments.session.signatures import bind, described, python_name

CELL = "python-session"
"""The tool name under which the code agent runs cells. It is no identifier, so no task's tool has it."""
FINAL_ANSWER = Tool(
    name="final_answer", description="End the task.", parameters={"type": "object", "properties": {}}
)
"""The function that ends a task which has no `final_answer` of its own."""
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
"""The session as an ordinary tool, for agents that call tools."""
START_SECONDS = 60
"""How long a kernel may take to start."""
GRACE_SECONDS = 2.0
"""How long a cell has to heed an interrupt. After two interrupts, its kernel is killed."""
_TIMEOUT_EXIT_CODE = 124
_STOP = {"stop": ""}
"""The answer to a function call that ends the calling cell."""


def task_functions(environment: Environment) -> list[Tool]:
    """Return the environment's tools that a cell can call. One of them is always `final_answer`."""
    tools = [tool for tool in environment.tools if tool != PYTHON]
    if not any(tool.name == FINAL_ANSWER.name for tool in tools):
        tools.append(FINAL_ANSWER)
    return tools


@dataclass
class _RunningCell:
    """The state of one cell, from its start to its result."""

    task_tools: dict[str, Tool]
    """The functions that the environment serves, by their names in Python."""
    agent_tools: dict[str, Tool]
    """The functions that the agent serves, by their names in Python."""
    timeout: float | None
    deadline: float | None = None
    paused_at: float = 0
    ended_task: bool = False

    @property
    def overdue(self) -> bool:
        return self.deadline is not None and self.deadline <= _now()


class PythonSession:
    """Runs one agent's cells, one at a time. Its kernel starts with the first cell."""

    def __init__(
        self,
        environment: Environment,
        get_sandbox: Callable[[], Awaitable[tuple[Sandbox, str | None]]],
        *,
        bash_is_shell: bool = True,
    ) -> None:
        """`get_sandbox` gives a started sandbox, and the user to run as.

        With `bash_is_shell`, a tool named `bash` returns plain text. Other tools' output is read as JSON.
        """
        self._environment = environment
        self._get_sandbox = get_sandbox
        self._bash_is_shell = bash_is_shell
        self._kernel: KernelClient | None = None
        self._paused: _RunningCell | None = None
        self._defined: dict[str, Tool] = {}
        """The functions that the present kernel has been given."""
        self._lock = asyncio.Lock()
        self.used = False
        """Whether a kernel has ever started."""

    async def call(self, tool: str, arguments: Mapping[str, Any], timeout: float | None) -> Result:
        """Run or resume a cell. `tool` is CELL, or `python` for a cell with only the task's functions."""
        async with self._lock:
            try:
                if tool == CELL and self._paused and "reply" in arguments:
                    return await self._resume(self._paused, arguments)
                code = arguments.get("code")
                if not isinstance(code, str):
                    return Result(output="python(code) needs its code as a string.", exit_code=2)
                agent_functions = arguments.get("functions", ()) if tool == CELL else ()
                cell = _RunningCell(
                    task_tools=_by_python_name(task_functions(self._environment)),
                    agent_tools=_by_python_name(map(Tool.model_validate, agent_functions)),
                    timeout=timeout,
                )
                return await self._run(code, cell)
            except (Exception, asyncio.CancelledError):
                await self.kill_kernel()
                raise

    async def kill_kernel(self) -> str:
        """End the kernel, and return its last output. The programs of earlier cells live on."""
        kernel = self._kernel
        self._kernel = None
        self._paused = None
        self._defined = {}
        if kernel is None:
            return ""
        await kernel.kill()
        return kernel.process.take_output()

    async def _start_kernel(self) -> KernelClient:
        """Start a kernel.

        If the session's first kernel fails, the image or the host is at fault, and the rollout gets an error.
        A later failure is taken for the agent's doing, and raises KernelLost.
        """
        sandbox, user = await self._get_sandbox()
        self._kernel = kernel = await KernelClient.start(sandbox, user)
        try:
            ready = await kernel.receive(_now() + START_SECONDS)
        except KernelLost as error:
            if self.used:
                raise
            raise InputError(
                "the Python session needs python3 (3.8 or later) on the image's PATH; add it to the image, "
                f"or use --agent bash ({error}: {kernel.process.take_output().strip()[-300:]})"
            ) from None
        if ready is None:
            if self.used:
                raise KernelLost("Python did not start")
            raise SandboxError("python3 did not start")
        self.used = True
        return kernel

    async def _run(self, code: str, cell: _RunningCell) -> Result:
        if self._paused and self._kernel:  # The agent was stopped before it answered the last cell's call.
            self._paused.deadline = _now()
            await self._resume(self._paused, {"reply": _STOP})
        try:
            kernel = self._kernel or await self._start_kernel()
        except KernelLost as error:
            return await self._give_up_kernel(cell, str(error))
        offered = cell.agent_tools | cell.task_tools
        new = {name: described(tool) for name, tool in offered.items() if self._defined.get(name) != tool}
        self._defined |= offered
        cell.deadline = None if cell.timeout is None else _now() + cell.timeout
        # A task's own final_answer may take a list or a number, which must not be turned into text.
        answer_as_text = _takes_only_text(cell.task_tools[FINAL_ANSWER.name])
        kernel.send({"code": code, "functions": new, "answer_as_text": answer_as_text})
        return await self._follow(kernel, cell)

    async def _resume(self, cell: _RunningCell, arguments: Mapping[str, Any]) -> Result:
        """Give a paused cell the agent's answer to its function call, which is `arguments["reply"]`.

        If `arguments["untimed"]` is true, the pause does not count against the cell's time limit.
        """
        assert self._kernel
        self._paused = None
        if cell.deadline and arguments.get("untimed"):
            cell.deadline += _now() - cell.paused_at
        self._kernel.send(_STOP if cell.overdue else arguments["reply"])
        return await self._follow(self._kernel, cell)

    async def _follow(self, kernel: KernelClient, cell: _RunningCell) -> Result:
        """Serve the cell's calls until it ends, calls one of the agent's functions or runs out of time."""
        try:
            while message := await kernel.receive(cell.deadline):
                if message.kind == "done":
                    return _result_of(kernel, cell, message)
                answer = await self._answer(cell, message)
                if isinstance(answer, ToolCall):
                    self._paused = cell
                    cell.paused_at = _now()
                    return Result(output="", request=answer)
                kernel.send({"stop": answer.get("error", "")} if cell.overdue else answer)
        except KernelLost as error:
            return await self._give_up_kernel(cell, str(error))
        return await self._interrupt(kernel, cell)

    async def _answer(self, cell: _RunningCell, message: KernelMessage) -> Mapping[str, Any] | ToolCall:
        """Return the answer to a cell's request, or the call to pass on if the agent must answer it.

        An answer has one of the keys `text`, `json`, `error` and `stop`, as `inside/kernel.py` describes.
        """
        if cell.ended_task:
            return _STOP
        if message.kind == "load":
            return await code_to_load(message.name)
        tool = cell.task_tools.get(message.name) or cell.agent_tools.get(message.name)
        if tool is None:
            return {"error": f"there is no function {message.name[:80]!r}"}
        if tool is FINAL_ANSWER:
            cell.ended_task = True
            return _STOP
        try:
            arguments = bind(tool, message.args, message.kwargs)
        except TypeError as error:
            return {"error": str(error), "misfit": True}
        if message.name not in cell.task_tools:
            return ToolCall(id="", name=tool.name, arguments=arguments)
        return await self._call_task_tool(cell, tool, arguments)

    async def _call_task_tool(
        self, cell: _RunningCell, tool: Tool, arguments: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        # The call gets the whole timeout, because the cell's deadline could cut it off halfway.
        result = await self._environment.call(tool.name, arguments, timeout=cell.timeout)
        is_shell = self._bash_is_shell and tool.name == "bash"
        if result.finished:
            cell.ended_task = True
            return _STOP
        if result.exit_code or result.timed_out:
            error = result.output.rstrip()
            if result.timed_out:
                error += "\n[timed out]"
            elif is_shell:
                error += f"\n[exit {result.exit_code}]"
            return {"error": error.strip()}
        if tool.name == FINAL_ANSWER.name:
            cell.ended_task = True
            return _STOP
        return {"text": result.output} if is_shell else {"json": result.output}

    async def _interrupt(self, kernel: KernelClient, cell: _RunningCell) -> Result:
        """Stop a cell that is out of time: interrupt the kernel, then its programs too, and then kill it."""
        reason = f"timed out after {cell.timeout or 0:g} s"
        with suppress(KernelLost):
            for children in (False, True):
                await kernel.interrupt(children=children)
                deadline = _now() + GRACE_SECONDS
                while message := await kernel.receive(deadline):
                    if message.kind == "done":
                        output = _result_of(kernel, cell, message).output
                        return Result(
                            output=_join_lines(output, f"[{reason}; variables are kept]"),
                            exit_code=_TIMEOUT_EXIT_CODE,
                            timed_out=True,
                            finished=cell.ended_task,
                        )
                    kernel.send(_STOP)
        result = await self._give_up_kernel(cell, reason)
        return result.model_copy(update={"exit_code": _TIMEOUT_EXIT_CODE, "timed_out": True})

    async def _give_up_kernel(self, cell: _RunningCell, reason: str) -> Result:
        """Kill the kernel, and tell the agent that the next cell starts without its variables."""
        kernel = self._kernel
        last_output = await self.kill_kernel()
        if kernel:  # A fault of the host must be raised now, since there may be no next cell to meet it.
            await kernel.check_sandbox()
        output = _join_lines(last_output, f"[{reason}; the session restarts, and its variables are lost]")
        return Result(output=output, exit_code=1, restarted=True, finished=cell.ended_task)


def _now() -> float:
    return asyncio.get_running_loop().time()


def _by_python_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    return {python_name(tool.name): tool for tool in tools}


def _takes_only_text(tool: Tool) -> bool:
    schemas = tool.parameters.get("properties", {}).values()
    return all(isinstance(schema, dict) and schema.get("type") == "string" for schema in schemas)


def _result_of(kernel: KernelClient, cell: _RunningCell, done: KernelMessage) -> Result:
    """Make the result of a cell that has ended: what it printed, and then its value or its error."""
    printed = kernel.process.take_output()
    if cell.ended_task:
        return Result(output=printed, finished=True)
    return Result(output=_join_lines(printed, done.shown), exit_code=int(done.failed))


def _join_lines(*texts: str) -> str:
    """Put each text that is not empty on lines of its own."""
    stripped = (text.rstrip("\n") for text in texts)
    return "\n".join(text for text in stripped if text)
