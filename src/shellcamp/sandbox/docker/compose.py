"""Read a task's Compose file into a model that reaches nothing of the host, with every image ready."""

import json
import os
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
_HARMLESS = """
    build cap_drop command cpu_shares cpus depends_on deploy dns dns_search domainname entrypoint env_file
    environment expose extra_hosts group_add healthcheck hostname image init labels links mem_limit
    mem_reservation memswap_limit network_mode networks pids_limit platform read_only restart shm_size
    stdin_open stop_grace_period stop_signal tmpfs tty ulimits user volumes working_dir
""".split()  # noqa: SIM905
# The first two would clash between rollouts.
_DROPPED = ("ports", "container_name", "pull_policy", "logging")
_LOGS = "/harbor-logs"


def read_project(
    container: Container, library: ImageResolver, settings: SandboxSettings
) -> tuple[dict[str, Any], dict[str, Image]]:
    """The model, and each service's image."""
    if not client.has_compose():
        raise InputError("Compose files and allowlists need the plug-in Docker Compose v2; install it")
    model = (
        _resolve(container.compose, container, settings) if container.compose else {"services": {MAIN: {}}}
    )
    images = {}
    for name, service in model["services"].items():
        named, build = service.pop("image", ""), service.pop("build", None)
        if build:
            context = Path(build["context"])
            dockerfile, arguments = context / build.get("dockerfile", "Dockerfile"), build.get("args") or {}
            arguments = {
                key: value.replace("$$", "$") for key, value in arguments.items() if value is not None
            }
            images[name] = library.built(
                builder.ImageBuild(
                    dockerfile, context, container.build_seconds, arguments, build.get("target", "")
                )
            )
        elif name == MAIN and named in ("", MAIN):
            if not (container.image or container.dockerfile):
                raise InputError(
                    f"{container.compose}: the service main has no image, and there is no Dockerfile"
                )
            images[name] = library.for_container(container)
        else:
            substitute = substitute_for(named, settings.images)
            notes = (f"image {named} was replaced by {substitute}",) if substitute else ()
            images[name] = library.named(named, container.build_seconds).model_copy(update={"notes": notes})
    if "allowlist" in container.network_modes:
        model["services"][PROXY] = {}
        images[PROXY] = library.named(settings.proxy_image, container.build_seconds)
    return model, images


def _resolve(file: Path, container: Container, settings: SandboxSettings) -> dict[str, Any]:
    folder = file.parent.resolve()
    try:
        raw = yaml.safe_load(text := read_text(file))
        check_nesting(raw, file)
        _refuse(file, _unsafe_sources(raw, folder))
    except (yaml.YAMLError, RecursionError, AttributeError, TypeError, KeyError) as error:
        raise InputError(f"{file}: not a Compose file ({' '.join(str(error).split())})") from error
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "main.yaml").write_text(f"services: {{{MAIN}: {{image: {MAIN}}}}}")
        Path(temporary, "task.yaml").write_text(text, encoding="utf-8")
        argv = [client.program(), "compose", "--project-name=task", f"--project-directory={folder}"]
        argv += [f"--file={temporary}/main.yaml", f"--file={temporary}/task.yaml", "config", "--format=json"]
        try:
            model: dict[str, Any] = json.loads(
                builder.run(argv, env=_variables(folder, container, settings), quiet=True)
            )
        except BuildError as error:
            raise InputError(f"{file}: Compose refuses it: {error}") from error
    for service in model["services"].values():
        for key in _DROPPED:
            service.pop(key, None)
        service["volumes"] = [each for each in service.get("volumes", ()) if each.get("source") != _LOGS]
        for volume in service["volumes"]:  # A bind is of the task's own folder.
            volume["read_only"] = volume.get("read_only") or volume["type"] == "bind"
    _refuse(file, _unsafe_settings(model, folder))
    # Without the names that Compose gave them, which each rollout must have its own of.
    return {"services": model["services"]} | {
        kind: {name: {} for name in model.get(kind, ())} for kind in ("networks", "volumes")
    }


