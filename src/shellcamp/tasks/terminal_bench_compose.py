"""Turn the Compose file of a task in Terminal-Bench's first format into a Harbor task's environment.

Terminal-Bench is a benchmark whose first format gave every task a Compose file, in which the service `client`
is the agent's. Harbor's format is the one that our terminal tasks use. If `client` is the only service, it
usually becomes a Dockerfile and a few settings, which any back end can run. All else stays a Compose project,
for Docker.
"""

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, Field, ValidationError, field_validator

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text
from shellcamp.core.task import MAIN
from shellcamp.core.validation import explain
from shellcamp.sandbox.images.dockerfile import last_argument

_Model = TypeVar("_Model", bound=BaseModel)
_COMPOSE_FILE = "docker-compose.yaml"
_CLIENT = "client"
_GRADER_PARTS = ("task.yaml", "run-tests.sh", "solution.sh", "solution.yaml", "tests")
_HARNESS_VARIABLES = {
    "TEST_DIR": "/tests",
    "TASK_DOCKER_NAME_PREFIX": "task",
    "TASK_DOCKER_CLIENT_IMAGE_NAME": _CLIENT,
    "TASK_DOCKER_CLIENT_CONTAINER_NAME": _CLIENT,
    "CONTAINER_LOGS_PATH": "/logs",
    "CONTAINER_AGENT_LOGS_PATH": "/agent-logs",
}
"""The variables that Terminal-Bench's own runner gives Compose, without the prefix `T_BENCH_`."""
_LOG_VOLUME = re.compile(r"T_BENCH_TASK_(AGENT_)?LOGS_PATH")
_WITHOUT_EFFECT = {"container_name", "expose", "init", "platform", "ports", "restart", "stdin_open", "tty"}
"""The keys that change nothing for an agent that works inside a lone container."""
_OWN_FILES = re.compile(r"(\./[^:$]+):(/[^:$]*)(:rw)?")
"""Matches a writable volume of the task's own files. Each rollout needs a copy, which COPY gives it."""
_IDLE = re.compile(r"((/\S+/)?(ba)?sh -c )?(sleep infinity|tail -f /dev/null)|(/\S+/)?(ba)?sh")
"""Matches a command that only keeps a container alive."""
_READS_CONTEXT = re.compile(r"(?im)^\s*(?:COPY|ADD|RUN\s+--mount)(?:.*\\\n)*.*")
"""Matches an instruction of a Dockerfile that can read the build context, with its continuation lines."""
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([bkmg]?)b?", re.I)
_MEGABYTES = {"": 2**-20, "b": 2**-20, "k": 2**-10, "m": 1, "g": 1024}


class _ComposeTable(BaseModel, extra="allow", coerce_numbers_to_str=True):
    """A part of a Compose file. Keys that are not listed land in `model_extra`."""


class _Build(_ComposeTable):
    context: str = "."
    dockerfile: str = "Dockerfile"


class _ResourceLimits(_ComposeTable):
    cpus: float | None = None
    memory: str | None = None


class _Resources(_ComposeTable):
    limits: _ResourceLimits = _ResourceLimits()
    reservations: _ResourceLimits = _ResourceLimits()


class _Deploy(_ComposeTable):
    resources: _Resources = _Resources()


