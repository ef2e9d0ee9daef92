"""Choose a back end, ready what a task needs of it, and make its sandboxes."""

import asyncio
import copy
import functools
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from shellcamp.core.errors import BuildError, InputError, ShellcampError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import MAIN, PYTHON_IMAGE, Container
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox import network
from shellcamp.sandbox.base import SandboxSpec
from shellcamp.sandbox.docker import client, compose, launch
from shellcamp.sandbox.docker import sandbox as docker
from shellcamp.sandbox.docker.builder import DockerBuilder
from shellcamp.sandbox.harbor.provider import Provider
from shellcamp.sandbox.images.cache import ImageCache
from shellcamp.sandbox.images.host import host_image
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.resolver import ImageResolver
from shellcamp.sandbox.native import sandbox as native
from shellcamp.sandbox.native.buildah import Buildah
from shellcamp.sandbox.network import index_variables, proxy_variables


@functools.cache
def native_obstacle() -> str | None:
    """Found by starting one."""

    async def probe() -> None:
        sandbox = native.NativeSandbox(SandboxSpec(host_image()))
        try:
            await sandbox.start()
            if (result := await sandbox.exec(":", timeout=60)).exit_code:
                raise ShellcampError(result.output.strip())
        finally:
            await sandbox.close()

    try:
        with ThreadPoolExecutor(1) as thread:  # The caller may have a loop running.
            thread.submit(asyncio.run, probe()).result()
    except (ShellcampError, OSError) as error:
        return str(error).removesuffix("; run `shellcamp doctor`")
    return None


def docker_obstacle() -> str | None:
    try:
        client.daemon_info()
    except ShellcampError as error:
        return str(error)
    return None


def choose_backend(backend: str) -> str:
    if backend != "auto":
        return backend
    return "docker" if native_obstacle() and not docker_obstacle() else "native"


def open_cache(settings: SandboxSettings | None = None) -> ImageCache:
    settings = settings or SandboxSettings()
    return ImageCache({"native": Buildah(settings), "docker": DockerBuilder()}, settings.cache_gb)


class Backend:
    def __init__(self, settings: SandboxSettings, *, look_only: bool = False) -> None:
        """With `look_only` nothing is pulled or built, and `prepare` raises for what is not cached."""
        self.name, self._settings = choose_backend(settings.backend), settings
        builder = "native" if self.name == "native" else "docker"
        self._library = ImageResolver(builder, open_cache(settings), settings, look_only=look_only)
        self._harbor = Provider(settings, self._library) if self.name.startswith("harbor:") else None

    def refusals(self, container: Container, users: Collection[str | None]) -> list[str]:
        if self._harbor:
            return list(self._harbor.refusals(container, users))
        return list((native if self.name == "native" else docker).refusals(container, users))

    def prepare(self, container: Container) -> SandboxSpec:
        """Pulls and builds, so it blocks. Raises InputError if the task is at fault."""
        return _with_indexes(self._prepare(container), self._settings)

    def forget(self, container: Container) -> None:
        """Have the next `prepare` pull or build the container's images again."""
        self._library.forget(container)

    def _prepare(self, container: Container) -> SandboxSpec:
        if self._harbor:
            return self._harbor.prepare(container)
        settings, modes = self._settings, container.network_modes
        if self.name == "native":
            image = _with_bash(self._library.for_container(container), container)
            allowed = self._allowed if "public" in modes else ()
            return SandboxSpec(image, container, settings.processes, settings.storage_mb, allowed=allowed)
        if container.compose or "allowlist" in modes:
            project, services = compose.read_project(container, self._library, settings)
            spec = SandboxSpec(
                services[MAIN], container, settings.processes, project=project, services=services
            )
        else:
            spec = SandboxSpec(self._library.for_container(container), container, settings.processes)
        if modes == {"no-network"}:
            return spec
        # The host's own Python needs no download, but only a daemon on this machine can mount it.
        name = PYTHON_IMAGE if client.is_on_this_host() else settings.proxy_image
        network_image = self._library.for_container(Container(image=name))
        return replace(spec, allowed=(*self._allowed, *self._docker_rules), network_image=network_image)

    @functools.cached_property
    def _allowed(self) -> tuple[network.Rule, ...]:
        return network.allowed_by(self._settings)

    @functools.cached_property
    def _docker_rules(self) -> list[network.Rule]:
        return launch.shared_network_rules()

    def make(self, spec: SandboxSpec) -> Sandbox:
        if self._harbor:
            return self._harbor.make(spec)
        return native.NativeSandbox(spec) if self.name == "native" else docker.DockerSandbox(spec)


def _with_indexes(spec: SandboxSpec, settings: SandboxSettings) -> SandboxSpec:
    """Give the variables to each container of a sandbox that has a network. The task's own values win."""
    modes = spec.container.network_modes
    if modes == {"no-network"}:
        return spec
    variables = index_variables(settings)
    if "allowlist" not in modes:  # An allowlist has a proxy of its own.
        variables |= proxy_variables(settings, spec.services)
    project = copy.deepcopy(spec.project)
    for service in project["services"].values() if project else ():
        literal = {name: value.replace("$", "$$") for name, value in variables.items()}
        service["environment"] = literal | service.get("environment", {})
    container = spec.container.model_copy(update={"env": variables | spec.container.env})
    return replace(spec, container=container, project=project)


def _with_bash(image: Image, container: Container) -> Image:
    if image.on_host:
        return image
    for path in ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"):
        if any(os.path.lexists(folder + path) for folder in image.layers["/"]):
            return image.model_copy(update={"bash": path})
    raise BuildError(f"{container.image or container.dockerfile}: holds no bin/bash, which tasks need")


def check_hidden(path: Path, image: Image) -> None:
    """The agent could read a task that lies in a folder of its image."""
    shown = [folder for folders in image.layers.values() for folder in folders]
    masks = [target for target, source in image.read_only.items() if target != source]
    if any(map(path.is_relative_to, [*shown, *image.read_only.values()])) and not any(
        map(path.is_relative_to, masks)
    ):
        raise InputError("the task lies inside its image, where the agent could read its tests; move it")
