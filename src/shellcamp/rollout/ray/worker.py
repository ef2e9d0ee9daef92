"""The process on a node, which receives files, prepares images, and holds its rollouts' environments.

The driver is the process that runs the recipe. It sends files as bundles (see `bundles.py`), which the node
caches by their keys.
"""

import asyncio
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from shellcamp.core.errors import SandboxError, ShellcampError
from shellcamp.core.files import cache_folder
from shellcamp.core.protocols import Environment
from shellcamp.core.records import Tool
from shellcamp.core.task import Task
from shellcamp.environments.maker import EnvironmentMaker
from shellcamp.environments.wrapper import EnvironmentWrapper
from shellcamp.recipe import Recipe
from shellcamp.rollout.making import make_environments
from shellcamp.rollout.ray import bundles
from shellcamp.rollout.ray.node_cache import NodeCache
from shellcamp.sandbox.archives import scratch_file
from shellcamp.sandbox.backend import docker_obstacle, native_obstacle

_OBSTACLES: dict[str, Callable[[], str | None]] = {"native": native_obstacle, "docker": docker_obstacle}
"""For each back end, the function that says why it cannot run on this machine, if it cannot."""


@dataclass(frozen=True)
class NodeSetup:
    """What the driver tells a node before the first task."""

    recipe: Recipe
    version: str
    """The driver's version of shellcamp, which the node must have too."""
    variables: Mapping[str, str]
    """The driver's values for `sandbox.allow_env`."""
    images: Mapping[str, tuple[str, str]]
    """The local images of `sandbox.images`: for each name, its bundle's key and its entry in that bundle."""
    code: str | None
    """The key of the bundle that holds the user's own environment, if there is one."""


@dataclass(frozen=True)
class EnvironmentState:
    """The values of an environment's properties, which go to the driver with the result of every call."""

    instruction: str = ""
    tools: tuple[Tool, ...] = ()
    warnings: tuple[str, ...] = ()
    agent_seconds: float | None = None
    tampering: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class SerializedError:
    """An error on its way from a node to the driver. Its type decides who is to blame, so that is kept."""

    name: str
    text: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> "SerializedError":
        """Serialise an error. If it cannot be pickled, only its class's name and its text are kept."""
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        return cls(type(error).__name__, str(error), pickled)

    def error(self) -> Exception:
        """Return the original error, or else one with the same class name and text."""
        with suppress(Exception):  # An error of the user's own may not survive pickling.
            error = pickle.loads(self.pickled)
            if isinstance(error, Exception):
                return error
        stand_in: Exception = type(self.name, (Exception,), {})(self.text)
        return stand_in


@dataclass
class _OpenEnvironment:
    """One rollout's environment on this node, and the calls that are at work in it."""

    environment: EnvironmentWrapper
    task: Task
    """The task with the paths of this node."""
    origin: Path
    """The task's path on the driver."""
    held: IO[bytes]
    """The lock that keeps the task's files in the node's cache."""
    calls: dict[int, "asyncio.Task[Any]"] = field(default_factory=dict)
    cancelled: set[int] = field(default_factory=set)

    def state(self) -> EnvironmentState:
        environment = self.environment
        return EnvironmentState(
            environment.instruction,
            tuple(environment.tools),
            tuple(environment.warnings),
            environment.agent_seconds,
            tuple(environment.tampering),
            tuple(environment.notes),
        )


