"""The kinds of task, and what each kind must say about itself.

A kind of task, such as `terminal` or `question`, decides how a task is read, played and graded. Each kind is
a folder of this package with a `kind.py`. No module outside this package asks which kind a task has. It asks
`kind_of(task)` what the task offers, where its files are, or what its solution is.

To add a kind, subclass `TaskKind` and `Opener` in a new folder, add a line to `_TABLE` below, and add
the kind's name to `Kind` in `core/task.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.openenv import Remote
from shellcamp.core.protocols import Environment, Sandbox
from shellcamp.core.task import Container, Task
from shellcamp.recipe import SandboxSettings

if TYPE_CHECKING:  # Reading tasks and reports needs the kinds, and should not wait for these.
    from shellcamp.sandbox.backend import Backend
    from shellcamp.sandbox.base import SandboxSpec
    from shellcamp.sandbox.images.kit import Kit

_TABLE = {
    "terminal": "shellcamp.environments.terminal.kind:TerminalKind",
    "tools": "shellcamp.environments.tools.kind:ToolsKind",
    "question": "shellcamp.environments.question.kind:QuestionKind",
    "openenv": "shellcamp.environments.openenv.kind:OpenEnvKind",
}
"""Each kind's class. A folder belongs to the last kind that recognises it, so general kinds come first."""

Offer = Literal["shell", "sandbox", "python", "database", "browser"]
"""What a task can offer an agent.

- `shell` is the tool `bash`.
- `sandbox` is a machine of the task's own, in which an agent's program can run.
- `python` is the tool `python`, in a session that keeps its variables.
- `database` is a set of tools that act on data which the agent cannot see.
- `browser` is a server whose actions may be BrowserGym's.

BrowserGym is a library of web tasks, in which an agent clicks and types in a browser.
"""

ToolUse = tuple[str, dict[str, Any]]
"""The name of a tool, and the arguments to call it with."""


class Sandboxes(Protocol):
    """The sandboxes of a run, as the environments of every kind get them."""

    settings: SandboxSettings
    backend: "Backend"
    reward_key: str
    """The name of the verifier's score that is the reward."""
    kits: Sequence["Kit"]
    """The kits of the run's outside agents.

    A kit is a Python with an agent's packages, which is mounted into a task's sandbox.
    """
    look_only: bool
    """Whether only what is cached may be used, and nothing is built."""

    async def sandbox(self, task: Task, container: Container) -> Sandbox:
        """Make a sandbox for one of the task's containers. The caller starts and closes it."""

    def expand(self, env: Mapping[str, str]) -> dict[str, str]:
        """Fill in each `${NAME}` in `env` with the host's variable, if `sandbox.allow_env` allows it."""


