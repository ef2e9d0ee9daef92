"""The recipe's tables for where rollouts run: their sandboxes, a Ray cluster, and other machines.

Harbor is another framework for running agents on tasks, through which sandboxes can run in a cloud. A
substitute is an image that runs in place of the one that a task names. `section.py` explains the fields'
annotations.
"""

import os
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from shellcamp.core.addresses import host_and_port, is_loopback, without_credentials
from shellcamp.core.errors import suggest
from shellcamp.recipe.section import MAY_CHANGE, AnyCase, Count, Flag, OnlyWith, Section


def _is_on(variable: str) -> bool:
    """Read an environment variable as a switch, which is on unless the variable turns it off."""
    return os.environ.get(variable, "").strip().lower() not in ("0", "false", "no", "off")


def _hosts_of_variable() -> tuple[str, ...]:
    return tuple(os.environ.get("SHELLCAMP_ALLOW_HOSTS", "").replace(",", " ").split())


def _check_host(entry: str) -> str:
    host_and_port(entry)  # This raises an error for a malformed entry.
    return without_credentials(entry)


def _check_backend(name: str) -> str:
    """Check a back end's name and put it in lower case. A Harbor type as `module:Class` keeps its case."""
    first, colon, kind = (part.strip() for part in name.partition(":"))
    if first.lower() == "harbor":
        if not re.fullmatch(r"[\w-]+|[\w.]+:\w+", kind):
            raise ValueError("write it as harbor:TYPE, such as harbor:modal")
        return f"harbor:{kind if ':' in kind else kind.lower()}"
    if colon or first.lower() not in ("auto", "native", "docker"):
        raise ValueError(f"no such back end; {suggest(name, ('auto', 'native', 'docker', 'harbor:TYPE'))}")
    return first.lower()


def _check_server_url(url: str) -> str:
    parts = urlsplit(url)
    if url and (parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"\s", url)):
        raise ValueError("give a URL that starts with http:// or https://")
    if is_loopback(parts.hostname or ""):
        raise ValueError("a sandbox has its own loopback; give this machine's address on its network")
    return url


ServerUrl = Annotated[str, AfterValidator(_check_server_url), Flag.URL]

# Each condition below also holds with `rollout.environment`. The user's own environment is given the whole
# recipe, so it may read any of these keys.
_ON_HARBOR = OnlyWith(
    '`sandbox.backend = "harbor:TYPE"`',
    lambda recipe: recipe.sandbox.is_on_harbor or recipe.rollout.environment,
)
_ON_NATIVE = OnlyWith(
    "the back end `native` or `auto`",
    lambda recipe: recipe.sandbox.backend in ("auto", "native") or recipe.rollout.environment,
)
_ON_DOCKER = OnlyWith(
    "the back end `docker` or `auto`",
    lambda recipe: recipe.sandbox.backend in ("auto", "docker") or recipe.rollout.environment,
)
_WITH_SUBSTITUTES = OnlyWith(
    "`sandbox.images` or `--image`",
    lambda recipe: recipe.sandbox.images or recipe.rollout.environment,
    "in_overrides",
)


class ImageSettings(Section):
    """What a substitute image should have, in place of the settings of the image that it replaces."""

    workdir: Annotated[str, Field(pattern=r"^(/[^\x00-\x1f]*)?$")] = ""
    """The substitute's working directory, as an absolute path."""
    env: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$")]
    ] = {}
    """A table of environment variables, which are added to the substitute's own."""


