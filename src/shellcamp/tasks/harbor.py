"""Read one Harbor task directory."""

import json
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.files import digest_parts, read_text, read_toml
from shellcamp.core.records import Limits, Task

_CANARY = re.compile(r"\A(?:\s*(?:<!--[^\n]*canary[^\n]*-->|#[^\n]*canary[^\n]*)[ \t]*(?:\n|\Z))+", re.I)
_PARTS = ("task.toml", "instruction.md", "README.md", "environment", "tests", "solution", "steps")
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")

# Ignoring one of these would change what the task means.
_UNSUPPORTED = {
    "": ("steps", "artifacts"),
    "agent": ("allowed_hosts",),
    "verifier": ("allowed_hosts", "environment", "collect"),
    "environment": ("allowed_hosts", "gpus", "tpu", "skills_dir", "mcp_servers", "healthcheck"),
}


class _Table(BaseModel):
    """Unknown keys are ignored, as Harbor ignores them."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    env: dict[str, str] = {}
    network_mode: Literal["public", "no-network", "allowlist"] | None = None


class _Phase(_Table):
    timeout_sec: PositiveFloat | None = None
    user: str | int | None = None
    environment_mode: Literal["shared", "separate"] = "shared"


class _Environment(_Table):
    docker_image: str = ""
    os: str = "linux"
    workdir: str | None = None
    allow_internet: bool = True
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    memory: str | None = None
    storage: str | None = None

    @property
    def network(self) -> str:
        return self.network_mode or ("public" if self.allow_internet else "no-network")


class _Identity(BaseModel):
    name: str = ""


class _Config(BaseModel):
    model_config = ConfigDict(extra="allow")
    task: _Identity = _Identity()
    metadata: dict[str, Any] = {}
    agent: _Phase = _Phase()
    verifier: _Phase = _Phase()
    solution: _Table = _Table()
    environment: _Environment = _Environment()


def read_task(folder: Path) -> Task:
    """Raises InputError for a broken task. One that is sound but unsupported gets a `refusal`."""
    file = folder / "task.toml"
    try:
        config = _Config.model_validate(read_toml(file))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise InputError(f"{file}: {key} = {first['input']!r}: {first['msg']}") from error
    unsupported = "; ".join(_unsupported(config, folder))
    environment = config.environment
    name = config.task.name or folder.resolve().name
    return Task(
        name=name,
        family=str(config.metadata.get("family", name)),
        digest=digest_parts(folder, _PARTS),
        instruction="" if unsupported else _instruction(folder),
        path=folder.resolve(),
        limits=Limits(
            agent_seconds=config.agent.timeout_sec,
            verifier_seconds=config.verifier.timeout_sec or 600,
            network=environment.network == "public",
            cpus=environment.cpus,
            memory_mb=_megabytes(file, "memory", environment.memory, environment.memory_mb),
            storage_mb=_megabytes(file, "storage", environment.storage, environment.storage_mb),
        ),
        image=environment.docker_image,
        workdir=posixpath.normpath(posixpath.join("/", environment.workdir or "")),
        env=environment.env,
        solution_env=config.solution.env,
        verifier_env=config.verifier.env,
        metadata=json.loads(json.dumps(config.metadata, default=str)),  # TOML has dates; JSON has none.
        refusal=f"{file}: not supported yet: {unsupported}" if unsupported else None,
    )


def _instruction(folder: Path) -> str:
    for name in ("instruction.md", "tests/test.sh"):
        if not (folder / name).is_file():
            raise InputError(f"{folder / name}: missing; every task needs this file")
    instruction = _CANARY.sub("", read_text(folder / "instruction.md")).strip()
    if not instruction:
        raise InputError(f"{folder / 'instruction.md'}: empty; write what the agent should do")
    return instruction


def _megabytes(file: Path, key: str, legacy: str | None, modern: int | None) -> int | None:
    if legacy is None:
        return modern
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([GMK])\s*", legacy.upper())
    if not match:
        raise InputError(f"{file}: environment.{key} = {legacy!r}: write a size such as '2G' or '512M'")
    size = max(1, int(float(match[1]) * {"G": 1024, "M": 1, "K": 1 / 1024}[match[2]]))
    if modern not in (None, size):
        raise InputError(f"{file}: environment.{key} = {legacy!r} but {key}_mb = {modern}; remove one")
    return size


def _unsupported(config: _Config, folder: Path) -> Iterator[str]:
    environment = config.environment
    for table, keys in _UNSUPPORTED.items():
        extra = (getattr(config, table) if table else config).model_extra or {}
        yield from (f"{table}.{key}".lstrip(".") for key in keys if extra.get(key) not in (None, [], 0))
    if config.verifier.environment_mode == "separate":
        yield "verifier.environment_mode = 'separate'"
    if environment.os.lower() != "linux":
        yield f"environment.os = {environment.os!r}"
    if environment.network == "allowlist":
        yield "environment.network_mode = 'allowlist'"
    for table, phase in (("agent", config.agent), ("verifier", config.verifier)):
        if phase.user not in (None, "root", 0, "0"):
            yield f"{table}.user = {phase.user!r} (only root)"
        if phase.network_mode not in (None, environment.network):
            yield f"{table}.network_mode that differs from the environment's"
    for table in ("environment", "verifier", "solution"):
        for name, value in getattr(config, table).env.items():
            if "${" in value:
                yield f"{table}.env.{name} = {value!r} (host variables)"
    for name in (*(f"environment/{name}" for name in _COMPOSE_FILES), "trajectory.json", ".harborignore"):
        if (folder / name).exists():
            yield name
    if not environment.docker_image:
        yield "building environment/Dockerfile (set environment.docker_image)"