def _variables(folder: Path, container: Container, settings: SandboxSettings) -> dict[str, str]:
    """What `${VAR}` sees: the task's own values, those allowed, and the ones that older Harbor tasks use."""
    known = {
        "CONTEXT_DIR": str(folder),
        "MAIN_IMAGE_NAME": MAIN,
        "TEST_DIR": "/tests",
        "NETWORK_MODE": "bridge",
    }
    known |= {"CPUS": f"{container.limits.cpus or 1:g}", "MEMORY": f"{container.limits.memory_mb or 2048}M"}
    for part in ("verifier", "agent"):
        known |= {f"HOST_{part.upper()}_LOGS_PATH": _LOGS, f"ENV_{part.upper()}_LOGS_PATH": f"/logs/{part}"}
    known |= {name: os.environ[name] for name in settings.allow_env if name in os.environ}
    # These would steer the docker command itself, which runs on the host.
    steering = (
        "LD_",
        "DYLD_",
        "DOCKER_",
        "COMPOSE_",
        "BUILDX_",
        "GO",
        "OTEL_",
        "XDG_",
        "PATH",
        "HOME",
        "GCONV_",
    )
    known |= {name: value for name, value in container.env.items() if not name.startswith(steering)}
    return known | {"DOCKER_CONFIG": os.environ.get("DOCKER_CONFIG") or str(Path.home() / ".docker")}


def _refuse(file: Path, faults: Iterator[str]) -> None:
    if found := ", ".join(dict.fromkeys(faults)):
        raise InputError(f"{file}: refused, since it could reach the host: {found}")


def _inside(path: str, folder: Path) -> bool:
    return not any(sign in path for sign in ("$", "~", "://", "@")) and (
        folder / path
    ).resolve().is_relative_to(folder)


def _unsafe_sources(raw: Mapping[str, Any], folder: Path) -> Iterator[str]:
    """What Compose would read from the host while it loads the file."""
    yield from (key for key in ("include", "secrets", "configs") if raw.get(key))
    if not _inside(".env", folder):
        yield ".env"
    for name, service in raw["services"].items():
        keys = (
            key for key in service or () if key not in (*_HARMLESS, *_DROPPED) and not key.startswith("x-")
        )
        yield from (f"{name}.{key}" for key in keys if service[key])
        files = (service or {}).get("env_file") or []
        for each in files if isinstance(files, list) else [files]:
            if not _inside(each["path"] if isinstance(each, dict) else each, folder):
                yield f"{name}.env_file"


def _unsafe_settings(model: Mapping[str, Any], folder: Path) -> Iterator[str]:
    def outside(path: str | Path) -> bool:
        return not (
            os.path.isabs(path) and os.path.exists(path) and Path(path).resolve().is_relative_to(folder)
        )

    for kind in ("networks", "volumes"):
        for name, settings in model.get(kind, {}).items():
            if settings.get("external") or settings.get("driver_opts"):
                yield f"{kind}.{name}"
    for name, service in model["services"].items():
        if service.get("network_mode") == "bridge":
            del service["network_mode"]
        if not service.get("network_mode", "none").startswith(("none", "service:")):
            yield f"{name}.network_mode"
        if service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices"):
            yield f"{name}.deploy's devices"
        for volume in service["volumes"]:
            if volume["type"] not in ("volume", "tmpfs") and outside(volume.get("source", "")):
                yield f"{name}'s volume {volume.get('source')}"
        if build := service.get("build"):
            yield from (
                f"{name}.build.{key}" for key in build.keys() - {"context", "dockerfile", "args", "target"}
            )
            if outside(build["context"]) or outside(
                Path(build["context"], build.get("dockerfile", "Dockerfile"))
            ):
                yield f"{name}.build"
