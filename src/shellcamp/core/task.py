"""What a task asks for, with every default and override already applied.

The readers in `environments` make these records from a task's files. Read `Task`, at the end, first.

A terminal task has a `Container` to run in and one or more `Step`s. A step is one instruction with its tests.
It has two `Phase`s: first the agent works, and then the verifier runs, which is the program that grades the
agent's work.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from shellcamp.core.openenv import Remote

MAIN = "main"
"""The name of the agent's container among the services of a Docker Compose file."""
PYTHON_IMAGE = "host-python"
"""The image of tool and question tasks: the host's system programs, with this Python and pydantic.

It needs no download.
"""
Kind = Literal["terminal", "tools", "question", "openenv"]
"""The kinds of task. Only `environments` tests a task's kind: see `environments/kind.py`."""


class Record(BaseModel):
    """The base of the records: a pydantic model that cannot be changed. `model_copy` makes a changed copy."""

    model_config = ConfigDict(frozen=True)


class Network(Record):
    """What a sandbox may reach over the network."""

    mode: Literal["public", "no-network", "allowlist"] = "no-network"
    hosts: tuple[str, ...] = ()
    """The hosts that can be reached in the mode "allowlist"."""


class Limits(Record):
    """The time and resources that a task asks for. None means that the task names no limit."""

    agent_seconds: float | None = None
    """The agent's time in seconds. If the task has several steps, this is the longest of their limits."""
    verifier_seconds: float = 600
    """The verifier's time in seconds. If the task has several steps, this is the last step's limit."""
    max_turns: int | None = None
    """How many replies the task allows the model. The agent's own limit holds where that is lower."""
    network: bool = False
    """Whether the task starts with the public network."""
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    gpus: int = 0
    gpu_types: tuple[str, ...] = ()
    """The models of GPU that the task accepts. If it names none, any will do."""


class Healthcheck(Record):
    """A command that must succeed before the agent starts. It is polled as Docker polls a HEALTHCHECK."""

    command: str
    interval_sec: float = 5
    """The seconds between two tries."""
    timeout_sec: float = 30
    """The seconds that one try may take."""
    start_period_sec: float = 0
    """The seconds at the start in which failures do not count."""
    start_interval_sec: float = 5
    """The seconds between two tries during the start period."""
    retries: int = 3
    """The number of failures after which the check is given up."""


class Container(Record):
    """What one sandbox is made from."""

    image: str = ""
    """The name of a ready-made image, if the task names one."""
    dockerfile: Path | None = None
    bases: tuple[str, ...] = ()
    """The images that the Dockerfile names."""
    compose: Path | None = None
    """The Compose file of a task that has several services."""
    files: Path | None = None
    """A folder to copy into the working directory."""
    build_seconds: float = 600
    """The time that building the image may take."""
    shared_bases: dict[int, float] = {}
    """The Dockerfile's leading parts that other tasks of the set have too, and that are built once for all.

    A key counts the RUN instructions of such a part, and its value is the time that the part may take.
    """
    limits: Limits = Limits()
    network: Network = Network()
    """The network that the sandbox starts with."""
    later_networks: tuple[Network, ...] = ()
    """The other networks that the task's phases switch to."""
    workdir: str | None = None
    """The working directory, or None for the image's own."""
    env: dict[str, str] = {}
    healthcheck: Healthcheck | None = None

    @property
    def network_modes(self) -> set[str]:
        """Every mode of network that the sandbox will be asked for."""
        return {network.mode for network in (self.network, *self.later_networks)}


SESSION_CONTAINER = Container(image=PYTHON_IMAGE, workdir="/work", limits=Limits(memory_mb=2048))
"""The container of a Python session whose task has no sandbox of its own."""


class Phase(Record):
    """The conditions under which the agent, or the verifier, runs during one step."""

    seconds: float | None = None
    """The time limit, or None if there is none."""
    user: str | None = None
    """The user who runs the commands, or None for the image's own."""
    network: Network = Network()
    env: dict[str, str] = {}


class Artifact(Record):
    """A file or a folder that is taken from the sandbox after the agent has finished."""

    source: str
    """Its path in the sandbox."""
    destination: str | None = None
    """Its path among the saved artifacts. By default that is `source` without the leading slash."""
    exclude: tuple[str, ...] = ()
    """Patterns of the entries to leave out."""
    service: str = MAIN
    """The Compose service that it is taken from."""


class Hook(Record):
    """A command that runs before the artifacts are taken, for instance to dump a database to a file."""

    command: str
    service: str = MAIN
    timeout_sec: float = 60
    user: str | None = None


class References(Record):
    """Reference commands, each of which does what a task asks.

    A task that has them has no tests. The agent passes if its work has the same effect as one of them.
    """

    commands: tuple[str, ...]
    undecidable: str = ""
    """Why comparing effects cannot grade this task, if that is known. Its rollouts then get no reward."""
    lax_state: str = ""
    """A command that describes the files as the benchmark's own, laxer rule sees them."""


