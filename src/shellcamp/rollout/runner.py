"""Run many rollouts at once: bounded in number, retried after errors, and stored as each one ends.

Evaluations, training and audits all get their rollouts from `Runner.run`. Call `Runner.admit` on the tasks
first, which marks those that cannot run.
"""

import asyncio
import copy
import logging
from collections.abc import Callable, Iterable, Sequence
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
        own = recipe.rollout.environment
        # "auto" is replaced by the sandbox back end that it stands for. The run stores that name, so resuming
        # on a machine with another back end is noticed.
        if recipe.sandbox.backend == "auto" and not own:
            # A cluster's nodes must all use one back end, and this machine cannot tell what they have.
            backend = "native" if recipe.ray else choose_backend("auto")
            sandbox = recipe.sandbox.model_copy(update={"backend": backend})
            recipe = recipe.model_copy(update={"sandbox": sandbox})
        self.recipe = recipe
        self._cluster = Cluster(recipe, recipe.ray) if recipe.ray else None
        # The user's own environments are made on the nodes alone, and may not even load here.
        self._here = None if self._cluster and own else make_environments(recipe)
        self._slots = asyncio.Semaphore(recipe.rollout.concurrency)
        self._warned: set[str] = set()

    def with_agent(self, recipe: Recipe) -> "Runner":
        """Return a runner with the same sandboxes and slots, but the agent and sampling of `recipe`."""
        other = copy.copy(self)
        other.agents = make_agents(recipe)
        other.recipe = self.recipe.model_copy(
            update={"agent": recipe.agent, "sampling": recipe.sampling, "eval": recipe.eval}
        )
        return other

    def admit(
        self, tasks: Sequence[Task], *, build: bool = True, progress: Progress = no_progress
    ) -> list[Task]:
        """Return the tasks in order, with the reason in `refusal` on each that cannot run, and warn of those.

        With `build`, every image is pulled or built too, so that no agent's time is spent on that.
        """
        tasks = [self._checked_for_agent(task) for task in tasks]
        admitted = list(tasks)
        for maker in self._makers:
            own = {index: task for index, task in enumerate(tasks) if self._maker_for(task) is maker}
            checked = maker.admit(list(own.values()), build=build, progress=progress)
            for index, task in zip(own, checked, strict=True):
                admitted[index] = task
        for refusal in refusals_among(admitted):
            self._warn_once(refusal)
        return admitted

    @property
    def _makers(self) -> list[EnvironmentMaker | Cluster]:
        """What can make environments: this machine, the cluster, or both in that order."""
        return [maker for maker in (self._here, self._cluster) if maker]

    def _maker_for(self, task: Task) -> EnvironmentMaker | Cluster:
        """Return what makes the task's environments, which is the cluster if there is one.

        A task on an OpenEnv server stays on this machine, since only this machine has the server's token.
        """
        return self._makers[0] if kind_of(task).on_server else self._makers[-1]

    def _checked_for_agent(self, task: Task) -> Task:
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
            self._maker_for(task).prepare(task)

    async def ready(self, task: Task) -> Task:
        """Wait for the task's images. If they cannot be had, the task comes back with a `refusal`."""
        if not task.refusal:
            task = await self._maker_for(task).ready(task)
            if task.refusal:
                self._warn_once(task.refusal)
        return task

    def close(self) -> None:
        """Give up the builds that are under way, and leave the cluster."""
        for maker in self._makers:
            maker.close()

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    def _reserve(self, task: Task, tried: list[object]) -> AbstractAsyncContextManager[EnvironmentFactory]:
        """Hold a place for one try. A cluster prefers a node that is not in `tried`, and adds it there."""
        maker = self._maker_for(task)
        return maker.reserve(task, tried) if isinstance(maker, Cluster) else nullcontext(maker)

    async def run(
        self,
        task: Task,
        key: Key,
        responder: Responder | None,
        store: RolloutStore,
        on_start: Callable[[], None] = lambda: None,
    ) -> Rollout:
        """Return the rollout of `task` that `key` identifies, and run it unless `store` has it with a reward.

        `responder` gives the model's replies, and is None for an agent that needs no model. A new rollout is
        stored before it is returned. If the responder's budget of tokens runs out first, nothing is stored,
        and `BudgetSpent` is raised. `on_start` is called once a new rollout has its images and its slot.
        """
        stored = store.get(key)
        if stored and stored.reward is not None:
            return stored
        task = await self.ready(task)
        attempt = partial(self._try, task, key, responder, store, nodes_tried=[])
        async with self._slots:
            on_start()
            rollout, errors = await with_retries(attempt, self.recipe.rollout.retries)
        if stored:
            errors = [*stored.earlier_errors, stored.error or "", *errors]
        rollout = rollout.model_copy(update={"earlier_errors": tuple(errors)})
        store.put(rollout)
        for warning in (*rollout.warnings, *rollout.notes):
            self._warn_once(warning)
        return rollout

    async def _try(
        self,
        task: Task,
        key: Key,
        responder: Responder | None,
        store: RolloutStore,
        nodes_tried: list[object],
    ) -> Rollout:
        """Make one try at a rollout, with a new environment and a new record of turns."""
        recipe = self.recipe
        limits = recipe.agent_for(task.kind)
        if task.limits.max_turns:
            limits = limits.model_copy(update={"max_turns": min(limits.max_turns, task.limits.max_turns)})
        # Every try has the same seed, so that retrying does not search for a reply that scores.
        seed = derive_seed(recipe.seed, key.task, key.attempt, key.group)
        while True:
            check_budget(responder)
            model = RecordingModel(responder, recipe.sampling, limits, seed)
            async with self._reserve(task, nodes_tried) as make:
                agent = self.agents[task.kind]
                rollout = await run_one(task, key, agent, model, make, limits.timeout, store.artifacts(key))
            # The responder may have found out meanwhile that the chat server has no tool calls. The rollout
            # is then played again without them, which does not count as a retry.
            if not responder or responder.native_tools == model.native_tools:
                break
        if rollout.error is not None:
            check_budget(responder)
        return rollout
