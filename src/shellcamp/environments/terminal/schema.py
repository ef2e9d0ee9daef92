"""The tables of task.toml, in Harbor's schemas 1.0 to 1.4. The fields have the names of Harbor's keys.

Harbor is the framework for agent benchmarks that defines this task format. A step is one of several
instructions that a task gives in turn, each with its own tests.
"""

import ipaddress
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from shellcamp.core.task import MAIN, Artifact, Healthcheck, Hook, Network, References
from shellcamp.recipe.section import AnyCase, Count


def _normalize_host(entry: str) -> str:
    """Check an entry of `allowed_hosts`, and return it in one spelling."""
    entry = entry.strip().lower().rstrip(".")
    if re.fullmatch(r"(\*\.)?[a-z0-9-]+(\.[a-z0-9-]+)*", entry):
        return entry
    try:
        return str(ipaddress.ip_network(entry))
    except ValueError:
        raise ValueError("give a host, *.suffix, an address or a CIDR range, without a port or URL") from None


def _check_artifact(artifact: Artifact) -> Artifact:
    """Refuse an artifact whose paths could lead outside the folder of the results."""
    destination = PurePosixPath(artifact.destination or "")
    if ".." in (*PurePosixPath(artifact.source).parts, *destination.parts) or destination.is_absolute():
        raise ValueError("it may not hold '..', and its destination must be relative")
    if not artifact.source.strip("/.") or "\0" in artifact.source + str(destination):
        raise ValueError("its source must name a file, or a folder below /")
    return artifact


def _user_as_text(value: Any) -> Any:
    """Accept a user's number as well as a name."""
    return str(value) if type(value) is int else value


def _megabytes(key: str, legacy: str | int | None, modern: int | None) -> int | None:
    """Return a size that is given in the older form, such as "2G", or in the key that ends in `_mb`."""
    if not isinstance(legacy, str):
        return modern or None
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([GMK])\s*", legacy.upper())
    if not match:
        raise ValueError(f"{key} = {legacy!r}: write a size such as '2G' or '512M'")
    size = max(1, int(float(match[1]) * {"G": 1024, "M": 1, "K": 1 / 1024}[match[2]]))
    if modern not in (None, size):
        raise ValueError(f"{key} = {legacy!r} but {key}_mb = {modern}; remove one")
    return size


User = Annotated[str | None, BeforeValidator(_user_as_text)]
Variables = dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]]
Artifacts = tuple[
    Annotated[
        Artifact,
        BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value),
        AfterValidator(_check_artifact),
    ],
    ...,
]


class TomlTable(BaseModel):
    """The base of all tables. Unknown keys are ignored, as Harbor ignores them."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class NetworkedTable(TomlTable):
    """The base of the tables that can say which network is allowed."""

    network_mode: Annotated[Literal["public", "no-network", "allowlist"] | None, AnyCase] = None
    allowed_hosts: tuple[Annotated[str, AfterValidator(_normalize_host)], ...] = ()

    @model_validator(mode="after")
    def _check_hosts(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError("allowed_hosts needs network_mode = 'allowlist'")
        return self

    @property
    def network(self) -> Network | None:
        """The network that this table asks for, or None if it does not say."""
        return Network(mode=self.network_mode, hosts=self.allowed_hosts) if self.network_mode else None


class McpServer(TomlTable):
    """An entry of `environment.mcp_servers`: a server that the task's container provides."""

    name: str
    transport: str = "sse"
    url: str = ""
    command: str = ""
    args: tuple[str, ...] = ()


