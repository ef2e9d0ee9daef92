"""The seams between layers."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

from shellcamp.core.records import Message, Result, Tool
from shellcamp.core.scoring import Score
from shellcamp.core.task import MAIN, Healthcheck, Network, Task


class Process(Protocol):
    """A program in a sandbox. Its stdout is output; its stderr carries NUL-ended records."""

    def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes | None:
        """The next record, or None once the program has ended."""

    def take_output(self) -> str:
        """Output since the last call, cut to its head and tail if it is very long."""

    async def wait(self) -> int: ...

    async def kill(self, spare: Collection[int] = (), *, jobs: bool = True) -> None:
        """End the program and its children, except daemons and those below the pids in `spare`.

        Without `jobs`, its background jobs live on too.
        """


class Sandbox(Protocol):
    """Relative paths start at `workdir`. A fault of the host is a SandboxError, one of a file an OSError."""

    @property
    def workdir(self) -> str: ...

    @property
    def warnings(self) -> Sequence[str]:
        """What was asked for and is not enforced."""

    @property
    def notes(self) -> Sequence[str]:
        """Where this back end guards less than the native one."""

    @property
    def healthcheck(self) -> Healthcheck | None:
        """The image's own."""

    @property
    def env(self) -> Mapping[str, str]: ...

    async def start(self) -> None: ...

    async def spawn(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, user: str | None = None
    ) -> Process: ...

    async def spawn_python(self, package: Path, arguments: Sequence[str]) -> Process:
        """Run a package of ours as `python3 -m` would, with a fixed hash seed. It may be a fork."""

    async def exec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        service: str = MAIN,
    ) -> Result: ...

    async def verify(
        self,
        tests: IO[bytes],
        witness: IO[bytes],
        *,
        timeout: float,
        env: Mapping[str, str],
        user: str | None,
        services: bool = True,
    ) -> tuple[Result, dict[str, bytes]]:
        """Unpack two tar archives and run test.sh. Return its reward files and the witness's journal.

        Without `services` the tests need no process that is running, so a back end may pause them all.
        """

    async def read(self, path: str) -> bytes: ...

    async def write(self, path: str, data: bytes, mode: int = 0o644) -> None: ...

    async def put(self, archive: IO[bytes], folder: str) -> None:
        """Unpack a tar archive."""

    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None:
        """Write a file or a folder to a tar archive, under the last part of its path."""

    async def written(self) -> Collection[str]:
        """The files and links that differ from the image's."""

    async def touched(self) -> Collection[str]:
        """Every path that may differ from the image's, folders too. A removed path or its folder is one."""

    async def in_image(self, path: str) -> bool: ...

    async def lingering(self) -> bool:
        """Is anything running but idle shells? False where that cannot be told."""

    async def set_network(self, network: Network) -> None: ...

    async def interact(self, user: str | None) -> int:
        """Give this program's terminal a bash, until that ends."""

    async def close(self) -> None: ...


class Environment(Protocol):
    """The live side of one task, for one rollout."""

    @property
    def instruction(self) -> str: ...

    @property
    def tools(self) -> Sequence[Tool]: ...

    @property
    def warnings(self) -> Sequence[str]: ...

    async def start(self) -> None: ...

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """Use a tool. If the caller is cancelled, the tool's work ends with it."""

    async def solve(self) -> Result:
        """Apply the reference solution. For the oracle only."""

    async def grade(self) -> Sequence[Score]:
        """The score named `reward`, or the only one, is the rollout's reward."""

    async def close(self) -> None:
        """Called once, even when `start` failed."""


@runtime_checkable
class Stepped(Protocol):
    """What an environment may add, to give the agent several instructions in turn."""

    @property
    def agent_seconds(self) -> float | None: ...

    async def next_step(self) -> bool:
        """After `grade`: ready the next instruction, if there is one."""


@runtime_checkable
class Inspected(Protocol):
    """What an environment may add, to tell what the agent left behind."""

    @property
    def tampering(self) -> Sequence[str]: ...

    @property
    def notes(self) -> Sequence[str]: ...

    def save_artifacts(self, folder: Path) -> None: ...


class EnvironmentFactory(Protocol):
    def __call__(self, task: Task, /) -> Environment: ...


class Renderer(Protocol):
    @property
    def native_tools(self) -> bool: ...

    @property
    def stop_ids(self) -> Sequence[int]: ...

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """The prompt for the next reply."""

    def extend(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int] | None:
        """The ids that follow a reply to add `messages`, or None if all must be rendered again."""

    def parse(self, prompt: Sequence[int], reply_ids: Sequence[int], tools: Sequence[Tool]) -> Message: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        """The ids that a model would sample after `prompt` to give this reply."""


class Model(Protocol):
    @property
    def native_tools(self) -> bool: ...

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, aside: bool = False
    ) -> Message:
        """Raises LimitReached when a budget is spent. Agents let that pass.

        `aside` marks a request for text, such as a summary, and not for the next action.
        """


class Agent(Protocol):
    async def run(self, environment: Environment, model: Model) -> str:
        """Work on the task, and return the stop reason. One agent serves many rollouts at once."""


class Progress(Protocol):
    def __call__(self, stage: str, done: int, total: int, note: str = "") -> None: ...


def no_progress(stage: str, done: int, total: int, note: str = "") -> None:
    """Show nothing."""
