"""Harbor's Terminus-2 as it is, with a model and an environment that pass each request on.

The other side calls `step` with its answer to the last request, and gets the next.
"""

import asyncio
import shutil
from pathlib import Path
from typing import Any

from harbor.agents.terminus_2 import Terminus2
from harbor.environments.base import ExecResult
from harbor.llms.base import BaseLLM, ContextLengthExceededError, LLMResponse, OutputLengthExceededError
from harbor.models.agent.context import AgentContext
from litellm.utils import token_counter  # type: ignore[import-not-found]

from .serve import describe

_MODEL = "openai/shellcamp"
_UNKNOWN_CONTEXT = 1_000_000


class _Session:
    def __init__(self) -> None:
        self.requests = asyncio.Queue[dict[str, Any]]()
        self.answers = asyncio.Queue[dict[str, Any]]()
        self.task: asyncio.Task[None] | None = None

    async def ask(self, kind: str, **request: Any) -> dict[str, Any]:
        self.requests.put_nowait({"kind": kind, **request})
        return await self.answers.get()


class _Model(BaseLLM):  # type: ignore[misc]
    def __init__(self, session: _Session, context: int | None, output: int) -> None:
        super().__init__()
        self._session, self._context, self._output = session, context or _UNKNOWN_CONTEXT, output

    async def call(self, prompt: str, message_history: Any = (), **options: Any) -> Any:
        messages = [*message_history, {"role": "user", "content": prompt}]
        # Only the main conversation gives the id of its last reply.
        answer = await self._session.ask(
            "model", messages=messages, aside="previous_response_id" not in options
        )
        if answer.get("full"):
            # It counts with another tokenizer, and shortens nothing while it believes there is room.
            self._context = min(self._context, token_counter(model=_MODEL, messages=messages))
            raise ContextLengthExceededError
        if answer["truncated"]:
            raise OutputLengthExceededError("the reply was cut off", truncated_response=answer["content"])
        return LLMResponse(content=answer["content"], reasoning_content=answer["reasoning"] or None)

    def get_model_context_limit(self) -> int:
        return self._context

    def get_model_output_limit(self) -> int:
        return self._output


class _Environment:
    """The part of an environment that Terminus-2 uses when it makes no screen recording."""

    default_user, session_id = None, "shellcamp"

    def __init__(self, session: _Session) -> None:
        self._session = session

    async def exec(self, command: str, timeout_sec: int | None = None, user: str | None = None) -> Any:
        answer = await self._session.ask("exec", command=command, seconds=timeout_sec, root=user == "root")
        complaint = answer["output"] if answer["code"] else None
        return ExecResult(stdout=answer["output"], stderr=complaint, return_code=answer["code"])


_sessions: dict[str, _Session] = {}


async def _play(session: _Session, folder: Path, instruction: str, model: _Model, options: Any) -> None:
    class Agent(Terminus2):  # type: ignore[misc]
        def _init_llm(self, **_: Any) -> _Model:
            return model

    try:
        folder.mkdir()
        agent = Agent(folder, _MODEL, record_terminal_session=False, **options)
        await agent.setup(environment := _Environment(session))
        await session.ask("ready")
        await agent.run(instruction, environment, AgentContext())
        session.requests.put_nowait({"kind": "end"})
    except ContextLengthExceededError:
        session.requests.put_nowait({"kind": "full"})
    except Exception as error:
        session.requests.put_nowait({"kind": "crash", "reason": describe(error)})
    finally:
        shutil.rmtree(folder, ignore_errors=True)


async def begin(
    name: str, folder: str, instruction: str, context: int | None, output: int, options: dict[str, Any]
) -> dict[str, Any]:
    session = _sessions[name] = _Session()
    model = _Model(session, context, output)
    session.task = asyncio.create_task(_play(session, Path(folder), instruction, model, options))
    return await session.requests.get()


async def step(name: str, answer: dict[str, Any]) -> dict[str, Any]:
    _sessions[name].answers.put_nowait(answer)
    return await _sessions[name].requests.get()


async def end(name: str) -> None:
    if (session := _sessions.pop(name, None)) and session.task:
        session.task.cancel()
        session.requests.put_nowait({"kind": "end"})  # For a step that is still waiting.
