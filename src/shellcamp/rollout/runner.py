"""Many rollouts at once: bounded, retried, and stored as each one ends."""

import asyncio
import copy
import logging
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

from shellcamp.agents.spec import cannot_answer, lacking_ability
from shellcamp.core.protocols import EnvironmentFactory, Progress, no_progress
from shellcamp.core.records import Key, Rollout
from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.environments.maker import EnvironmentMaker, refusals_among
from shellcamp.models.budget import check_budget
from shellcamp.models.recorder import RecordingModel, Responder
from shellcamp.recipe import Recipe
from shellcamp.rollout.episode import with_retries
from shellcamp.rollout.making import make_agents, make_environments
from shellcamp.rollout.play import run_one
from shellcamp.rollout.ray.cluster import Cluster
from shellcamp.sandbox.backend import choose_backend
from shellcamp.store.rollouts import RolloutStore

logger = logging.getLogger(__name__)


class Runner:
    """Runs the rollouts of one recipe, here or on a Ray cluster."""

    def __init__(self, recipe: Recipe) -> None:
        self.agents = make_agents(recipe)
        own, backend = recipe.rollout.environment, recipe.sandbox.backend
        # Stored under its real name, so that a resumed run cannot change back ends unseen.
        # This machine's abilities say nothing of a cluster's, whose nodes must all use the same.
        if backend == "auto" and not own:
            sandbox = recipe.sandbox.model_copy(
                update={"backend": "native" if recipe.ray else choose_backend(backend)}
            )
            recipe = recipe.model_copy(update={"sandbox": sandbox})
        self.recipe = recipe
        self._cluster = Cluster(recipe, recipe.ray) if recipe.ray else None
        # The user's own environments are made on the nodes alone, and may not even load here.
        self._here = None if self._cluster and own else make_environments(recipe)
        self._slots = asyncio.Semaphore(recipe.rollout.concurrency)
        self._warned: set[str] = set()

    def with_agent(self, recipe: Recipe) -> "Runner":
        """The same sandboxes and slots, under the agent and sampling settings of `recipe`."""
        other = copy.copy(self)
        other.agents = make_agents(recipe)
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
        for home in self._homes:
            own = {place: task for place, task in enumerate(tasks) if self._home(task) is home}
            checked = home.admit(list(own.values()), build=build, progress=progress)
            for place, task in zip(own, checked, strict=True):
                admitted[place] = task
        for refusal in refusals_among(admitted):
            self._warn(refusal)
        return admitted

    @property
    def _homes(self) -> list[EnvironmentMaker | Cluster]:
        return [home for home in (self._here, self._cluster) if home]

    def _home(self, task: Task) -> EnvironmentMaker | Cluster:
        """Return what makes the task's environments. A server is reached from here, which has its token."""
        return self._homes[0] if kind_of(task).on_server else self._homes[-1]

    def _matched(self, task: Task) -> Task:
        """Refuse a task that its agent cannot work on."""
        if task.refusal:
            return task
        agent = self.recipe.agent_for(task.kind)
        # The user's own environment may give any task a shell.
        reason = None if self.recipe.rollout.environment else lacking_ability(agent, task)
        reason = reason or cannot_answer(agent, task)
        return task.model_copy(update={"refusal": reason}) if reason else task

    def prefetch(self, tasks: Iterable[Task]) -> None:
        """Start on the tasks' images, without waiting."""
        for task in tasks:
            self._home(task).prepare(task)

    async def ready(self, task: Task) -> Task:
        """Wait for the task's images. If they cannot be had, it comes back refused."""
        if not task.refusal:
            task = await self._home(task).ready(task)
            if task.refusal:
                self._warn(task.refusal)
        return task

    def close(self) -> None:
        """Give up the builds that are under way, and leave the cluster."""
        for home in self._homes:
            home.close()

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    def _seat(self, task: Task, tried: list[object]) -> AbstractAsyncContextManager[EnvironmentFactory]:
        """Hold a place for one try. A cluster prefers a node that is not in `tried`, and adds it there."""
        home = self._home(task)
        return home.reserve(task, tried) if isinstance(home, Cluster) else nullcontext(home)

    async def run(self, task: Task, key: Key, responder: Responder | None, store: RolloutStore) -> Rollout:
        """A scored rollout in the store is reused. Anything else is run.

        If the responder's budget runs out first, nothing is stored, and `BudgetSpent` is raised.
        """
        stored = store.get(key)
        if stored and stored.reward is not None:
            return stored
        task = await self.ready(task)
        attempt = partial(self._try, task, key, responder, store, nodes_tried=[])
        async with self._slots:
            rollout, errors = await with_retries(attempt, self.recipe.rollout.retries)
        if stored:
            errors = [*stored.earlier_errors, stored.error or "", *errors]
        rollout = rollout.model_copy(update={"earlier_errors": tuple(errors)})
        store.put(rollout)
        for warning in (*rollout.warnings, *rollout.notes):
            self._warn(warning)
        return rollout

    async def _try(
        self,
        task: Task,
        key: Key,
        responder: Responder | None,
        store: RolloutStore,
        nodes_tried: list[object],
    ) -> Rollout:
        recipe, limits = self.recipe, self.recipe.agent_for(task.kind)
        if task.limits.max_turns:
            limits = limits.model_copy(update={"max_turns": min(limits.max_turns, task.limits.max_turns)})
        # The same seed at every try, so that retrying does not search for a reply that scores.
        seed = derive_seed(recipe.seed, key.task, key.attempt, key.group)
        while True:
            check_budget(responder)
            model = RecordingModel(responder, recipe.sampling, limits, seed)
            async with self._seat(task, nodes_tried) as make:
                agent, artifacts = self.agents[task.kind], store.artifacts(key)
                rollout = await run_one(task, key, agent, model, make, limits.timeout, artifacts)
            # A chat server may turn out to lack the tool calls that the agent relied on. That is no try.
            if not responder or responder.native_tools == model.native_tools:
                break
        if rollout.error is not None:
            check_budget(responder)
        return rollout
