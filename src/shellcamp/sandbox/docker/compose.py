"""Read a task's Compose file, refuse whatever in it could reach the host, and ready its images.

The file is checked twice. Compose reads other files while it loads one, so the raw YAML is checked before
Compose sees it. Then `docker compose config` fills in the variables and spells out every short form, and that
result, the *project*, is checked too.

Harbor is the benchmark framework whose task format we read. There the agent works in the service `main`.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from shellcamp.core.errors import BuildError, InputError
from shellcamp.core.files import check_nesting, read_text
from shellcamp.core.task import MAIN, Container
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.docker import client
from shellcamp.sandbox.images import builder
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.resolver import ImageResolver
from shellcamp.sandbox.images.substitutes import substitute_for

PROXY = "shellcamp-proxy"
"""The name of the HTTP proxy's service, which lets a task reach only the hosts on its allowlist."""
_ALLOWED_KEYS = """
    build cap_drop command cpu_shares cpus depends_on deploy dns dns_search domainname entrypoint env_file
    environment expose extra_hosts group_add healthcheck hostname image init labels links mem_limit
    mem_reservation memswap_limit network_mode networks pids_limit platform read_only restart shm_size
    stdin_open stop_grace_period stop_signal tmpfs tty ulimits user volumes working_dir
""".split()  # noqa: SIM905
_DROPPED_KEYS = ("ports", "container_name", "pull_policy", "logging")
"""A service may have these keys, but they are removed. The first two would clash between rollouts."""
_ALLOWED_BUILD_KEYS = {"context", "dockerfile", "args", "target"}
_HOST_LOGS = "/harbor-logs"
"""The stand-in for the host's log folders, which older Harbor tasks mount. Those mounts are removed."""
_STEERS_DOCKER = re.compile(
    r"(LD|DYLD|DOCKER|COMPOSE|BUILDX|OTEL|XDG|GCONV)_.*|PATH|HOME"
    r"|GO(DEBUG|GC|MAXPROCS|MEMLIMIT|TRACEBACK|RACE|COVERDIR)"
)
"""The variables that would steer the docker command itself, a Go program that runs on the host."""


def escape(text: str) -> str:
    """Write a text so that Compose takes it literally, and fills in no `$NAME`."""
    return text.replace("$", "$$")


def escape_values(variables: Mapping[str, str]) -> dict[str, str]:
    """Write the values of variables so that Compose takes them literally."""
    return {name: escape(value) for name, value in variables.items()}


def read_project(
    container: Container, resolver: ImageResolver, settings: SandboxSettings
) -> tuple[dict[str, Any], dict[str, Image]]:
    """Return a container's project, without the keys `image` and `build`, and the image of each service."""
    if not client.has_compose():
        raise InputError("Compose files and allowlists need the plug-in Docker Compose v2; install it")
    project: dict[str, Any] = {"services": {MAIN: {}}}
    if container.compose:
        project = _load(container.compose, container, settings)
    images = {}
    for name, service in project["services"].items():
        image_name = service.pop("image", "")
        build = service.pop("build", None)
        if build:
            images[name] = resolver.built(_image_build(build, container.build_seconds))
        elif name == MAIN and image_name in ("", MAIN):
            if not (container.image or container.dockerfile):
                raise InputError(
                    f"{container.compose}: the service main has no image, and there is no Dockerfile"
                )
            images[name] = resolver.for_container(container)
        else:
            substitute = substitute_for(image_name, settings.images)
            notes = (f"image {image_name} was replaced by {substitute}",) if substitute else ()
            image = resolver.named(image_name, container.build_seconds)
            images[name] = image.model_copy(update={"notes": notes})
    if "allowlist" in container.network_modes:
        project["services"][PROXY] = {}
        images[PROXY] = resolver.named(settings.proxy_image, container.build_seconds)
    return project, images


def _image_build(build: Mapping[str, Any], seconds: float) -> builder.ImageBuild:
    """Convert the `build` table of a service."""
    given = build.get("args") or {}
    arguments = {name: value.replace("$$", "$") for name, value in given.items() if value is not None}
    context = Path(build["context"])
    return builder.ImageBuild(_dockerfile_of(build), context, seconds, arguments, build.get("target", ""))


def _dockerfile_of(build: Mapping[str, Any]) -> Path:
    return Path(build["context"], build.get("dockerfile", "Dockerfile"))


