"""The functions that the code agent adds to a task's: sub-calls, the web, and the user's own.

They run beside the agent, outside the sandbox. A cell that calls one waits, and only JSON passes.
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
READ_FILE = Tool(
    name="read_file",
    description="Text, docx, pptx and PDF give a str, CSV a list of rows, xlsx a dict of sheets with rows, "
    "and JSON its value. A zip file gives its names, or the `member` that is named.",
    parameters={
        "properties": {"path": {"type": "string"}, "member": {"default": None}},
        "required": ["path"],
    },
)
LLM = Tool(
    name="llm",
    description="Ask a language model that sees only the prompt, and get its reply. It uses up a turn.",
    parameters={"properties": {"prompt": {"type": "string"}}, "required": ["prompt"]},
)
_WEB = ("fetch_page", "web_search")


def _load(reference: str, settings: AgentSettings) -> Any:
    if ":" in reference:
        return load_object("agent.functions", reference)
    if reference not in _WEB:
        hint = suggest(reference, (READ_FILE.name, LLM.name, *_WEB))
        raise InputError(f"agent.functions: {reference!r} is unknown, and is no module:attribute; {hint}")
    from shellcamp.agents.code_web import Fetcher, Searcher  # httpx is slow to import.

    return Fetcher(settings).fetch_page if reference == "fetch_page" else Searcher(settings).web_search


class Functions:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._tools: dict[str, Tool] = {}
        self._web = set(settings.functions or ()).intersection(_WEB)
        self._callables: dict[str, Callable[..., Any]] = {}
        for reference in dict.fromkeys(settings.functions or ()):
            name = reference.rpartition(":")[2]
            if name in self._tools or name == FINAL_ANSWER.name:
                raise InputError(f"agent.functions: the name of {reference!r} is taken; rename it")
            shipped = {READ_FILE.name: READ_FILE, LLM.name: LLM}.get(reference)
            self._tools[name] = shipped or self._adopt(name, reference, _load(reference, settings))
        self.served = [tool.model_dump() for tool in self._tools.values() if tool is not READ_FILE]

    def _adopt(self, name: str, reference: str, function: Any) -> Tool:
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
        """For the prompt. A task's tool hides a function of the same name."""
        theirs, ours = task_functions(environment), list(self._tools.values())
        if self._settings.functions is None and PYTHON in environment.tools:
            ours = [READ_FILE]
        return [*(tool for tool in ours if all(tool.name != each.name for each in theirs)), *theirs]

    async def answer(self, request: ToolCall, model: Model) -> dict[str, Any]:
        """What lets the cell go on."""
        assert isinstance(request.arguments, dict)
        if self._tools[request.name] is LLM:  # How long a model takes is not the cell's doing.
            return {"reply": await _sub_call(model, request.arguments["prompt"]), "untimed": True}
        return {"reply": await self._apply(request.name, request.arguments)}

    async def _apply(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            # The web's functions keep their own time, so that an outage is not taken for a slow call.
            async with asyncio.timeout(None if name in self._web else self._settings.command_timeout):
                value = await asyncio.to_thread(lambda: self._callables[name](**arguments))
                data = to_json(await value if inspect.isawaitable(value) else value, fallback=str)
        except ShellcampError:  # An outage, for which the rollout gets no reward at all.
            raise
        except ValidationError as error:
            return {"error": explain(error), "misfit": True}
        except Exception as error:
            return {"error": str(error) or type(error).__name__}
        if len(data) > MAX_VALUE_BYTES:
            return {"error": f"the value takes more than {MAX_VALUE_BYTES >> 20} MiB"}
        return {"json": data.decode()}


async def _sub_call(model: Model, prompt: object) -> dict[str, Any]:
    if not isinstance(prompt, str) or not prompt.strip():
        return {"error": "llm(prompt) needs some text", "misfit": True}
    try:
        return {"text": (await model.reply([Message(role="user", content=prompt)], aside=True)).content}
    except LimitReached as reached:
        if reached.stop != "context":
            raise
        return {"error": "the prompt is too long for the model; send less"}
