"""Run the real RL loop on a virtual clock, with stand-ins for the learner, the sampler and the episodes.

The loop, the pool of groups, the runner's slots, the rewards and the examples are the product's own.
`scheduling.py` measures with this, and the tests of the pool use it too.
"""

import asyncio
import selectors
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.records import Example, Key, Message, Rollout, Turn
from shellcamp.core.task import Task
from shellcamp.recipe import Recipe
from shellcamp.rollout.runner import Runner
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.groups import GroupSource
from shellcamp.train.order import WeightedSet
from shellcamp.train.rl import RlLoop

OWN_ENVIRONMENT = "shellcamp.environments.own:PlainEnvironment"
"""A value for `rollout.environment` with which a runner looks for no sandbox."""
_REPLY = Message(role="assistant", content="done")


class _SkippingSelector(selectors.DefaultSelector):
    """A selector that moves its clock forward where another would wait."""

    now = 0.0
    real_waits = 0

    def select(self, timeout: float | None = None) -> list[Any]:
        if self.real_waits:
            return super().select(0 if timeout == 0 else None)
        if timeout is None:
            raise RuntimeError("deadlock: everything waits, and no timer is set")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop in which sleeping takes no real time, and work takes no virtual time."""

    def __init__(self) -> None:
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)

    def time(self) -> float:
        return self._skipping.now

    @contextmanager
    def really_waiting(self) -> Iterator[None]:
        """Stop the clock, and attend to sockets, while the block waits for another process."""
        self._skipping.real_waits += 1
        try:
            yield
        finally:
            self._skipping.real_waits -= 1

    def run_in_executor(self, executor: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        done = self.create_future()
        done.set_result(function(*arguments))
        return done


def run_virtually(work: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine on a virtual clock that starts at 0, and return its result."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(work)


def now() -> float:
    """Return the time of the running loop's clock."""
    return asyncio.get_running_loop().time()


class ScriptedLearner:
    """Both the `Trainer` and the `Policy` of a loop. A step only takes its time."""

    def __init__(self, step_seconds: float) -> None:
        self.step_seconds = step_seconds
        self.version = 0
        self.on_batch: Callable[[Sequence[Example]], None] = lambda examples: None

    async def step(self, examples: Sequence[Example], loss: Any, **options: Any) -> dict[str, float]:
        self.on_batch(examples)
        await asyncio.sleep(self.step_seconds)
        return {"logprob_gap": 0.0}

    async def update(self, version: int) -> dict[str, float]:
        self.version = version
        return {}

    def learning(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def reset_optimizer(self) -> None:
        """There is no optimizer."""

    async def save(self, folder: Path) -> None:
        """There are no weights to save."""

    async def load(self, folder: Path) -> None:
        """There are no weights to load."""


class ScriptedRunner(Runner):
    """A runner whose episodes are `play`, which takes its time and returns the reward, or None for an error.

    A rollout has one turn. Its prompt is its group's position, and its one sampled id is the policy version
    at which it began, so an example tells where it came from.
    """

    def __init__(
        self, recipe: Recipe, learner: ScriptedLearner, play: Callable[[Key], Awaitable[float | None]]
    ) -> None:
        super().__init__(recipe)
        self._learner, self._play = learner, play

    async def _try(self, task: Task, key: Key, *arguments: Any, **options: Any) -> Rollout:
        version = self._learner.version
        reward = await self._play(key)
        if reward is None:
            return Rollout(key=key, stop="error", error="scripted", error_kind="task")
        turn = Turn(
            reply=_REPLY,
            prompt_ids=(key.group,),
            sampled_ids=(version,),
            logprobs=(0.0,),
            versions=(version, version),
        )
        return Rollout(key=key, turns=(turn,), stop="submitted", reward=reward)


class MemoryStore(RolloutStore):
    """A store that keeps its rollouts in memory."""

    def __init__(self) -> None:
        super().__init__(Path("rollouts"))
        self.kept: dict[Key, Rollout] = {}

    def put(self, rollout: Rollout) -> None:
        self.kept[rollout.key] = rollout

    def get(self, key: Key) -> Rollout | None:
        return self.kept.get(key)

    def rows(self) -> list[Any]:
        return [SimpleNamespace(**dict(key), reward=rollout.reward) for key, rollout in self.kept.items()]


def numbered_tasks(numbers: Iterable[int]) -> list[Task]:
    """Return a task for each number, which is its name."""
    return [
        Task(name=str(number), family=str(number), digest="", instruction="Mend the build.", path=Path())
        for number in numbers
    ]


async def train(
    runner: Runner,
    learner: ScriptedLearner,
    tasks: Sequence[Task],
    store: StageStore,
    *,
    responder: Any = None,
    progress: Progress = no_progress,
) -> None:
    """Run the RL of the runner's recipe, or resume it from `store`."""
    settings = runner.recipe.rl
    source = GroupSource([WeightedSet(tasks)], settings, runner, responder, store.rollouts)
    await RlLoop(source, settings, 1.0, learner, learner, store, progress).run()
