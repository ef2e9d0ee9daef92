"""An environment in the form that TRL's GRPOTrainer wants: an object whose methods are the model's tools.

TRL is Hugging Face's library for RL training. An episode is one attempt at a task, and a step is one of the
task's instructions, each of which is handed in and graded in turn.

TRL shows the model every public method but `reset`, with its docstring as the tool's description. So every
helper of `TrlEnvironment` must be private, even one that `TrlTasks` calls.
"""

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


class TrlEnvironment:
    """The base of the classes that `environment_class` makes. TRL reuses an instance for many episodes."""

    def __init__(
        self, start: Callable[[str], Awaitable[ClientEpisode]], loop: asyncio.AbstractEventLoop
    ) -> None:
        """`start` begins an episode of the named task. All work on the episode is done on `loop`."""
        self._start, self._loop = start, loop
        self._episode: ClientEpisode | None = None
        self._in_turn = asyncio.Lock()  # TRL makes all calls of a reply at once, and they must run in turn.

    def reset(self, task: str, **_: Any) -> str:
        """Start an episode of the named task, and return its instruction. TRL passes a row's columns."""

        async def restart() -> str:
            if self._episode:
                await self._episode.close()
            episode = self._episode = await self._start(task)
            self._submitter = Submitter(
                episode.call, episode.settings, wants_answer=episode.task.wants_answer
            )
            return episode.instruction

        return asyncio.run_coroutine_threadsafe(restart(), self._loop).result()

    async def _call(self, tool: str, arguments: dict[str, Any]) -> str:
        """Pass a tool call from TRL's event loop to the loop of the sandboxes."""
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._act(tool, arguments), self._loop)
        )

    async def _act(self, tool: str, arguments: dict[str, Any]) -> str:
        """Call a tool, and return the observation. The next instruction follows it, if a step has ended."""
        async with self._in_turn:
            episode = self._episode
            if episode is None or episode.done:
                return OVER.output
            step = episode.step
            command = arguments.get("command")
            if tool == "bash" and isinstance(command, str):
                result = await self._run_command(episode, command)
            else:
                result = await episode.call(tool, arguments)
            text = observation(result, episode.settings)
            if episode.done:
                text += f"\n\n{OVER.output}"
            elif episode.step > step:
                text += f"\n\n{episode.instruction}"
            return text.strip()

    async def _run_command(self, episode: ClientEpisode, command: str) -> Result:
        """Run a command, and hand the work in if its last line submits, as the bash agent does."""
        step = episode.step
        result, submits = await self._submitter.run(command)
        if submits and episode.step == step:
            await episode.hand_in()
        return result

    async def _grade(self, completion: Any, *, forfeit_tampering: bool) -> float | None:
        """Hand in all steps that are left. Return the reward, or None if there is no verdict.

        `completion` is TRL's list of the messages that followed the prompt. With `forfeit_tampering`, an
        episode that tampered with the tests earns 0. Without it, tampering is ignored.
        """
        episode = self._episode
        if episode is None:
            return None
        # As with the tools agent, a last reply without a call counts as the final answer.
        answer = _closing_words(completion)
        if answer and any(tool.name == "final_answer" for tool in episode.tools):
            await episode.call("final_answer", {"answer": answer})
        await episode.finish()
        if episode.verifier_reward is None:
            logger.warning("%s got no verdict: %s", episode.task.name, episode.error)
            return None
        if forfeit_tampering:
            return episode.reward
        return counted_reward(episode.verifier_reward, episode.scores, tampering=())


def _closing_words(completion: Any) -> str:
    """Return the text of a completion's last message if that is a reply without a call, and otherwise ""."""
    if not (isinstance(completion, list) and completion):
        return ""
    last = completion[-1]
    if last.get("role") != "assistant" or last.get("tool_calls"):
        return ""
    content = last.get("content")
    return content.strip() if isinstance(content, str) else ""


def environment_class(tools: Sequence[Tool]) -> type[TrlEnvironment]:
    """Make a subclass of `TrlEnvironment` that has a method for each tool.

    TRL sorts methods by their attribute's name, and names a tool by its `__name__`. Numbered attributes
    therefore keep the tools in order, and allow a tool that is itself called `reset`.
    """
    methods = {f"tool_{index:04d}": as_method(tool, TrlEnvironment._call) for index, tool in enumerate(tools)}
    return type("ShellcampEnvironment", (TrlEnvironment,), methods)