class EnvironmentTable(NetworkedTable):
    """The table `[environment]`, which describes a container. A separate verifier may have one too."""

    docker_image: str = ""
    build_timeout_sec: PositiveFloat = 600
    os: Annotated[str, AnyCase] = "linux"
    workdir: str | None = None
    env: Variables = {}
    allow_internet: bool = True
    cpus: Annotated[float, Field(ge=0)] | None = None
    memory_mb: Count | None = None
    storage_mb: Count | None = None
    memory: str | int | None = None
    """The older form of `memory_mb`, such as "2G". `storage` is the same for `storage_mb`."""
    storage: str | int | None = None
    gpus: Count = 0
    gpu_types: tuple[str, ...] = ()
    tpu: dict[str, Any] | None = None
    healthcheck: Healthcheck | None = None
    skills_dir: str = ""
    mcp_servers: tuple[McpServer, ...] = ()

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        self.sizes()
        return self

    def sizes(self) -> tuple[int | None, int | None]:
        """Return the limits on memory and on storage in megabytes, each None if it is not set."""
        memory = _megabytes("memory", self.memory, self.memory_mb)
        return memory, _megabytes("storage", self.storage, self.storage_mb)

    @property
    def baseline(self) -> Network:
        """The container's network, wherever the agent's or the verifier's table does not choose another."""
        return self.network or Network(mode="public" if self.allow_internet else "no-network")


class AgentTable(NetworkedTable):
    """The table `[agent]`, of the task or of one step."""

    timeout_sec: PositiveFloat | None = None
    user: User = None


class HookTable(TomlTable):
    """An entry of `verifier.collect`: a command that runs before the artifacts are collected."""

    command: str
    service: str = MAIN
    timeout_sec: PositiveFloat = 60
    user: User = None

    def hook(self) -> Hook:
        """Convert the entry to its record."""
        return Hook(**dict(self))


class VerifierTable(AgentTable):
    """The table `[verifier]`, of the task or of one step. It has the keys of `[agent]` too."""

    env: Variables = {}
    environment_mode: Annotated[Literal["shared", "separate"] | None, AnyCase] = None
    environment: EnvironmentTable | None = None
    collect: tuple[HookTable, ...] = ()

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError("an environment of its own needs environment_mode = 'separate'")
        return self

    @property
    def mode(self) -> str | None:
        """Whether the verifier's sandbox is "shared" or "separate", or None if this table does not say."""
        return "separate" if self.environment else self.environment_mode


class StepTable(TomlTable):
    """An entry of `[[steps]]`. What it sets for the agent and the verifier wins over the task's tables."""

    name: Annotated[str, Field(pattern=r"^[^/\\\x00]*[^/\\\x00.][^/\\\x00]*$")]
    """The name of the step's folder. It has no slash, and is more than dots."""
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    min_reward: float | dict[str, float] = {}
    """What the step must earn for the task to go on: a reward, or a value for each named score."""
    healthcheck: Healthcheck | None = None
    artifacts: Artifacts = ()


class Identity(TomlTable):
    """The table `[task]`."""

    name: str = ""


class Solution(TomlTable):
    """The table `[solution]`, with the variables that solve.sh gets."""

    env: Variables = {}


class ShellcampTable(TomlTable):
    """The table `[shellcamp]`, for what Harbor's format cannot say.

    `Limits` and `Step` in `core/task.py` explain the fields of the same names.
    """

    model_config = ConfigDict(extra="forbid")
    max_turns: PositiveInt | None = None
    setup: tuple[str, ...] = ()
    shell_setup: str = ""
    answer: bool = False
    references: References | None = None


class TaskFile(TomlTable):
    """The whole of task.toml."""

    shellcamp: ShellcampTable = ShellcampTable()
    task: Identity = Identity()
    metadata: dict[str, Any] = {}
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    solution: Solution = Solution()
    environment: EnvironmentTable = EnvironmentTable()
    artifacts: Artifacts = ()
    steps: tuple[StepTable, ...] = ()
    multi_step_reward_strategy: Annotated[Literal["mean", "final"], AnyCase] = "mean"

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if len({step.name.lower() for step in self.steps}) < len(self.steps):
            raise ValueError("two steps have the same name")
        if self.steps and self.shellcamp.model_fields_set - {"max_turns"}:
            raise ValueError("a task with steps can set only max_turns in [shellcamp]")
        return self
