"""The interfaces between the packages.

An `Agent` owns its loop. It asks a `Model` for replies and acts on an `Environment`, which is the live side
of one task and may hold a `Sandbox`. A local model turns messages into token ids with a `Renderer`.

These are structural protocols, so an implementation needs the methods but no base class.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

from shellcamp.core.records import Message, Result, Tool
from shellcamp.core.scoring import Score
from shellcamp.core.task import MAIN, Healthcheck, Network, Task


class Process(Protocol):
    """A program that runs in a sandbox.

    Its stdout is its output. Its stderr is a channel for records to the host, each ended by a NUL byte.
    """

    def send(self, data: bytes) -> None:
        """Write to the program's standard input."""

    async def receive(self) -> bytes | None:
        """Wait for the next record. Return None once the program has ended."""

    def take_output(self) -> str:
        """Return the output since the last call, cut to its head and tail if it is very long."""

    async def wait(self) -> int:
        """Wait until the program has ended, and return its exit status."""

    async def kill(self, spare: Collection[int] = (), *, jobs: bool = True) -> None:
        """End the program and its children. Daemons survive, as do the processes below the pids in `spare`.

        If `jobs` is false, the program's background jobs survive too.
        """


class Sandbox(Protocol):
    """An isolated machine in which the code of a task or a model runs.

    Relative paths start at `workdir`. A command that fails gives a `Result`. A fault of the host raises
    SandboxError, and a file that is missing or cannot be used raises OSError.
    """

    @property
    def workdir(self) -> str:
        """The directory in which commands start."""

    @property
    def warnings(self) -> Sequence[str]:
        """What the task asked for and this sandbox does not enforce."""

    @property
    def notes(self) -> Sequence[str]:
        """The ways in which this back end guards less than the native one."""

    @property
    def healthcheck(self) -> Healthcheck | None:
        """The health check that the image itself declares, if the caller has to wait for one."""

    @property
    def env(self) -> Mapping[str, str]:
        """The environment variables that the image and the task set."""

    async def start(self) -> None:
        """Start the sandbox. Call this before any other method but `close`."""

    async def spawn(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, user: str | None = None
    ) -> Process:
        """Start a program, and return without waiting for it to end."""

    async def spawn_python(self, package: Path, arguments: Sequence[str]) -> Process:
        """Run one of shellcamp's packages as `python3 -m` would, with a fixed hash seed.

        `package` is its folder on the host. To save time, the back end may fork a running interpreter.
        """

    async def exec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        service: str = MAIN,
    ) -> Result:
        """Run a command in a new bash without input, and wait for it. Its stderr is part of the output.

        After `timeout` seconds the command is killed, and the result says so. In a task with several
        containers, `service` names the Compose service to run it in.
        """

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
        """Run a task's test.sh. Return its result, and the content of the files that grading reads, by name.

        `tests` and `witness` are tar archives, which are unpacked first. The witness is shellcamp's code that
        watches the tests for tampering. The files that are returned are the reward files and the witness's
        journal. If `services` is false, the tests need none of the sandbox's running processes, so a back end
        may pause them all.
        """

    async def read(self, path: str) -> bytes:
        """Return the content of a regular file."""

    async def write(self, path: str, data: bytes, mode: int = 0o644) -> None:
        """Create or replace a file."""

    async def put(self, archive: IO[bytes], folder: str) -> None:
        """Unpack a tar archive into a folder of the sandbox."""

    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None:
        """Write a file or a folder to a tar archive, under the last part of its path."""

    async def written(self) -> Collection[str]:
        """Return the paths of the files and links that differ from the image's."""

    async def touched(self) -> Collection[str]:
        """Return every path that may differ from the image's, including folders.

        For a path that was removed, either the path or its folder is listed.
        """

    async def in_image(self, path: str) -> bool:
        """Tell whether the image had this path before the sandbox started."""

    async def lingering(self) -> bool:
        """Tell whether anything but idle shells is running.

        Where that cannot be told, the answer is False.
        """

    async def set_network(self, network: Network) -> None:
        """Change what the running sandbox may reach over the network."""

    async def interact(self, user: str | None) -> int:
        """Connect the user's terminal to a bash in the sandbox, and return its exit status when it ends."""

    async def close(self) -> None:
        """End all of the sandbox's processes, and remove it."""


