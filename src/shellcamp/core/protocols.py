"""The seams between layers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from shellcamp.core.records import Message, Result, Sample, Score, Task, Tool
from shellcamp.core.settings import SamplingSettings


class Process(Protocol):
    """A program in a sandbox. Its stdout is output; its stderr carries NUL-ended records."""

    def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes | None:
        """The next record, or None once the program has ended."""

    def take_output(self) -> str:
        """Output since the last call, cut to its head and tail if it is very long."""

    async def wait(self) -> int: ...

    def spare_running(self) -> None:
        """Exempt from `kill` the children that are running now."""

    async def kill(self) -> None:
        """End the program and its children, except daemons and those spared."""


class Sandbox(Protocol):
    warnings: Sequence[str]
    """Limits that were asked for and are not enforced."""

    async def start(self) -> None: ...

    async def spawn(self, argv: Sequence[str], *, env: Mapping[str, str] | None = None) -> Process: ...

    async def exec(
        self, command: str, *, timeout: float | None = None, env: Mapping[str, str] | None = None
    ) -> Result: ...

    async def verify(
        self, command: str, *, tests: Path, timeout: float, env: Mapping[str, str] | None = None
    ) -> tuple[Result, dict[str, bytes]]:
        """Run a command that alone sees `tests` at /tests. Return the reward files that it wrote."""

    async def read(self, path: str) -> bytes: ...

    async def write(self, path: str, data: bytes, mode: int = 0o644) -> None: ...

    async def upload(self, folder: Path, path: str, *, scripts: bool = False) -> None:
        """Copy a folder in. With `scripts`, shell scripts get run bits and lose any BOM or CRLF."""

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


class EnvironmentFactory(Protocol):
    def __call__(self, task: Task, /) -> Environment: ...


class Sampler(Protocol):
    async def sample(
        self, prompt: Sequence[int], settings: SamplingSettings, *, stop: Sequence[int], seed: int
    ) -> Sample: ...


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

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        """The ids that a model would sample after `prompt` to give this reply."""


class Model(Protocol):
    @property
    def native_tools(self) -> bool: ...

    async def reply(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Message:
        """Raises LimitReached when a budget is spent. Agents let that pass."""


class Agent(Protocol):
    async def run(self, environment: Environment, model: Model) -> str:
        """Work on the task, and return the stop reason. One agent serves many rollouts at once."""


class Progress(Protocol):
    def __call__(self, stage: str, done: int, total: int, note: str = "") -> None: ...


def no_progress(stage: str, done: int, total: int, note: str = "") -> None:
    """Show nothing."""
