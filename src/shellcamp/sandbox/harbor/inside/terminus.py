"""Run Harbor's agent Terminus-2 unchanged, with a model and an environment that relay each of its requests.

The other side is `agents/terminus.py`. It calls `begin` and gets the agent's first request. It then calls
`step` with its answer to each request, and gets the next. A request's `kind` is `model`, `exec` or `ready`.
The last one is `end`, `full` (the context is full) or `crash`, and takes no answer.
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

_MODEL_NAME = "openai/shellcamp"
_UNKNOWN_CONTEXT_TOKENS = 1_000_000


class _RelayedRun:
    """One run of the agent, with the queues through which it talks to the other side."""

    def __init__(self) -> None:
        self.requests = asyncio.Queue[dict[str, Any]]()
        self.answers = asyncio.Queue[dict[str, Any]]()
        self.task: asyncio.Task[None] | None = None

    async def ask(self, kind: str, **request: Any) -> dict[str, Any]:
        """Send the other side a request, and wait for its answer."""
        self.requests.put_nowait({"kind": kind, **request})
        return await self.answers.get()


class _RelayedModel(BaseLLM):  # type: ignore[misc]
    """A model of Harbor's, whose replies come from the other side."""

    def __init__(self, run: _RelayedRun, context_tokens: int | None, output_tokens: int) -> None:
        super().__init__()
        self._run = run
        self._context_tokens = context_tokens or _UNKNOWN_CONTEXT_TOKENS
        self._output_tokens = output_tokens

    async def call(self, prompt: str, message_history: Any = (), **options: Any) -> Any:
        messages = [*message_history, {"role": "user", "content": prompt}]
        is_aside = "previous_response_id" not in options  # Only the main conversation passes that option.
        answer = await self._run.ask("model", messages=messages, aside=is_aside)
        if answer.get("full"):
            # The agent counts with another tokenizer, and shortens nothing while it believes there is room.
            counted = token_counter(model=_MODEL_NAME, messages=messages)
            self._context_tokens = min(self._context_tokens, counted)
            raise ContextLengthExceededError
        if answer["truncated"]:
            raise OutputLengthExceededError("the reply was cut off", truncated_response=answer["content"])
        return LLMResponse(content=answer["content"], reasoning_content=answer["reasoning"] or None)

    def get_model_context_limit(self) -> int:
        return self._context_tokens

    def get_model_output_limit(self) -> int:
        return self._output_tokens


class _RelayedEnvironment:
    """The part of Harbor's environment that Terminus-2 uses when it makes no screen recording."""

    default_user = None
    session_id = "shellcamp"

    def __init__(self, run: _RelayedRun) -> None:
        self._run = run

    async def exec(self, command: str, timeout_sec: int | None = None, user: str | None = None) -> Any:
        answer = await self._run.ask("exec", command=command, seconds=timeout_sec, root=user == "root")
        stderr = answer["output"] if answer["code"] else None
        return ExecResult(stdout=answer["output"], stderr=stderr, return_code=answer["code"])


_runs: dict[str, _RelayedRun] = {}


async def _run_agent(
    run: _RelayedRun, folder: Path, instruction: str, model: _RelayedModel, options: Any
) -> None:
    """Run Terminus-2 to its end, with its logs in `folder`, and send the last request."""

    class RelayedTerminus(Terminus2):  # type: ignore[misc]
        def _init_llm(self, **_: Any) -> _RelayedModel:
            return model

    try:
        folder.mkdir()
        agent = RelayedTerminus(folder, _MODEL_NAME, record_terminal_session=False, **options)
        environment = _RelayedEnvironment(run)
        await agent.setup(environment)
        await run.ask("ready")
        await agent.run(instruction, environment, AgentContext())
        run.requests.put_nowait({"kind": "end"})
    except ContextLengthExceededError:
        run.requests.put_nowait({"kind": "full"})
    except Exception as error:
        run.requests.put_nowait({"kind": "crash", "reason": describe(error)})
    finally:
        shutil.rmtree(folder, ignore_errors=True)


async def begin(
    name: str, folder: str, instruction: str, context: int | None, output: int, options: dict[str, Any]
) -> dict[str, Any]:
    """Start a run, and return its first request. `context` and `output` are the model's limits in tokens."""
    run = _runs[name] = _RelayedRun()
    model = _RelayedModel(run, context, output)
    run.task = asyncio.create_task(_run_agent(run, Path(folder), instruction, model, options))
    return await run.requests.get()


async def step(name: str, answer: dict[str, Any]) -> dict[str, Any]:
    """Give a run the answer to its last request, and return its next request."""
    _runs[name].answers.put_nowait(answer)
    return await _runs[name].requests.get()


async def end(name: str) -> None:
    """Stop a run wherever it is, and forget it."""
    run = _runs.pop(name, None)
    if run and run.task:
        run.task.cancel()
        run.requests.put_nowait({"kind": "end"})  # A `step` may still be waiting.