def _load(file: Path, container: Container, settings: SandboxSettings) -> dict[str, Any]:
    """Lay a Compose file over a bare service `main`, as Harbor does, and return the checked project."""
    folder = file.parent.resolve()
    try:
        text = read_text(file)
        raw = yaml.safe_load(text)
        check_nesting(raw, file)
        _refuse(file, _unsafe_in_file(raw, folder))
    except (yaml.YAMLError, RecursionError, AttributeError, TypeError, KeyError) as error:
        raise InputError(f"{file}: not a Compose file ({' '.join(str(error).split())})") from error
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "main.yaml").write_text(f"services: {{{MAIN}: {{image: {MAIN}}}}}")
        Path(temporary, "task.yaml").write_text(text, encoding="utf-8")
        argv = [client.program(), "compose", "--project-name=task", f"--project-directory={folder}"]
        argv += [f"--file={temporary}/main.yaml", f"--file={temporary}/task.yaml", "config", "--format=json"]
        try:
            output = builder.run(argv, env=_variables(folder, container, settings), quiet=True)
        except BuildError as error:
            raise InputError(f"{file}: Compose refuses it: {error}") from error
    loaded: dict[str, Any] = json.loads(output)
    for service in loaded["services"].values():
        for key in _DROPPED_KEYS:
            service.pop(key, None)
        if service.get("network_mode") == "bridge":  # This asks only for Docker's usual network.
            del service["network_mode"]
        volumes = service.get("volumes", ())
        service["volumes"] = [volume for volume in volumes if volume.get("source") != _HOST_LOGS]
        for volume in service["volumes"]:  # A bind mount shows the task's own folder, which must not change.
            volume["read_only"] = volume.get("read_only") or volume["type"] == "bind"
    _refuse(file, _unsafe_in_project(loaded, folder))
    project = {"services": loaded["services"]}
    for kind in ("networks", "volumes"):
        # Their settings are dropped, and with them the fixed names that all rollouts would share.
        project[kind] = {name: {} for name in loaded.get(kind, ())}
    return project


def _variables(folder: Path, container: Container, settings: SandboxSettings) -> dict[str, str]:
    """Return what `${NAME}` sees: the variables of older Harbor tasks, those allowed, and the task's own."""
    variables = {
        "CONTEXT_DIR": str(folder),
        "MAIN_IMAGE_NAME": MAIN,
        "TEST_DIR": "/tests",
        "NETWORK_MODE": "bridge",
        "CPUS": f"{container.limits.cpus or 1:g}",
        "MEMORY": f"{container.limits.memory_mb or 2048}M",
        "HOST_VERIFIER_LOGS_PATH": _HOST_LOGS,
        "ENV_VERIFIER_LOGS_PATH": "/logs/verifier",
        "HOST_AGENT_LOGS_PATH": _HOST_LOGS,
        "ENV_AGENT_LOGS_PATH": "/logs/agent",
    }
    variables |= {name: os.environ[name] for name in settings.allow_env if name in os.environ}
    for name, value in container.env.items():
        if not _STEERS_DOCKER.fullmatch(name):
            variables[name] = value
    variables["DOCKER_CONFIG"] = os.environ.get("DOCKER_CONFIG") or str(Path.home() / ".docker")
    return variables


def _refuse(file: Path, unsafe_keys: Iterator[str]) -> None:
    """Raise an InputError that names each of the unsafe keys once, if there are any."""
    if names := ", ".join(dict.fromkeys(unsafe_keys)):
        raise InputError(f"{file}: refused, since it could reach the host: {names}")


def _unsafe_in_file(raw: Mapping[str, Any], folder: Path) -> Iterator[str]:
    """Yield the keys that are not allowed, and those that would make Compose read the host's files."""
    for key in ("include", "secrets", "configs"):
        if raw.get(key):
            yield key
    if not _is_plain_path_inside(".env", folder):  # Compose reads this file unasked, and it may be a link.
        yield ".env"
    for name, service in raw["services"].items():
        service = service or {}
        for key in service:
            is_known = key in _ALLOWED_KEYS or key in _DROPPED_KEYS or key.startswith("x-")
            if not is_known and service[key]:
                yield f"{name}.{key}"
        env_files = service.get("env_file") or []
        if not isinstance(env_files, list):
            env_files = [env_files]
        for env_file in env_files:
            path = env_file["path"] if isinstance(env_file, dict) else env_file
            if not _is_plain_path_inside(path, folder):
                yield f"{name}.env_file"


def _is_plain_path_inside(path: str, folder: Path) -> bool:
    """Tell whether a path of the raw file lies in `folder`, and has nothing that Compose might expand."""
    if any(sign in path for sign in ("$", "~", "://", "@")):
        return False
    return (folder / path).resolve().is_relative_to(folder)


def _unsafe_in_project(project: Mapping[str, Any], folder: Path) -> Iterator[str]:
    """Yield the settings that would give a container or a build the host's network, devices or files."""

    def is_inside(path: str | Path) -> bool:
        return os.path.isabs(path) and os.path.exists(path) and Path(path).resolve().is_relative_to(folder)

    for kind in ("networks", "volumes"):
        for name, settings in project.get(kind, {}).items():
            if settings.get("external") or settings.get("driver_opts"):
                yield f"{kind}.{name}"
    for name, service in project["services"].items():
        if not service.get("network_mode", "none").startswith(("none", "service:")):
            yield f"{name}.network_mode"
        if service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices"):
            yield f"{name}.deploy's devices"
        for volume in service["volumes"]:
            if volume["type"] not in ("volume", "tmpfs") and not is_inside(volume.get("source", "")):
                yield f"{name}'s volume {volume.get('source')}"
        if build := service.get("build"):
            for key in build.keys() - _ALLOWED_BUILD_KEYS:
                yield f"{name}.build.{key}"
            if not (is_inside(build["context"]) and is_inside(_dockerfile_of(build))):
                yield f"{name}.build"
