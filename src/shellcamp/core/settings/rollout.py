"""Where rollouts run."""

import os
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from shellcamp.core.settings.section import AnyCase, Count, Section


def _host_pulls() -> bool:
    return os.environ.get("SHELLCAMP_PULL", "").strip().lower() not in ("0", "false", "no", "off")


class SandboxSettings(Section):
    backend: Annotated[Literal["auto", "native", "docker"], AnyCase] = "auto"
    images: dict[str, str] = {}
    pull: bool = Field(default_factory=_host_pulls)
    builds: PositiveInt = 2
    cache_gb: PositiveFloat | None = None
    allow_env: tuple[str, ...] = ()
    processes: Annotated[int, Field(ge=16)] = 2048
    storage_mb: PositiveInt = 10240
    proxy_image: str = "python:3.13-slim"


class RolloutSettings(Section):
    concurrency: PositiveInt = 16
    retries: Count = 2
    environment: str = ""
    reward_key: str = ""


class RaySettings(Section):
    address: str = "auto"


class ClusterSettings(Section):
    host: str = "127.0.0.1"
    """The address at which other machines reach the one that runs the recipe."""
    launcher: tuple[str, ...] = ("ssh", "{host}")
