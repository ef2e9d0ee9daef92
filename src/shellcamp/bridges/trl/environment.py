"""An environment as TRL wants it. TRL shows the model every public method but `reset`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from shellcamp.agents.bash import Submitter
from shellcamp.agents.tools import observation
from shellcamp.bridges.client_episode import OVER, ClientEpisode
from shellcamp.bridges.trl.tool_methods import as_method
from shellcamp.core.records import Result, Tool
from shellcamp.core.scoring import counted_reward

logger = logging.getLogger(__name__)


class TrlEpisode:
    """TRL keeps each instance, and resets it for one episode after another."""

    def __init__(
        self, start: Callable[[str], Awaitable[ClientEpisode]], loop: asyncio.AbstractEventLoop
    ) -> None:
        self._start, self._loop = start, loop
        self._episode: ClientEpisode | None = None
        self._in_turn = asyncio.Lock()  # TRL makes all calls of a reply at once.

    def reset(self, task: str, **_: Any) -> str:
        async def restart() -> str:
            if self._episode:
                await self._episode.close()
            episode = self._episode = await self._start(task)
            self._submitter = Submitter(
                episode.call, episode.settings.submit, wants_answer=episode.task.wants_answer
            )
            return episode.instruction

        return asyncio.run_coroutine_threadsafe(restart(), self._loop).result()

    async def _call(self, tool: str, arguments: dict[str, Any]) -> str:
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._act(tool, arguments), self._loop)
        )

    async def _act(self, tool: str, arguments: dict[str, Any]) -> str:
        async with self._in_turn:
            if (episode := self._episode) is None or episode.done:
                return OVER.output
            step, command = episode.step, arguments.get("command")
            if tool == "bash" and isinstance(command, str):
                result = await self._run_command(episode, command)
            else:
                result = await episode.call(tool, arguments)
            after = OVER.output if episode.done else episode.instruction if episode.step > step else ""
            return f"{observation(result, episode.settings)}\n\n{after}".strip()

    async def _run_command(self, episode: ClientEpisode, command: str) -> Result:
        """Run a command, and hand the work in if its last line submits, as the bash agent does."""
        step = episode.step
        result, submits = await self._submitter.run(command)
        if submits and episode.step == step:
            await episode.hand_in()
        return result

    async def _grade(self, completion: Any, *, forfeit_tampering: bool) -> float | None:
        if (episode := self._episode) is None:
            return None
        last = completion[-1] if isinstance(completion, list) and completion else {}
        said = last.get("content") if last.get("role") == "assistant" and not last.get("tool_calls") else None
        if isinstance(said, str) and said.strip() and any(t.name == "final_answer" for t in episode.tools):
            await episode.call("final_answer", {"answer": said.strip()})  # As with the tools agent.
        await episode.finish()
        if episode.verifier_reward is None:
            logger.warning("%s got no verdict: %s", episode.task.name, episode.error)
            return None
        if forfeit_tampering:
            return episode.reward
        return counted_reward(episode.verifier_reward, episode.scores, tampering=())


def environment_class(tools: Sequence[Tool]) -> type[TrlEpisode]:
    """TRL names a tool by its `__name__`, so the attributes can keep the order, and a tool can be `reset`."""
    methods = {f"tool_{index:04d}": as_method(tool, TrlEpisode._call) for index, tool in enumerate(tools)}
    return type("ShellcampEnvironment", (TrlEpisode,), methods)
