"""Where rollouts run."""

import os
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from shellcamp.core.addresses import host_and_port, is_loopback, without_credentials
from shellcamp.core.errors import suggest
from shellcamp.recipe.section import AnyCase, Count, Section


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


def _server_url(url: str) -> str:
    parts = urlsplit(url)
    if url and (parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"\s", url)):
        raise ValueError("give a URL that starts with http:// or https://")
    if is_loopback(parts.hostname or ""):
        raise ValueError("a sandbox has its own loopback; give this machine's address on its network")
    return url


ServerUrl = Annotated[str, AfterValidator(_server_url)]


class ImageSettings(Section):
    """What a substitute image should have, in place of the settings of the image that it replaces."""

    workdir: Annotated[str, Field(pattern=r"^(/[^\x00-\x1f]*)?$")] = ""
    """The working directory, as an absolute path."""
    env: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$")]
    ] = {}
    """Environment variables, which are added to the substitute's own."""


class SandboxSettings(Section):
    backend: Annotated[str, AfterValidator(_backend)] = "auto"
    options: dict[str, Any] = Field(default={}, exclude=True, repr=False)
    """For a type of Harbor's. They may hold credentials, so they are never stored."""
    images: dict[str, str] = {}
    image_settings: dict[str, ImageSettings] = {}
    """The settings of each substitute, by the name of the image that it replaces, or `*`."""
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
    offline_verifiers: bool = False
    """Whether to download what verifiers install ahead of time, and to grade with the network off."""
    pip_index: ServerUrl = ""
    """The package index that pip and uv use in every build and every sandbox with a public network."""
    proxy: ServerUrl = ""
    """The HTTP proxy, for apt and all other programs, of the same builds and sandboxes."""
    python_mirror: ServerUrl = ""
    """The mirror from which uv downloads a Python that an image lacks."""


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
