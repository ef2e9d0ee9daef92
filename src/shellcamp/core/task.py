"""What a task asks for, with every default and override already applied."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from shellcamp.core.openenv import Remote

MAIN = "main"
"""The Compose service that the agent works in."""
PYTHON_IMAGE = "host-python"
"""The image of tool and question tasks: `host`, with this Python and pydantic. It needs no download."""
Kind = Literal["terminal", "tools", "question", "openenv"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Network(Record):
    mode: Literal["public", "no-network", "allowlist"] = "no-network"
    hosts: tuple[str, ...] = ()


class Limits(Record):
    agent_seconds: float | None = None
    verifier_seconds: float = 600
    max_turns: int | None = None
    """How many replies the task allows the model. The agent's own limit holds where that is lower."""
    network: bool = False
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    gpus: int = 0
    gpu_types: tuple[str, ...] = ()


class Healthcheck(Record):
    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class Container(Record):
    """What one sandbox is made from."""

    image: str = ""
    dockerfile: Path | None = None
    bases: tuple[str, ...] = ()
    """The images that the Dockerfile names."""
    compose: Path | None = None
    files: Path | None = None
    """A folder to copy into the working directory."""
    build_seconds: float = 600
    limits: Limits = Limits()
    network: Network = Network()
    later_networks: tuple[Network, ...] = ()
    """Those that its phases switch to."""
    workdir: str | None = None
    env: dict[str, str] = {}
    healthcheck: Healthcheck | None = None

    @property
    def network_modes(self) -> set[str]:
        return {network.mode for network in (self.network, *self.later_networks)}


SESSION_CONTAINER = Container(image=PYTHON_IMAGE, workdir="/work", limits=Limits(memory_mb=2048))
"""Where a Python session runs that has no sandbox of the task to run in."""


class Phase(Record):
    seconds: float | None = None
    user: str | None = None
    network: Network = Network()
    env: dict[str, str] = {}


class Artifact(Record):
    source: str
    destination: str | None = None
    exclude: tuple[str, ...] = ()
    service: str = MAIN


class Hook(Record):
    command: str
    service: str = MAIN
    timeout_sec: float = 60
    user: str | None = None


class References(Record):
    """Commands that do what a task asks. The agent is graded by whether it has the effect of one of them."""

    commands: tuple[str, ...]
    undecidable: str = ""
    """Why the effect cannot tell right from wrong, if that is known. Such a task gets no verdict."""
    lax_state: str = ""
    """A command that describes the files as the benchmark's own, laxer rule sees them."""


class Step(Record):
    """An instruction and its verdict. Most tasks have one, without a name."""

    name: str = ""
    instruction: str
    agent: Phase
    verifier: Phase
    tests: tuple[Path, ...]
    """Folders to lay over /tests, in order."""
    solution: Path
    files: Path | None = None
    healthcheck: Healthcheck | None = None
    collect: tuple[Hook, ...] = ()
    artifacts: tuple[Artifact, ...] = ()
    separate: Container | None = None
    """The verifier's own sandbox."""
    min_reward: dict[str, float] = {}
    setup: tuple[str, ...] = ()
    """Scripts that run before the agent starts, and leave no file of their own behind."""
    shell_setup: str = ""
    """A command that runs in the agent's own shell before it starts, to set a variable or a directory."""
    answer: bool = False
    """Whether the agent must hand in an answer, which the tests then get."""
    references: References | None = None
    """These take the place of the tests."""


class Question(Record):
    answer: str
    """The true answer. For a multiple-choice question it is the letter of the right choice."""
    choices: dict[str, str] = {}
    """The text of each choice, by its letter."""
    matching: Literal["careful", "gaia"] = "careful"
    """The rule by which answers are compared."""
    file: Path | None = None
    """An attachment, for the sandbox's working directory."""
    solution: tuple[str, ...] = ()
    """Python, a cell for each turn, that finds the answer. For demonstrations."""


class Task(Record):
    name: str
    family: str
    digest: str
    instruction: str
    path: Path
    origin: Path | None = None
    """The folder in another format that `path` was converted from."""
    kind: Kind = "terminal"
    limits: Limits = Limits()
    image: str = ""
    workdir: str = "/"
    env: dict[str, str] = {}
    solution_env: dict[str, str] = {}
    metadata: dict[str, Any] = {}
    refusal: str | None = None
    """Why the task cannot run. It stays in its set, so that reports count it."""
    container: Container = Container()
    steps: tuple[Step, ...] = ()
    final_step_decides: bool = False
    question: Question | None = None
    remote: Remote | None = None
    """The server that plays it. Such a task has no files, and its `path` only names it."""

    @property
    def containers(self) -> list[Container]:
        return [self.container, *(step.separate for step in self.steps if step.separate)]

    @property
    def images(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(name for each in self.containers for name in (each.image, *each.bases) if name)
        )

    @property
    def wants_answer(self) -> bool:
        """Whether it is a terminal task that ends in an answer."""
        return any(step.answer for step in self.steps)

    def with_time_of_at_least(self, agent: float, verifier: float) -> "Task":
        def raised(phase: Phase, least: float) -> Phase:
            return phase.model_copy(update={"seconds": phase.seconds and max(phase.seconds, least)})

        limits = {
            "agent_seconds": self.limits.agent_seconds and max(self.limits.agent_seconds, agent),
            "verifier_seconds": max(self.limits.verifier_seconds, verifier),
        }
        steps = tuple(
            step.model_copy(
                update={"agent": raised(step.agent, agent), "verifier": raised(step.verifier, verifier)}
            )
            for step in self.steps
        )
        return self.model_copy(update={"limits": self.limits.model_copy(update=limits), "steps": steps})