class Environment(Protocol):
    """The live side of one task, for one rollout: its tools, perhaps a sandbox, and its grading.

    It is started, used through `call`, graded and closed, in that order. An agent uses only `instruction`,
    `tools` and `call`.
    """

    @property
    def instruction(self) -> str:
        """What the agent is asked to do now."""

    @property
    def tools(self) -> Sequence[Tool]:
        """The tools that the agent may call."""

    @property
    def warnings(self) -> Sequence[str]:
        """How this environment departs from what the task asks for. The rollout stores them."""

    async def start(self) -> None:
        """Set up all that the agent needs, such as a sandbox."""

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """Use a tool. A call that fails or takes more than `timeout` seconds still gives a `Result`.

        If the caller is cancelled, the tool's work ends with it.
        """

    async def solve(self) -> Result:
        """Apply the task's reference solution.

        Only `oracle` may call this, the agent that checks a task by running its solution.
        """

    async def grade(self) -> Sequence[Score]:
        """Grade the agent's work. The score named `reward`, or the only score, is the rollout's reward."""

    async def close(self) -> None:
        """Release all that the environment holds. This is called once, even if `start` failed."""


@runtime_checkable
class Stepped(Protocol):
    """What an environment may add, to give the agent several instructions in turn.

    Each instruction, with its grading, is one step of the task.
    """

    @property
    def agent_seconds(self) -> float | None:
        """The agent's time for the present instruction, or None if it has no limit."""

    async def next_step(self) -> bool:
        """Ready the next instruction, and tell whether there is one. This is called after each `grade`."""


@runtime_checkable
class Inspected(Protocol):
    """What an environment may add, to tell what the agent left behind."""

    @property
    def tampering(self) -> Sequence[str]:
        """What grading found that the agent did to cheat."""

    @property
    def notes(self) -> Sequence[str]:
        """Remarks for the rollout to store, which do not affect its score."""

    def save_artifacts(self, folder: Path) -> None:
        """Write the files that were taken from the sandbox into a folder of the host."""


class EnvironmentFactory(Protocol):
    """A function that makes the environment of each rollout."""

    def __call__(self, task: Task, /) -> Environment:
        """Make a new environment for the task. The caller starts and closes it."""


class Renderer(Protocol):
    """Turns messages into the token ids of one model, and that model's ids back into messages.

    RL must train on the very ids that were sampled, and encoding their text again may give other ids. So a
    conversation is rendered once, and then only extended.
    """

    @property
    def native_tools(self) -> bool:
        """Whether the model's chat template has tool calls."""

    @property
    def stop_ids(self) -> Sequence[int]:
        """The ids of the tokens that end a reply."""

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """Return the ids of the prompt that asks for the reply to these messages."""

    def extend(self, reply_ids: Sequence[int], messages: Sequence[Message]) -> list[int] | None:
        """Return the ids that follow a reply, to add `messages` and ask for the next reply.

        Return None if they cannot simply be appended. The whole conversation must then be rendered again.
        """

    def parse(self, prompt: Sequence[int], reply_ids: Sequence[int], tools: Sequence[Tool]) -> Message:
        """Read the ids that were sampled after `prompt` as a message, with its reasoning and tool calls."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, including that of control tokens."""

    def write(self, prompt: Sequence[int], reply: Message) -> list[int]:
        """Return the ids that a model would sample after `prompt` to give this reply. This undoes `parse`."""


class Model(Protocol):
    """What an agent talks to: messages go in, and a reply comes out. Every call is recorded as a turn."""

    @property
    def native_tools(self) -> bool:
        """Whether the model has tool calls of its own. If not, an agent should ask for code blocks."""

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, aside: bool = False
    ) -> Message:
        """Return the model's reply to the whole conversation so far.

        When a budget of turns, tokens or context is spent, this raises LimitReached, which an agent should
        not catch. Set `aside` when asking for text, such as a summary, and not for the agent's next action.
        """


class Agent(Protocol):
    """The loop around a model: its prompt, how a reply becomes an action, and when to stop.

    One agent serves many rollouts at once, so it must not keep a rollout's state in its attributes.
    """

    async def run(self, environment: Environment, model: Model) -> str:
        """Work on the environment's instruction, and return the stop reason, such as "submitted"."""


class Progress(Protocol):
    """A function through which long work tells the user how far it has come."""

    def __call__(self, stage: str, done: int, total: int, note: str = "") -> None:
        """Report that `done` of the `total` items of a stage are finished."""


def no_progress(stage: str, done: int, total: int, note: str = "") -> None:
    """Show nothing. This is the `Progress` of a caller that wants none."""