class Step(Record):
    """One instruction for the agent, and how its work is graded. Most tasks have one step, without a name."""

    name: str = ""
    instruction: str
    agent: Phase
    verifier: Phase
    tests: tuple[Path, ...]
    """Folders to lay over /tests, in order."""
    solution: Path
    """The folder of the reference solution, which need not exist."""
    files: Path | None = None
    """A folder to copy into the working directory when the step begins."""
    healthcheck: Healthcheck | None = None
    collect: tuple[Hook, ...] = ()
    """The commands that run before the artifacts are taken."""
    artifacts: tuple[Artifact, ...] = ()
    separate: Container | None = None
    """The verifier's own sandbox, or None if the verifier runs in the agent's."""
    min_reward: dict[str, float] = {}
    """The least value of each named score with which the agent may go on to the next step."""
    setup: tuple[str, ...] = ()
    """Scripts that run before the agent starts, and leave no file of their own behind."""
    shell_setup: str = ""
    """A command that runs in the agent's own shell before it starts, to set a variable or a directory."""
    answer: bool = False
    """Whether the agent must hand in an answer, which the tests then get."""
    references: References | None = None
    """The reference commands, for a task that is graded by them and not by tests."""


class Question(Record):
    """How a question task is answered and graded. The question's text is the task's instruction."""

    answer: str
    """The true answer. For a multiple-choice question it is the letter of the right choice."""
    choices: dict[str, str] = {}
    """The text of each choice, by its letter."""
    matching: Literal["careful", "gaia"] = "careful"
    """The rule by which answers are compared: shellcamp's own ("careful"), or the GAIA benchmark's."""
    file: Path | None = None
    """An attachment, for the sandbox's working directory."""
    solution: tuple[str, ...] = ()
    """Python that finds the answer, as one block of code for each turn. SFT examples are made from it."""


class Task(Record):
    """One problem for an agent to solve, as it was read from its files. It holds nothing that is running."""

    name: str
    """The name by which rollouts and reports refer to the task."""
    family: str
    """The name that variants of one problem share. By default it is the task's own name."""
    digest: str
    """A hash of the task's content, by which an edit is noticed."""
    instruction: str
    """What the agent is asked to do first. It is empty where only a server knows that."""
    path: Path
    """The folder or the file that the task was read from."""
    origin: Path | None = None
    """The folder in another format that `path` was converted from."""
    kind: Kind = "terminal"
    limits: Limits = Limits()
    image: str = ""
    """The name of `container`'s image.

    Like `limits`, `workdir` and `env`, it repeats for convenience what `container` and `steps` hold.
    """
    workdir: str = "/"
    env: dict[str, str] = {}
    solution_env: dict[str, str] = {}
    """The environment variables that only the reference solution gets."""
    metadata: dict[str, Any] = {}
    """What the task's author says about it, such as its category. Reports are broken down by it."""
    refusal: str | None = None
    """Why the task cannot run, if it cannot. It stays in its set, so that reports count it."""
    container: Container = Container()
    """What the agent's sandbox is made from."""
    steps: tuple[Step, ...] = ()
    """The instructions of a terminal task, in order."""
    final_step_decides: bool = False
    """Whether the reward is that of the last step, and not the mean over the steps."""
    question: Question | None = None
    """The answer to a question task, and how it is matched."""
    remote: Remote | None = None
    """The OpenEnv server that plays the task. Such a task has no files, and its `path` only names it."""

    @property
    def containers(self) -> list[Container]:
        """The agent's container, followed by those of the verifiers that have their own."""
        return [self.container, *(step.separate for step in self.steps if step.separate)]

    @property
    def images(self) -> tuple[str, ...]:
        """The images that the containers run or are built from, each named once."""
        names: list[str] = []
        for container in self.containers:
            names += [container.image, *container.bases]
        return tuple(dict.fromkeys(name for name in names if name))

    @property
    def wants_answer(self) -> bool:
        """Whether it is a terminal task that ends in an answer."""
        return any(step.answer for step in self.steps)

    def with_time_of_at_least(self, agent: float, verifier: float) -> "Task":
        """Return a copy whose time limits are raised to at least `agent` and `verifier` seconds.

        A phase that has no time limit stays without one.
        """

        def at_least(seconds: float | None, least: float) -> float | None:
            return max(seconds, least) if seconds else seconds

        def lengthened(phase: Phase, least: float) -> Phase:
            return phase.model_copy(update={"seconds": at_least(phase.seconds, least)})

        limits = {
            "agent_seconds": at_least(self.limits.agent_seconds, agent),
            "verifier_seconds": max(self.limits.verifier_seconds, verifier),
        }
        steps = []
        for step in self.steps:
            phases = {"agent": lengthened(step.agent, agent), "verifier": lengthened(step.verifier, verifier)}
            steps.append(step.model_copy(update=phases))
        return self.model_copy(
            update={"limits": self.limits.model_copy(update=limits), "steps": tuple(steps)}
        )
