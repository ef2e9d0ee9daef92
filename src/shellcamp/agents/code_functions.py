"""The functions that the code agent adds to a task's: calls of the model, the web, and the user's own.

They run on the host, outside the sandbox. A cell is one block of the agent's Python in the sandbox. When it
calls such a function, it pauses until the result comes back. Arguments and results travel as JSON.
"""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic_core import to_json

from shellcamp.core.errors import InputError, LimitReached, ShellcampError, suggest
from shellcamp.core.plugins import load_object
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.core.validation import explain
from shellcamp.environments.session.python_session import FINAL_ANSWER, PYTHON, task_functions
from shellcamp.recipe import AgentSettings

MAX_VALUE_BYTES = 16 << 20
"""The most JSON that a function may return to a cell."""
READ_FILE = Tool(
    name="read_file",
    description="Text, docx, pptx and PDF give a str, CSV a list of rows, xlsx a dict of sheets with rows, "
    "and JSON its value. A zip file gives its names, or the `member` that is named.",
    parameters={
        "properties": {"path": {"type": "string"}, "member": {"default": None}},
        "required": ["path"],
    },
)
"""The reader of attachments. It is only listed here: the session defines it, inside the sandbox."""
LLM = Tool(
    name="llm",
    description="Ask a language model that sees only the prompt, and get its reply. It uses up a turn.",
    parameters={"properties": {"prompt": {"type": "string"}}, "required": ["prompt"]},
)
"""The function with which a cell makes a sub-call, which is a request to the rollout's own model."""
_WEB = ("fetch_page", "web_search")


def _load(reference: str, settings: AgentSettings) -> Any:
    """Return the function that an entry of `agent.functions` names: one for the web, or the user's own."""
    if ":" in reference:
        return load_object("agent.functions", reference)
    if reference not in _WEB:
        hint = suggest(reference, (READ_FILE.name, LLM.name, *_WEB))
        raise InputError(f"agent.functions: {reference!r} is unknown, and is no module:attribute; {hint}")
    from shellcamp.agents.code_web import Fetcher, Searcher  # httpx is slow to import.

    return Fetcher(settings).fetch_page if reference == "fetch_page" else Searcher(settings).web_search


class HostFunctions:
    """The functions that `agent.functions` names. It describes them, and answers a cell's calls of them."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._tools: dict[str, Tool] = {}
        self._web = set(settings.functions or ()).intersection(_WEB)
        self._callables: dict[str, Callable[..., Any]] = {}
        for reference in dict.fromkeys(settings.functions or ()):
            name = reference.rpartition(":")[2]
            if name in self._tools or name == FINAL_ANSWER.name:
                raise InputError(f"agent.functions: the name of {reference!r} is taken; rename it")
            if reference == READ_FILE.name:
                self._tools[name] = READ_FILE
            elif reference == LLM.name:
                self._tools[name] = LLM
            else:
                self._tools[name] = self._register(name, reference, _load(reference, settings))
        self.served = [tool.model_dump() for tool in self._tools.values() if tool is not READ_FILE]
        """The functions whose calls the session passes out to `answer`, as JSON data."""

    def _register(self, name: str, reference: str, function: Any) -> Tool:
        """Make a Python function callable with checked arguments, and describe it as a tool."""
        try:
            self._callables[name] = validate_call(function)
            schema = TypeAdapter(function).json_schema()
            if schema.get("type") != "object":
                raise TypeError("it has positional-only parameters, or *args")
        except Exception as error:
            raise InputError(
                f"agent.functions: {reference!r} must be a function whose parameters have names and take "
                f"JSON values ({str(error).splitlines()[0]})"
            ) from error
        return Tool(name=name, description=inspect.getdoc(function) or "", parameters=schema)

    def listed(self, environment: Environment) -> list[Tool]:
        """Return all functions for the prompt to list. A task's tool hides a function of the same name."""
        of_task = task_functions(environment)
        added = list(self._tools.values())
        if self._settings.functions is None and PYTHON in environment.tools:
            added = [READ_FILE]
        taken = {tool.name for tool in of_task}
        return [*(tool for tool in added if tool.name not in taken), *of_task]

    async def answer(self, request: ToolCall, model: Model) -> dict[str, Any]:
        """Carry out a cell's call. Return the arguments of the tool call that lets the cell go on."""
        assert isinstance(request.arguments, dict)
        # With `untimed`, the wait for the model's reply does not count against the cell's time limit.
        if self._tools[request.name] is LLM:
            return {"reply": await _sub_call(model, request.arguments["prompt"]), "untimed": True}
        return {"reply": await self._apply(request.name, request.arguments)}

    async def _apply(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Call a function, and return `{"json": TEXT}` with its value, or `{"error": MESSAGE}`.

        An error that is due to wrong arguments also has `"misfit": True`, and the cell then raises TypeError.
        """
        try:
            # The web functions have time limits of their own. Cut off here, a search service that is down
            # would look like a slow call of the agent's.
            async with asyncio.timeout(None if name in self._web else self._settings.command_timeout):
                value = await asyncio.to_thread(lambda: self._callables[name](**arguments))
                if inspect.isawaitable(value):
                    value = await value
                data = to_json(value, fallback=str)
        # A service is down, so the rollout must end as an error, with no reward.
        except ShellcampError:
            raise
        except ValidationError as error:
            return {"error": explain(error), "misfit": True}
        except Exception as error:
            return {"error": str(error) or type(error).__name__}
        if len(data) > MAX_VALUE_BYTES:
            return {"error": f"the value takes more than {MAX_VALUE_BYTES >> 20} MiB"}
        return {"json": data.decode()}


async def _sub_call(model: Model, prompt: object) -> dict[str, Any]:
    """Ask the model a cell's prompt, and return its text or the error for the cell to raise."""
    if not isinstance(prompt, str) or not prompt.strip():
        return {"error": "llm(prompt) needs some text", "misfit": True}
    try:
        return {"text": (await model.reply([Message(role="user", content=prompt)], aside=True)).content}
    except LimitReached as reached:
        if reached.stop != "context":
            raise
        return {"error": "the prompt is too long for the model; send less"}