class SandboxSettings(Section):
    """The sandboxes in which tasks run, their images and their network."""

    backend: Annotated[str, AfterValidator(_check_backend)] = "auto"
    """What runs the sandboxes: `auto`, `native`, `docker`, or `harbor:TYPE` for a cloud.
    See docs/sandbox.md."""
    options: Annotated[dict[str, Any], Flag.SECRET, _ON_HARBOR] = Field(default={}, exclude=True, repr=False)
    """A table of options for one of Harbor's types. They may hold credentials, so only a digest of them is
    stored. See docs/sandbox.md#options-and-credentials."""
    images: Annotated[dict[str, str], Flag.PATH] = {}
    """A table of `NAME = REF`, which runs the tasks that name image `NAME` on `REF`. A substitute may be
    added on resuming, for an image on which no result was got. See docs/sandbox.md#substitutes."""
    image_settings: Annotated[dict[str, ImageSettings], _WITH_SUBSTITUTES] = {}
    """The settings of each substitute, by the name of the image that it replaces, or `*`.
    See docs/sandbox.md#a-substitutes-settings."""
    pull: Annotated[bool, MAY_CHANGE] = Field(default_factory=lambda: _is_on("SHELLCAMP_PULL"))
    """Whether registries are asked for images. `SHELLCAMP_PULL=0` changes the default."""
    builds: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """The most pulls and builds at once on a machine. By default it is one for every 4 cores and 4 GB of
    free memory, from 2 to 32."""
    cache_gb: Annotated[PositiveFloat | None, MAY_CHANGE] = None
    """A cap on the size of the cache of images. By default it is 80% of the room that the cache has on its
    disk. See docs/sandbox.md#the-cache."""
    allow_env: Annotated[tuple[str, ...], MAY_CHANGE] = ()
    """The host's environment variables that tasks may ask for."""
    allow_hosts: Annotated[tuple[Annotated[str, AfterValidator(_check_host)], ...], MAY_CHANGE] = Field(
        default_factory=_hosts_of_variable, validate_default=True
    )
    """Private hosts that a `public` network may reach: names, IPv4 addresses or ranges, or `HOST:PORT`.
    `SHELLCAMP_ALLOW_HOSTS` changes the default. See docs/sandbox.md#the-public-network."""
    allow_indexes: Annotated[bool, MAY_CHANGE] = Field(
        default_factory=lambda: _is_on("SHELLCAMP_ALLOW_INDEXES")
    )
    """Whether a `public` network may reach the private package indexes and proxies that the host uses.
    `SHELLCAMP_ALLOW_INDEXES=0` changes the default."""
    processes: Annotated[int, Field(ge=16)] = 2048
    """The most processes and threads in a sandbox."""
    storage_mb: Annotated[PositiveInt, _ON_NATIVE] = 10240
    """The disk space of a native sandbox whose task names none."""
    proxy_image: Annotated[str, _ON_DOCKER] = "python:3.13-slim"
    """The image that runs the proxy of an allowlist on Docker."""
    offline_verifiers: bool = False
    """Whether to download what verifiers install ahead of time, and to grade with the network off.
    See docs/audit.md#verifiers-without-a-network."""
    pip_index: Annotated[ServerUrl, MAY_CHANGE] = ""
    """The package index that pip and uv use in every build and every sandbox with a public network.
    See docs/sandbox.md#a-package-index-or-proxy."""
    proxy: Annotated[ServerUrl, MAY_CHANGE] = ""
    """The HTTP proxy that apt and all other programs use in every build and every sandbox with a public
    network."""
    python_mirror: Annotated[ServerUrl, MAY_CHANGE] = ""
    """The mirror from which uv downloads a Python that an image lacks."""

    @property
    def is_on_harbor(self) -> bool:
        """Whether the back end is one of Harbor's types."""
        return self.backend.startswith("harbor:")


class RolloutSettings(Section):
    """How many rollouts run at once, in which environment, and what counts as their reward."""

    concurrency: Annotated[PositiveInt, MAY_CHANGE] = 16
    """The most rollouts at once."""
    retries: Annotated[Count, MAY_CHANGE] = 2
    """How many further tries a rollout gets after an error."""
    environment: Annotated[str, Flag.CODE] = ""
    """Your own environment, as `module:attribute`, in place of that of the task's kind.
    See docs/extending.md#your-own-environment."""
    reward_key: str = ""
    """The key of `reward.json` that is the reward, where a task has that key."""


class RaySettings(Section):
    """The Ray cluster whose nodes run the sandboxes."""

    address: Annotated[str, Field(pattern=r"^(auto|[^\s/]+:\d{1,5})$"), AnyCase] = "auto"
    """The head's `host:port`. `auto` is the cluster that this machine belongs to."""
    nodes: PositiveInt = 1
    """How many nodes to wait for at the start, and to ask SLURM for. After `ray.wait` the run starts with
    fewer."""
    resource: Annotated[str, Field(min_length=1)] = "CPU"
    """Nodes share `rollout.concurrency` in proportion to this Ray resource. One without it gets nothing."""
    wait: PositiveFloat = 300
    """The seconds to wait while no node can be used. Then the run fails, and the same command resumes it."""


class ClusterSettings(Section):
    """How the machines of the learner and of the vLLM servers reach each other."""

    host: str = "127.0.0.1"
    """The address at which other machines reach the one that runs the recipe."""
    launcher: tuple[str, ...] = ("ssh", "{host}")
    """The command that starts a program on another machine."""
    gpus_per_node: PositiveInt = 8
    """The number of GPUs in a node, from which `--slurm` lays out a job, and above which a dry run warns.
    See docs/scaling-out.md#slurm."""
