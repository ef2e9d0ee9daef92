"""Tasks for TRL's GRPOTrainer: a dataset, environments and a reward function that belong together.

TRL is Hugging Face's library for RL training. It calls all three from its own thread, and blocks that thread
while it generates. Sandboxes must stay on the event loop that started them, so `TrlTasks` runs a loop in a
background thread and hands all work to it.

An episode is one attempt at a task. A task may also lie on a remote server that speaks OpenEnv, a protocol
for RL environments. Such a server runs a limited number of episodes at once, and each place is called a seat.
"""

import asyncio
import atexit
import hashlib
import importlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from shellcamp.bridges.client_episode import ClientEpisode
from shellcamp.bridges.trl.environment import TrlEnvironment, environment_class
from shellcamp.core.concurrency import gather
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.protocols import no_progress
from shellcamp.core.records import Tool
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.factory.sets.trainable import fit_to_train
from shellcamp.recipe import Recipe, RlSettings
from shellcamp.rollout.episode import with_retries
from shellcamp.rollout.making import make_environments
from shellcamp.tasks.discover import load_set
from shellcamp.tasks.selection import choose

logger = logging.getLogger(__name__)
T = TypeVar("T")
_HINT_SECONDS = 30
"""After this long a wait for a seat on an OpenEnv server, a warning says what may be wrong."""
_SYSTEM_PROMPT = "Do the task with the tools. When it is done, reply without a call."
_STEPS_PROMPT = " It comes in steps: the command `{submit}` hands one in, and gives you the next."