class NodeWorker:
    """The Ray actor on a node. The driver reaches all its methods through `handle`.

    The driver chooses a `name` for each environment and each file in transit. A `key` is that of a bundle.
    """

    def __init__(self) -> None:
        self._opened: dict[str, _OpenEnvironment] = {}
        self._files: dict[str, IO[bytes]] = {}
        self._held = ExitStack()
        self._environments: EnvironmentMaker | None = None

    async def handle(self, method: str, *arguments: Any) -> Any:
        """Call the method `_METHOD`. An error is returned and not raised, so that Ray does not wrap it."""
        try:
            return await getattr(self, f"_{method}")(*arguments)
        except (Exception, asyncio.CancelledError) as error:
            return SerializedError.of(error)

    # Starting and stopping.

    async def _greet(self, wanted: str) -> None:
        """Refuse a driver of another version. This is the first call that a worker gets."""
        if (own := version("shellcamp")) != wanted:
            raise ShellcampError(f"it has shellcamp {own}, and the driver has {wanted}; install the same")
        self._cache = NodeCache()

    async def _set_up(self, setup: NodeSetup) -> None:
        """Take over the driver's variables, substitutes and code. This may raise `MissingBundle`."""
        # The cache's folder is pinned first, since the driver's variables may include a HOME that would move
        # it.
        os.environ["SHELLCAMP_CACHE"] = str(cache_folder())
        for name in setup.recipe.sandbox.allow_env:
            os.environ.pop(name, None)
        os.environ.update(setup.variables)
        sent = {name: str(self._hold_for_run(key) / entry) for name, (key, entry) in setup.images.items()}
        sandbox = setup.recipe.sandbox.model_copy(update={"images": setup.recipe.sandbox.images | sent})
        recipe = setup.recipe.model_copy(update={"sandbox": sandbox})
        if setup.code:
            sys.path.insert(0, str(self._hold_for_run(setup.code)))
        elif sandbox.backend in _OBSTACLES and (obstacle := _OBSTACLES[sandbox.backend]()):
            raise SandboxError(f"{obstacle}; run `shellcamp doctor` there, or change sandbox.backend")
        self._environments = make_environments(recipe)

    def _hold_for_run(self, key: str) -> Path:
        """Keep a bundle in the cache for as long as this process lives, and return its folder."""
        self._held.enter_context(self._cache.hold(key))
        return self._cache.folder / key

    async def _ping(self) -> None:
        """Do nothing. The call fails once this process is gone."""

    async def _stop(self) -> None:
        if self._environments:
            await asyncio.to_thread(self._environments.close)

    # Files in transit, which go in pieces.

    async def _write(self, name: str, data: bytes) -> None:
        if name not in self._files:
            self._files[name] = scratch_file()
        self._files[name].write(data)

    async def _read(self, name: str) -> bytes:
        return self._files[name].read(bundles.CHUNK_BYTES)

    async def _unpack(self, name: str, key: str) -> None:
        await asyncio.to_thread(self._cache.put, key, self._files[name])

    async def _drop(self, name: str) -> None:
        if file := self._files.pop(name, None):
            file.close()

    # Tasks and their environments.

    async def _prepare(self, task: Task, key: str) -> str | None:
        """Make the task's images ready. Return why the task cannot run, if it cannot."""
        with self._cache.hold(key):
            assert self._environments, "the node is set up first"
            here = self._environments.checked(bundles.moved(task, self._cache.folder / key))
            if not here.refusal:
                here = await self._environments.ready(here)
            return here.refusal.replace(str(here.path), str(task.path)) if here.refusal else None

    async def _open(self, name: str, task: Task, key: str) -> None:
        """Make one rollout's environment, without starting it."""
        with ExitStack() as undo:
            held = undo.enter_context(self._cache.hold(key))
            here = bundles.moved(task, self._cache.folder / key)
            assert self._environments, "the node is set up first"
            if refusal := self._environments.checked(here).refusal:
                # The task was admitted earlier, so a refusal now is a fault of this node and not of the task.
                raise SandboxError(refusal.replace(str(here.path), str(task.path)))
            environment = EnvironmentWrapper(self._environments(here), here)
            self._opened[name] = _OpenEnvironment(environment, here, task.path, held)
            undo.pop_all()

    async def _use(
        self, name: str, number: int, method: str, *arguments: Any
    ) -> tuple[Any, EnvironmentState]:
        """Call a method of an environment. The driver may cancel the call by its `number`."""
        opened = self._opened[name]
        if number in opened.cancelled:  # A cancellation may overtake its call.
            raise asyncio.CancelledError
        call = opened.calls[number] = asyncio.create_task(_apply(opened.environment, method, arguments))
        try:
            with _errors_with_the_drivers_paths(opened):
                return await call, opened.state()
        finally:
            del opened.calls[number]

    async def _cancel(self, name: str, number: int) -> None:
        """Cancel a call, and wait until its work has ended."""
        self._opened[name].cancelled.add(number)
        if call := self._opened[name].calls.get(number):
            call.cancel()
            await asyncio.wait([call])

    async def _pack_artifacts(self, name: str) -> bool:
        """Pack an environment's artifacts into a file of the same `name`, and tell whether there are any."""
        environment = self._opened[name].environment
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, "artifacts")
            environment.save_artifacts(folder)
            if folder.exists():
                self._files[name] = await asyncio.to_thread(bundles.of_folder(folder).pack)
        return name in self._files

    async def _close(self, name: str) -> None:
        if name in self._opened:
            for number in list(self._opened[name].calls):
                await self._cancel(name, number)
            await self._drop(name)
            opened = self._opened.pop(name)
            with opened.held:
                await opened.environment.close()


async def _apply(environment: Environment, method: str, arguments: tuple[Any, ...]) -> Any:
    if method == "call":
        tool, tool_arguments, timeout = arguments
        return await environment.call(tool, tool_arguments, timeout=timeout)
    result = await getattr(environment, method)()
    return tuple(result) if method == "grade" else result


@contextmanager
def _errors_with_the_drivers_paths(opened: _OpenEnvironment) -> Iterator[None]:
    """Rewrite an error so that it names the task's folder on the driver, and not the copy on this node."""
    try:
        yield
    except ShellcampError as error:
        error.args = (str(error).replace(str(opened.task.path), str(opened.origin)),)
        raise
