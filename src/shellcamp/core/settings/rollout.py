"""Where rollouts run."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from shellcamp.core.addresses import host_and_port, without_credentials
from shellcamp.core.errors import suggest
from shellcamp.core.settings.section import AnyCase, Count, Section


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("0", "false", "no", "off")


def _hosts_of_variable() -> tuple[str, ...]:
    return tuple(os.environ.get("SHELLCAMP_ALLOW_HOSTS", "").replace(",", " ").split())


def _host(entry: str) -> str:
    host_and_port(entry)
    return without_credentials(entry)


def _backend(name: str) -> str:
    first, colon, kind = (part.strip() for part in name.partition(":"))
    if first.lower() == "harbor":
        if not re.fullmatch(r"[\w-]+|[\w.]+:\w+", kind):
            raise ValueError("write it as harbor:TYPE, such as harbor:modal")
        return f"harbor:{kind if ':' in kind else kind.lower()}"
    if colon or first.lower() not in ("auto", "native", "docker"):
        raise ValueError(f"no such back end; {suggest(name, ('auto', 'native', 'docker', 'harbor:TYPE'))}")
    return first.lower()


class SandboxSettings(Section):
    backend: Annotated[str, AfterValidator(_backend)] = "auto"
    options: dict[str, Any] = Field(default={}, exclude=True, repr=False)
    """For a type of Harbor's. They may hold credentials, so they are never stored."""
    images: dict[str, str] = {}
    pull: bool = Field(default_factory=lambda: _is_on("SHELLCAMP_PULL"))
    builds: PositiveInt = 2
    cache_gb: PositiveFloat | None = None
    allow_env: tuple[str, ...] = ()
    allow_hosts: tuple[Annotated[str, AfterValidator(_host)], ...] = Field(
        default_factory=_hosts_of_variable, validate_default=True
    )
    """Private hosts that a `public` network may reach: names, IPv4 addresses or ranges, or `HOST:PORT`."""
    allow_indexes: bool = Field(default_factory=lambda: _is_on("SHELLCAMP_ALLOW_INDEXES"))
    """Whether a `public` network may reach the private package indexes and proxies that the host uses."""
    processes: Annotated[int, Field(ge=16)] = 2048
    storage_mb: PositiveInt = 10240
    proxy_image: str = "python:3.13-slim"


class RolloutSettings(Section):
    concurrency: PositiveInt = 16
    retries: Count = 2
    environment: str = ""
    reward_key: str = ""


class RaySettings(Section):
    address: Annotated[str, Field(pattern=r"^(auto|[^\s/]+:\d{1,5})$"), AnyCase] = "auto"
    nodes: PositiveInt = 1
    """How many to ask SLURM for, and to wait for at the start."""
    resource: Annotated[str, Field(min_length=1)] = "CPU"
    """Nodes get rollouts in proportion to this Ray resource, and none without it."""
    wait: PositiveFloat = 300
    """Seconds to wait for a node."""


class ClusterSettings(Section):
    host: str = "127.0.0.1"
    """The address at which other machines reach the one that runs the recipe."""
    launcher: tuple[str, ...] = ("ssh", "{host}")
    gpus_per_node: PositiveInt = 8