class _Service(_ComposeTable):
    build: _Build | None = None
    image: str = ""
    command: list[str] | None = None
    entrypoint: list[str] | None = None
    environment: dict[str, str | bool | None] = {}
    working_dir: str | None = None
    user: str | None = None
    volumes: list[str | dict[str, Any]] = []
    deploy: _Deploy = _Deploy()
    mem_limit: str | None = None
    cpus: float | None = None

    @field_validator("build", mode="before")
    @classmethod
    def _expand_build(cls, value: Any) -> Any:
        return {"context": value} if isinstance(value, str) else value

    @field_validator("command", "entrypoint", mode="before")
    @classmethod
    def _split_words(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else value

    @field_validator("environment", mode="before")
    @classmethod
    def _pair_variables(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value or {}
        parts = [str(entry).partition("=") for entry in value]
        return {name: text if equals else None for name, equals, text in parts}

    @field_validator("volumes")
    @classmethod
    def _drop_log_volumes(cls, volumes: list[Any]) -> list[Any]:
        return [volume for volume in volumes if not _LOG_VOLUME.search(str(volume))]


class _ComposeProject(_ComposeTable):
    services: dict[str, _Service] = Field(min_length=1)


def read_yaml(file: Path, model: type[_Model], text: str | None = None) -> _Model:
    """Read a YAML file, or `text` in its place, and name the file and the key if it does not fit."""
    try:
        return model.model_validate(yaml.safe_load(read_text(file) if text is None else text))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file}: not valid YAML: {' '.join(str(error).split())}") from error
    except ValidationError as error:
        raise InputError(f"{file}: {explain(error)}") from error


def copy_part(source: Path, target: Path) -> None:
    """Copy a file or a folder. Links stay links, so that a task cannot pull in the host's files."""
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def write_environment(folder: Path, target: Path) -> dict[str, Any]:
    """Fill the folder `target`, and return the `[environment]` table of the Harbor task."""
    file = folder / _COMPOSE_FILE
    text = read_text(file) if file.exists() else f"services: {{{_CLIENT}: {{build: ., command: bash}}}}"
    text = re.sub(r"\$\{?T_BENCH_(\w+)\}?", lambda hit: _HARNESS_VARIABLES.get(hit[1], hit[0]), text)
    project = read_yaml(file, _ComposeProject, text)
    name = _name_of_client(file, project)
    client = project.services[name]
    if len(project.services) == 1 and _fits_a_dockerfile(client):
        _write_lone_client(folder, client, target)
    else:
        _write_project(folder, project, name, target)
    return _settings(file, client)


def _name_of_client(file: Path, project: _ComposeProject) -> str:
    """Find the agent's service: that named `client`, else that with the client's image, else the only one."""
    if _CLIENT in project.services:
        return _CLIENT
    for name, service in project.services.items():
        if service.image == _CLIENT:
            return name
    if len(project.services) > 1:
        raise InputError(f"{file}: no service is named {_CLIENT}; give the agent's service that name")
    return next(iter(project.services))


def _fits_a_dockerfile(client: _Service) -> bool:
    """Tell whether a Dockerfile and a Harbor task's settings can say all that the service does."""
    unknown = set(client.model_extra or ()) - _WITHOUT_EFFECT
    devices = client.deploy.resources.reservations.model_extra
    other_volumes = [volume for volume in client.volumes if not _OWN_FILES.fullmatch(str(volume))]
    return not (unknown or other_volumes or devices or (client.build and client.build.model_extra))


def _inside(folder: Path, path: Path) -> Path:
    """Resolve a path, and refuse it unless it exists within the task's folder."""
    if not path.exists() or not path.resolve().is_relative_to(folder):
        raise InputError(f"{path}: missing, or outside the task; correct it in {_COMPOSE_FILE}")
    return path.resolve()


def _build_files(folder: Path, build: _Build) -> tuple[Path, str]:
    """Return a service's build context and the text of its Dockerfile."""
    context = _inside(folder, folder / build.context)
    return context, read_text(_inside(folder, context / build.dockerfile))


def _copy_context(folder: Path, context: Path, target: Path, mentions: str) -> None:
    """Copy a build context, without the parts of the grader that the text `mentions` does not name.

    So the tests and the solution enter an image only by name, and never through `COPY . /app`.
    """
    target.mkdir()
    mentions = re.sub(r"(?m)^\s*#.*", "", mentions)
    for part in context.iterdir():
        named = re.search(rf"(?:[\s\"']|\./){re.escape(part.name)}(?![\w.-])", mentions)
        hidden = context == folder and part.name in _GRADER_PARTS and not named
        if not hidden and not re.fullmatch(r"(docker-)?compose\.ya?ml", part.name):
            copy_part(part, target / part.name)


def _copied_by(dockerfile: str) -> str:
    """Return the instructions of a Dockerfile that can read its context."""
    return "\n".join(_READS_CONTEXT.findall(dockerfile))


def _write_lone_client(folder: Path, client: _Service, target: Path) -> None:
    """Write the only service as a build context. Its volumes, user and command go into the Dockerfile."""
    if client.build:
        context, dockerfile = _build_files(folder, client.build)
        # A script that runs `tests/...` from its working directory counts on the image's copy of them.
        relative_tests = re.findall(r"\s(?:\./)?tests/", read_text(folder / "run-tests.sh"))
        _copy_context(folder, context, target, "\n".join([_copied_by(dockerfile), *relative_tests]))
    elif client.image in ("", _CLIENT):
        raise InputError(f"{folder / _COMPOSE_FILE}: the service has neither `build` nor an image; add one")
    else:
        target.mkdir()
        dockerfile = f"FROM {client.image}\n"
    added = []
    for number, volume in enumerate(client.volumes):
        source, destination = str(volume).split(":")[:2]
        copy_part(_inside(folder, folder / source), target / f".volume-{number}")
        added.append(f"COPY {json.dumps([f'.volume-{number}', destination])}")
    if client.user:
        added.append(f"USER {client.user}")
    if entrypoint := _entrypoint(client, dockerfile):
        added.append(f"ENTRYPOINT {json.dumps(entrypoint)}")
    (target / "Dockerfile").unlink(missing_ok=True)
    (target / "Dockerfile").write_text("\n".join([dockerfile, *added]), encoding="utf-8")


def _entrypoint(client: _Service, dockerfile: str) -> list[str]:
    """Return the ENTRYPOINT to add to the Dockerfile, which may be none.

    A sandbox runs an ENTRYPOINT but no command, so a command that starts a service becomes one.
    """
    entrypoint = [word.replace("$$", "$") for word in client.entrypoint or ()]
    command = [word.replace("$$", "$") for word in client.command or ()]
    if client.command is None and not entrypoint:
        command = last_argument(dockerfile, "CMD")
    if not command or _IDLE.fullmatch(" ".join(command)):
        return entrypoint
    start = shlex.join([*(entrypoint or last_argument(dockerfile, "ENTRYPOINT")), *command])
    return ["/bin/sh", "-c", f'{start} & exec "$@"', "sh"]


def _write_project(folder: Path, project: _ComposeProject, client: str, target: Path) -> None:
    """Write a Compose project in which the agent's service has the name that Harbor expects."""
    services = {}
    mentions = []
    for name, service in project.services.items():
        settings = service.model_dump(exclude_defaults=True)
        mentions += [str(volume) for volume in service.volumes]
        if service.build:
            mentions.append(_copied_by(_build_files(folder, service.build)[1]))
            settings["build"] = service.build.model_dump()
            settings.pop("image", None)
        if isinstance(needed := settings.get("depends_on"), dict):
            settings["depends_on"] = {MAIN if key == client else key: how for key, how in needed.items()}
        elif isinstance(needed, list):
            settings["depends_on"] = [MAIN if key == client else key for key in needed]
        if name == client:  # Other services still reach it by its old name.
            settings.setdefault("hostname", client)
        services[MAIN if name == client else name] = settings
    _copy_context(folder, folder, target, "\n".join(mentions))
    model = (project.model_extra or {}) | {"services": services}
    (target / _COMPOSE_FILE).write_text(yaml.safe_dump(model, sort_keys=False), encoding="utf-8")


def _settings(file: Path, client: _Service) -> dict[str, Any]:
    """Return the client's variables, working directory and limits as Harbor's `[environment]` has them."""
    env = {}
    for name, value in client.environment.items():
        if isinstance(value, bool):
            env[name] = str(value).lower()
        elif value is None:  # Compose takes it from the host, which needs --allow-env here.
            env[name] = f"${{{name}:-}}"
        else:
            env[name] = value.replace("$$", "$")
    limits = client.deploy.resources.limits
    settings = {"env": env, "workdir": client.working_dir, "cpus": limits.cpus or client.cpus}
    if memory := limits.memory or client.mem_limit:
        if not (size := _SIZE.fullmatch(memory)):
            raise InputError(f"{file}: memory = {memory!r}; write a size such as 2G or 512M")
        settings["memory_mb"] = max(1, int(float(size[1]) * _MEGABYTES[size[2].lower()]))
    return {key: value for key, value in settings.items() if value}
