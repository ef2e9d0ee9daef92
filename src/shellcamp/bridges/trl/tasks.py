"""Tasks for TRL's GRPOTrainer: a dataset, environments and a reward function that belong together."""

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
from shellcamp.bridges.trl.environment import TrlEpisode, environment_class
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
_SYSTEM = "Do the task with the tools. When it is done, reply without a call."
_STEPS = " It comes in steps: the command `{submit}` hands one in, and gives you the next."


class TrlTasks:
    """Give GRPOTrainer `dataset`, `environment_factory` and `reward`. `close` ends all sandboxes."""

    def __init__(self, tasks: str | Path | Sequence[Task], recipe: Recipe | None = None) -> None:
        """Builds the images, and learns each task's tools. Those that cannot run are left out."""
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
        self._live: set[ClientEpisode] = set()
        self._slots = asyncio.Semaphore(recipe.rollout.concurrency)
        # TRL blocks its own thread, and sandboxes must stay on the loop that started them.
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
        self._names = {
            name: hashlib.sha256(ascii(each).encode()).hexdigest()[:12] for name, each in tools.items()
        }
        distinct = {self._names[name]: each for name, each in tools.items()}
        self.environment_factory: dict[str, Callable[[], TrlEpisode]] = {
            name: partial(environment_class(each), self._reset, self._loop) for name, each in distinct.items()
        }
        """One for each set of tools, so that the model sees only those of its task."""

    @property
    def dataset(self) -> Any:
        """A `datasets.Dataset` with a row for each task. The instruction is added when the episode starts."""
        try:
            datasets = importlib.import_module("datasets")
        except ImportError as error:
            raise ShellcampError("TrlTasks.dataset needs the datasets package; install trl") from error
        rows = [
            {"prompt": self._prompt(task), "task": name, "environment": self._names[name]}
            for name, task in self._tasks.items()
        ]
        return datasets.Dataset.from_list(rows)

    def _prompt(self, task: Task) -> list[dict[str, str]]:
        agent = self._recipe.agent_for(task.kind)
        usual = _SYSTEM + _STEPS.format(submit=agent.submit) * (len(task.steps) > 1)
        system = usual if agent.system is None else agent.system
        return [*[{"role": "system", "content": system}] * bool(system), {"role": "user", "content": ""}]

    def reward(
        self, *, environments: Sequence[TrlEpisode], completions: Sequence[Any], **more: Any
    ) -> list[float | None]:
        """Grades all episodes and closes them. None is no verdict, which TRL leaves out of the advantages."""
        forfeit = (self._recipe.rl or RlSettings()).tampered == "zero"

        async def grade(environment: TrlEpisode, completion: Any) -> float | None:
            async with self._slots:
                return await environment._grade(completion, forfeit_tampering=forfeit)

        rewards = self._wait(gather(map(grade, environments, completions)))
        if rewards and "log_metric" in more:
            more["log_metric"]("shellcamp/errors", rewards.count(None) / len(rewards))
        return rewards

    async def _reset(self, name: str) -> ClientEpisode:
        """TRL starts a whole batch before it ends any episode, so waiting for our own would never end."""
        if (task := self._tasks.get(name)) is None:
            raise InputError(f"there is no task {name!r}; give the trainer rows of this object's `dataset`")
        server, held = kind_of(task).server(task), sum(not episode.done for episode in self._live)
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
        async def attempt() -> ClientEpisode:
            episode = ClientEpisode(task, self._environments, self._recipe.agent, wall_clock=False)
            self._live = {other for other in self._live if not other.done} | {episode}
            await episode.start()
            return episode

        episode, _ = await with_retries(attempt, self._recipe.rollout.retries)
        return episode

    async def _tools_of(self, tasks: Sequence[Task]) -> dict[str, Sequence[Tool]]:
        """Of tasks that are sure to have the same tools, only one is started."""
        alike, tools = defaultdict(list), dict[str, Sequence[Tool]]()
        faults = [task.refusal for task in tasks if task.refusal]
        for task in (task for task in tasks if not task.refusal):
            # The user's own environment may give each task other tools.
            group = task.name if self._recipe.rollout.environment else kind_of(task).tool_group(task)
            alike[task.kind, group].append(task)

        async def probe(some: list[Task]) -> None:
            for index, task in enumerate(some):
                async with self._slots:
                    await (episode := await self._start(task)).close()
                if not episode.error:
                    return tools.update({each.name: episode.tools for each in some[index:]})
                faults.append(f"{task.name}: {episode.error}")

        await gather(map(probe, alike.values()))
        if not tools:
            raise InputError(f"no task can run: {faults[0] if faults else 'none was given'}")
        for fault in faults:
            logger.warning("left out: %s", fault)
        return tools

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        async def end() -> None:
            await gather(episode.close() for episode in list(self._live))
            for task in (left := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*left, return_exceptions=True)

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