class TrlTasks:
    """A set of tasks to train on with TRL.

    Give GRPOTrainer this object's `dataset`, `environment_factory` and `reward`. Call `close` afterwards, or
    use the object in a `with` block.
    """

    def __init__(self, tasks: str | Path | Sequence[Task], recipe: Recipe | None = None) -> None:
        """Build the images, and learn each task's tools. A task that cannot run is left out."""
        self._recipe = recipe = recipe or Recipe()
        if recipe.ray:
            raise InputError("TRL's sandboxes run on the trainer's machine; take [ray] out of the recipe")
        if isinstance(tasks, str | Path):
            chosen = choose(load_set(tasks, recipe.tasks.openenv, "train"), recipe.selection, tasks)
            found = fit_to_train(chosen, recipe.tasks, tasks)
        else:
            found = list(tasks)
        if len({task.name for task in found}) < len(found):
            raise InputError("two tasks have the same name; rename one")
        self._environments = make_environments(recipe, for_agents=False)
        self._episodes: set[ClientEpisode] = set()
        self._slots = asyncio.Semaphore(recipe.rollout.concurrency)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="shellcamp-trl", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            found = self._environments.admit(found, build=True, progress=no_progress)
            tools = self._wait(self._tools_of(found))
        except BaseException:
            self.close()
            raise
        self._tasks = {task.name: task for task in found if task.name in tools}
        self._environment_names = {name: _digest(task_tools) for name, task_tools in tools.items()}
        """For each task, the key of its factory in `environment_factory`."""
        tool_sets = {self._environment_names[name]: task_tools for name, task_tools in tools.items()}
        self.environment_factory: dict[str, Callable[[], TrlEnvironment]] = {
            name: partial(environment_class(tool_set), self._reset, self._loop)
            for name, tool_set in tool_sets.items()
        }
        """A factory for each distinct set of tools, so that the model sees only the tools of its task."""

    @property
    def dataset(self) -> Any:
        """A `datasets.Dataset` with a row for each task. The instruction is added when the episode starts."""
        try:
            datasets = importlib.import_module("datasets")
        except ImportError as error:
            raise ShellcampError("TrlTasks.dataset needs the datasets package; install trl") from error
        rows = [
            {"prompt": self._prompt(task), "task": name, "environment": self._environment_names[name]}
            for name, task in self._tasks.items()
        ]
        return datasets.Dataset.from_list(rows)

    def _prompt(self, task: Task) -> list[dict[str, str]]:
        """Return a row's messages. The user's is empty, since TRL adds to it what `reset` returns."""
        agent = self._recipe.agent_for(task.kind)
        if agent.system is not None:
            system = agent.system
        elif len(task.steps) > 1:
            system = _SYSTEM_PROMPT + _STEPS_PROMPT.format(submit=agent.submit)
        else:
            system = _SYSTEM_PROMPT
        user = {"role": "user", "content": ""}
        return [{"role": "system", "content": system}, user] if system else [user]

    def reward(
        self, *, environments: Sequence[TrlEnvironment], completions: Sequence[Any], **more: Any
    ) -> list[float | None]:
        """Grade and close the episodes of a batch, and return their rewards in the same order.

        TRL passes each episode's environment and its completion, which is the messages that followed the
        prompt. Of its other arguments, only `log_metric` is used, to log the share of errors. An episode
        without a verdict gets None, which TRL leaves out of the advantages.
        """
        forfeit = (self._recipe.rl or RlSettings()).tampered == "zero"

        async def grade(environment: TrlEnvironment, completion: Any) -> float | None:
            async with self._slots:
                return await environment._grade(completion, forfeit_tampering=forfeit)

        rewards = self._wait(gather(map(grade, environments, completions)))
        if rewards and "log_metric" in more:
            more["log_metric"]("shellcamp/errors", rewards.count(None) / len(rewards))
        return rewards

    async def _reset(self, name: str) -> ClientEpisode:
        """Start an episode of the named task.

        TRL starts a whole batch before it ends any episode. If the batch itself fills an OpenEnv server, no
        seat ever becomes free, so the wait for one is limited.
        """
        task = self._tasks.get(name)
        if task is None:
            raise InputError(f"there is no task {name!r}; give the trainer rows of this object's `dataset`")
        server = kind_of(task).server(task)
        held = sum(1 for episode in self._episodes if not episode.done)
        if not (server and held):
            return await self._start(task)
        stuck = (
            f"{server.url}: starts no episode beside the {held} of this batch. TRL needs a seat for "
            "each completion; raise the server's capacity, or lower the batch size"
        )
        hint = self._loop.call_later(_HINT_SECONDS, logger.warning, "still waiting: %s", stuck)
        try:
            return await asyncio.wait_for(self._start(task), server.wait)
        except TimeoutError:
            raise InputError(f"{stuck} (tasks.openenv.wait = {server.wait:g} s has passed)") from None
        finally:
            hint.cancel()

    async def _start(self, task: Task) -> ClientEpisode:
        """Start an episode, with retries. If all tries fail, the episode is done and has an `error`."""

        async def attempt() -> ClientEpisode:
            episode = ClientEpisode(task, self._environments, self._recipe.agent, wall_clock=False)
            self._episodes = {other for other in self._episodes if not other.done} | {episode}
            await episode.start()
            return episode

        episode, _ = await with_retries(attempt, self._recipe.rollout.retries)
        return episode

    async def _tools_of(self, tasks: Sequence[Task]) -> dict[str, Sequence[Tool]]:
        """Start the tasks to learn their tools, and return the tools of each task that can run.

        Of tasks that are sure to have the same tools, only one has to start.
        """
        tools: dict[str, Sequence[Tool]] = {}
        faults = []
        alike = defaultdict(list)
        for task in tasks:
            if task.refusal:
                faults.append(task.refusal)
                continue
            # The user's own environment may give each task other tools.
            group = task.name if self._recipe.rollout.environment else kind_of(task).tool_group(task)
            alike[task.kind, group].append(task)

        async def probe(same_tools: list[Task]) -> None:
            """Start these tasks in turn until one runs, and take its tools for those after it too."""
            for index, task in enumerate(same_tools):
                async with self._slots:
                    episode = await self._start(task)
                    await episode.close()
                if not episode.error:
                    tools.update({other.name: episode.tools for other in same_tools[index:]})
                    return
                faults.append(f"{task.name}: {episode.error}")

        await gather(map(probe, alike.values()))
        if not tools:
            raise InputError(f"no task can run: {faults[0] if faults else 'none was given'}")
        for fault in faults:
            logger.warning("left out: %s", fault)
        return tools

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the background loop, and block until it ends."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        """End all sandboxes and the background thread. It may be called more than once."""

        async def end() -> None:
            await gather(episode.close() for episode in list(self._episodes))
            unfinished = asyncio.all_tasks() - {asyncio.current_task()}
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)

        if self._thread.is_alive():
            atexit.unregister(self.close)
            self._wait(end())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._environments.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _digest(tools: Sequence[Tool]) -> str:
    return hashlib.sha256(ascii(tools).encode()).hexdigest()[:12]
