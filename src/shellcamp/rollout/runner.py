"""Many rollouts at once: bounded, retried, and stored as each one ends."""

import asyncio
import copy
import logging
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from shellcamp.agents.choice import cannot_answer, make_agents, misfit
from shellcamp.agents.command import kits_for
from shellcamp.core.protocols import EnvironmentFactory, Progress, no_progress
from shellcamp.core.records import Key, Rollout, Task
from shellcamp.core.seeds import derive_seed
from shellcamp.environments.maker import Environments, refusals_among
from shellcamp.environments.own import OwnEnvironments
from shellcamp.models.budget import check_budget
from shellcamp.models.recorder import RecordingModel, Responder
from shellcamp.recipe import Recipe
from shellcamp.rollout.one import run_one
from shellcamp.rollout.ray.cluster import Cluster
from shellcamp.sandbox.backend import choose
from shellcamp.store.rollouts import RolloutStore

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, recipe: Recipe) -> None:
        self.agents = make_agents(recipe.agent)
        own, backend = recipe.rollout.environment, recipe.sandbox.backend
        # Stored under its real name, so that a resumed run cannot change back ends unseen.
        # This machine's abilities say nothing of a cluster's, whose nodes must all use the same.
        if backend == "auto" and not own:
            sandbox = recipe.sandbox.model_copy(
                update={"backend": "native" if recipe.ray else choose(backend)}
            )
            recipe = recipe.model_copy(update={"sandbox": sandbox})
        self.recipe = recipe
        self._images: Cluster | Environments | None = None
        self._make: Cluster | EnvironmentFactory
        if recipe.ray:
            self._make = self._images = Cluster(recipe, recipe.ray)
        elif own:
            self._make = OwnEnvironments(recipe)
        else:
            self._make = self._images = Environments(
                recipe.sandbox, recipe.rollout.reward_key, kits=kits_for(recipe)
            )
        # An OpenEnv server is remote already, and its URL and token are this machine's.
        self._here = Environments(recipe.sandbox) if recipe.ray and not own else None
        self._slots = asyncio.Semaphore(recipe.rollout.concurrency)
        self._warned: set[str] = set()

    def with_agent(self, recipe: Recipe) -> "Runner":
        """The same sandboxes and slots, under the agent and sampling settings of `recipe`."""
        other = copy.copy(self)
        other.agents = make_agents(recipe.agent)
        other.recipe = self.recipe.model_copy(
            update={"agent": recipe.agent, "sampling": recipe.sampling, "eval": recipe.eval}
        )
        return other

    def admit(
        self, tasks: Sequence[Task], *, build: bool = True, progress: Progress = no_progress
    ) -> list[Task]:
        """Name the tasks that cannot run. With `build`, also ready every image before any clock starts."""
        tasks = [self._matched(task) for task in tasks]
        admitted = list(tasks)
        for home in filter(None, (self._here, self._images)):
            own = {place: task for place, task in enumerate(tasks) if self._home(task) is home}
            checked = home.admit(list(own.values()), build=build, progress=progress)
            for place, task in zip(own, checked, strict=True):
                admitted[place] = task
        for refusal in refusals_among(admitted):
            self._warn(refusal)
        return admitted

    def _home(self, task: Task) -> Cluster | Environments | None:
        return self._here if task.remote and self._here else self._images

    def _matched(self, task: Task) -> Task:
        has_bash = task.remote and task.remote.dialect == "terminal"
        if has_bash and self.recipe.agent.for_kind(task.kind).name in ("bash", "tmax"):
            return task
        own = self.recipe.rollout.environment  # It may give any task a shell.
        reason = None if own or task.refusal else misfit(self.recipe.agent, task.kind)
        reason = reason or (None if task.refusal else cannot_answer(self.recipe.agent, task))
        return task.model_copy(update={"refusal": reason}) if reason else task

    def prefetch(self, tasks: Iterable[Task]) -> None:
        """Start on their images, without waiting."""
        for task in tasks:
            if home := self._home(task):
                home.prepare(task)

    async def ready(self, task: Task) -> Task:
        """Wait for its images. If they cannot be had, it comes back refused."""
        if (home := self._home(task)) and not task.refusal and (task := await home.ready(task)).refusal:
            self._warn(task.refusal)
        return task

    def close(self) -> None:
        for home in filter(None, (self._here, self._images)):
            home.close()

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    def _seat(self, task: Task, tried: list[object]) -> AbstractAsyncContextManager[EnvironmentFactory]:
        if task.remote and self._here:
            return nullcontext(self._here)
        if not isinstance(self._make, Cluster):
            return nullcontext(self._make)
        return self._make.seat(task, tried)

    async def run(self, task: Task, key: Key, responder: Responder | None, store: RolloutStore) -> Rollout:
        """A scored rollout in the store is reused. Anything else is run.

        If the responder's budget runs out first, nothing is stored, and `BudgetSpent` is raised.
        """
        stored = store.get(key)
        if stored and stored.reward is not None:
            return stored
        recipe, task = self.recipe, await self.ready(task)
        # The same seed at every try, so that retrying does not search for a reply that scores.
        seed = derive_seed(recipe.seed, key.task, key.attempt, key.group)
        errors = [*stored.earlier_errors, stored.error or ""] if stored else []
        tried: list[object] = []
        agent, limits = self.agents[task.kind], recipe.agent.for_kind(task.kind)
        if task.limits.max_turns:
            limits = limits.model_copy(update={"max_turns": min(limits.max_turns, task.limits.max_turns)})
        retries = recipe.rollout.retries
        async with self._slots:
            while True:
                check_budget(responder)
                model = RecordingModel(responder, recipe.sampling, limits, seed)
                async with self._seat(task, tried) as make:
                    rollout = await run_one(
                        task, key, agent, model, make, limits.timeout, store.artifacts(key)
                    )
                if responder and responder.native_tools != model.native_tools:
                    continue  # A chat server has turned out to lack the tool calls that the agent relied on.
                if rollout.error is not None:
                    check_budget(responder)
                if rollout.error is None or rollout.error_kind == "task" or not retries:
                    break
                errors.append(rollout.error)
                retries -= 1
        rollout = rollout.model_copy(update={"earlier_errors": tuple(errors)})
        store.put(rollout)
        for warning in (*rollout.warnings, *rollout.notes):
            self._warn(warning)
        return rollout
