"""The process on a node: takes files in, readies images, and holds its rollouts' environments."""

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


@dataclass(frozen=True)
class NodeSetup:
    recipe: Recipe
    version: str
    variables: Mapping[str, str]
    """The driver's values for `sandbox.allow_env`."""
    images: Mapping[str, tuple[str, str]]
    """Substitutes that were sent, each as a parcel's key and the name in it."""
    code: str | None


@dataclass(frozen=True)
class EnvironmentState:
    """An environment's properties."""

    instruction: str = ""
    tools: tuple[Tool, ...] = ()
    warnings: tuple[str, ...] = ()
    agent_seconds: float | None = None
    tampering: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass
class _Live:
    environment: EnvironmentWrapper
    task: Task
    origin: Path
    held: IO[bytes]
    calls: dict[int, "asyncio.Task[Any]"] = field(default_factory=dict)
    cancelled: set[int] = field(default_factory=set)

    def view(self) -> EnvironmentState:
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
    def __init__(self) -> None:
        self._live: dict[str, _Live] = {}
        self._files: dict[str, IO[bytes]] = {}
        self._held = ExitStack()
        self._environments: EnvironmentMaker | None = None

    async def handle(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self, f"_{method}")(*arguments)
        except (Exception, asyncio.CancelledError) as error:
            return SerializedError.of(error)

    async def _greet(self, wanted: str) -> None:
        if (own := version("shellcamp")) != wanted:
            raise ShellcampError(f"it has shellcamp {own}, and the driver has {wanted}; install the same")
        self._shelf = NodeCache()

    async def _set_up(self, setup: NodeSetup) -> None:
        os.environ["SHELLCAMP_CACHE"] = str(cache_folder())  # The driver's HOME may be among the variables.
        for name in setup.recipe.sandbox.allow_env:
            os.environ.pop(name, None)
        os.environ.update(setup.variables)
        sent = {name: str(self._keep(key) / entry) for name, (key, entry) in setup.images.items()}
        sandbox = setup.recipe.sandbox.model_copy(update={"images": setup.recipe.sandbox.images | sent})
        recipe = setup.recipe.model_copy(update={"sandbox": sandbox})
        if setup.code:
            sys.path.insert(0, str(self._keep(setup.code)))
        elif (check := _OBSTACLES.get(sandbox.backend)) and (obstacle := check()):
            raise SandboxError(f"{obstacle}; run `shellcamp doctor` there, or change sandbox.backend")
        self._environments = make_environments(recipe)

    def _keep(self, key: str) -> Path:
        self._held.enter_context(self._shelf.hold(key))
        return self._shelf.folder / key

    async def _write(self, name: str, data: bytes) -> None:
        if name not in self._files:
            self._files[name] = scratch_file()
        self._files[name].write(data)

    async def _read(self, name: str) -> bytes:
        return self._files[name].read(bundles.CHUNK_BYTES)

    async def _shelve(self, name: str, key: str) -> None:
        await asyncio.to_thread(self._shelf.put, key, self._files[name])

    async def _drop(self, name: str) -> None:
        if file := self._files.pop(name, None):
            file.close()

    async def _prepare(self, task: Task, key: str) -> str | None:
        """Why it cannot run, if so."""
        with self._shelf.hold(key):
            assert self._environments, "the node is set up first"
            here = self._environments.checked(bundles.moved(task, self._shelf.folder / key))
            here = here if here.refusal else await self._environments.ready(here)
            return here.refusal and here.refusal.replace(str(here.path), str(task.path))

    async def _open(self, name: str, task: Task, key: str) -> None:
        with ExitStack() as undo:
            held = undo.enter_context(self._shelf.hold(key))
            here = bundles.moved(task, self._shelf.folder / key)
            assert self._environments, "the node is set up first"
            if refusal := self._environments.checked(here).refusal:
                # Another node took the task, so this one is at fault.
                raise SandboxError(refusal.replace(str(here.path), str(task.path)))
            self._live[name] = _Live(
                EnvironmentWrapper(self._environments(here), here), here, task.path, held
            )
            undo.pop_all()

    async def _use(
        self, name: str, number: int, method: str, *arguments: Any
    ) -> tuple[Any, EnvironmentState]:
        live = self._live[name]
        if number in live.cancelled:  # Calls may overtake each other.
            raise asyncio.CancelledError
        call = live.calls[number] = asyncio.create_task(_apply(live.environment, method, arguments))
        try:
            with _named_as_on_the_driver(live):
                return await call, live.view()
        finally:
            del live.calls[number]

    async def _cancel(self, name: str, number: int) -> None:
        """Returns once the work has ended."""
        self._live[name].cancelled.add(number)
        if call := self._live[name].calls.get(number):
            call.cancel()
            await asyncio.wait([call])

    async def _pack_artifacts(self, name: str) -> bool:
        """If there are any, they can then be read under that name."""
        environment = self._live[name].environment
        with tempfile.TemporaryDirectory() as temporary:
            environment.save_artifacts(folder := Path(temporary, "artifacts"))
            if folder.exists():
                self._files[name] = await asyncio.to_thread(bundles.of_folder(folder).pack)
        return name in self._files

    async def _close(self, name: str) -> None:
        if name in self._live:
            for number in list(self._live[name].calls):
                await self._cancel(name, number)
            await self._drop(name)
            with (live := self._live.pop(name)).held:
                await live.environment.close()

    async def _stop(self) -> None:
        if self._environments:
            await asyncio.to_thread(self._environments.close)


async def _apply(environment: Environment, method: str, arguments: tuple[Any, ...]) -> Any:
    if method == "call":
        return await environment.call(arguments[0], arguments[1], timeout=arguments[2])
    result = await getattr(environment, method)()
    return tuple(result) if method == "grade" else result


@contextmanager
def _named_as_on_the_driver(live: _Live) -> Iterator[None]:
    try:
        yield
    except ShellcampError as error:
        error.args = (str(error).replace(str(live.task.path), str(live.origin)),)
        raise


@dataclass(frozen=True)
class SerializedError:
    name: str
    text: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> "SerializedError":
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        return cls(type(error).__name__, str(error), pickled)

    def error(self) -> Exception:
        with suppress(Exception):  # The user's own may not survive pickling.
            if isinstance(error := pickle.loads(self.pickled), Exception):
                return error
        stand_in: Exception = type(self.name, (Exception,), {})(self.text)
        return stand_in