class TaskKind(ABC):
    """What all tasks of one kind have in common. The defaults suit a kind whose task is a folder."""

    usual_agent: ClassVar[str] = "tools"
    """The built-in agent that is suggested for this kind.

    It also writes the demonstrations when the recipe names an agent that the user wrote.
    """
    abilities: ClassVar[frozenset[Offer]] = frozenset()
    """What every task of this kind offers."""
    has_folder: ClassVar[bool] = True
    """Whether `task.path` is a folder that holds this one task. If not, see `attachments`."""
    on_server: ClassVar[bool] = False
    """Whether another machine plays and grades the task, so that it has no files and needs no image."""
    harbor_format: ClassVar[bool] = False
    """Whether the folder is a Harbor task, whose solution and tests are scripts that can be edited.

    Harbor is a framework for agent benchmarks. Its tasks are folders with a task.toml.
    """
    families_are_tiers: ClassVar[bool] = False
    """Whether the tasks of a family are ever harder versions of one task, named after their folders.

    Such a version is called a tier. For example, `shop_t1` and `shop_t2` are tiers of the family `shop`.
    """

    # Reading.

    def is_task_folder(self, folder: Path, names: Collection[str]) -> bool:
        """Tell whether `folder`, whose files have these `names`, is a task of this kind."""
        return False

    def task_files(self, folder: Path, names: Collection[str]) -> list[Path]:
        """Return the files of `folder` that each hold many tasks of this kind."""
        return []

    def read(self, path: Path) -> list[Task]:
        """Read a folder or a file that was recognised. Raise InputError if it is broken."""
        raise InputError(f"{path}: tasks of this kind are not read from files")

    # Running.

    @abstractmethod
    def opener(self, sandboxes: Sandboxes) -> "Opener":
        """Make the `Opener`, which makes this kind's environments during one run."""

    def offers(self, task: Task) -> frozenset[Offer]:
        """Return what this task offers an agent."""
        return self.abilities

    def server(self, task: Task) -> Remote | None:
        """Return the server that plays the task, for a kind that is `on_server`."""
        return None

    def tool_group(self, task: Task) -> Hashable:
        """Return a value that two tasks of this kind share only if they are sure to have the same tools."""
        return task.name

    # The solution.

    def solution(self, task: Task) -> list[ToolUse]:
        """Return the solution as an agent would give it, a call for each turn. It may be empty."""
        return []

    def has_solution(self, task: Task) -> bool:
        """Tell whether the task comes with a way to solve it."""
        return bool(self.solution(task))

    def true_answer(self, task: Task) -> str | None:
        """Return the answer that passes, if that is known without running anything."""
        return None

    # Files.

    def is_needed_to_run(self, name: str) -> bool:
        """Tell whether a rollout reads the file or folder `name` at the top of the task's folder."""
        return True

    def attachments(self, task: Task) -> list[Path]:
        """Return the files, all of one folder, that belong to a task which has no folder of its own."""
        return []

    def write_copy(self, task: Task, folder: Path) -> Path:
        """Write a task that has no folder of its own into `folder`, and return the copy's `path`."""
        raise InputError(f"{task.name}: has no files that could be copied")

    def start_digest(self, task: Task) -> str:
        """Digest all that the agent finds apart from the instruction, so that copies can be recognised."""
        return task.digest

    def tests_digest(self, task: Task) -> str:
        """Digest what grades the task, so that copies can be recognised."""
        return task.digest


class Opener(ABC):
    """Opens the environments of one kind, and holds what they share during a run."""

    @abstractmethod
    def open(self, task: Task) -> Environment:
        """Make the environment of one rollout. It has not been started yet."""

    def refusals(self, task: Task) -> list[str]:
        """Return the reasons, apart from its sandboxes, why the task cannot run here."""
        return []

    def check_reachable(self, tasks: Sequence[Task]) -> None:  # noqa: B027
        """Raise an error before any rollout starts, if something that all these tasks need is down."""

    def prepare(self, task: Task, specs: list["SandboxSpec"]) -> list["SandboxSpec"]:
        """Add what this kind needs to the specs of the task's containers, and return them.

        A spec holds all that is needed to start a sandbox. `specs` has one for each of `task.containers`, in
        that order, and their images exist already. This method blocks, and any thread may call it.
        """
        return specs

    def close(self) -> None:  # noqa: B027
        """Give up the preparations that are under way."""


@cache
def kind_named(name: str) -> TaskKind:
    """Return the kind that has this name."""
    if name not in _TABLE:
        raise InputError(f"unknown kind of task {name!r}; {suggest(name, _TABLE)}")
    kind: TaskKind = resolve_name(_TABLE[name])()
    return kind


def kind_of(task: Task) -> TaskKind:
    """Return the kind of a task."""
    return kind_named(task.kind)


def all_kinds() -> dict[str, TaskKind]:
    """Return every kind by its name, the general ones first."""
    return {name: kind_named(name) for name in _TABLE}


def offers(task: Task, ability: Offer) -> bool:
    """Tell whether a task offers an agent this ability."""
    return ability in kind_of(task).offers(task)
