"""Choose a back end, ready what a task needs of it, and make its sandboxes.

`Backend.prepare` does the slow work once for each container of a task, such as pulling or building its image,
and returns a *spec* (`SandboxSpec`), which holds all that is needed to start a sandbox. `Backend.make` then
turns that spec into a new sandbox for each rollout.

A back end is a way to make sandboxes: `native` uses Linux namespaces, `docker` uses a Docker daemon, and
`harbor:TYPE` uses one of the providers that the benchmark framework Harbor supports.
"""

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


@functools.cache
def native_obstacle() -> str | None:
    """Start a native sandbox, and return the reason if that does not work on this host."""

    async def probe() -> None:
        sandbox = native.NativeSandbox(SandboxSpec(host_image()))
        try:
            await sandbox.start()
            result = await sandbox.exec(":", timeout=60)
            if result.exit_code:
                raise ShellcampError(result.output.strip())
        finally:
            await sandbox.close()

    try:
        with ThreadPoolExecutor(1) as thread:  # The caller's thread may have an event loop running.
            thread.submit(asyncio.run, probe()).result()
    except (ShellcampError, OSError) as error:
        return str(error).removesuffix("; run `shellcamp doctor`")
    return None


def docker_obstacle() -> str | None:
    """Return the reason why Docker cannot be used on this host, or None."""
    try:
        client.daemon_info()
    except ShellcampError as error:
        return str(error)
    return None


def choose_backend(backend: str) -> str:
    """Resolve the name `auto`. It means the native back end, unless only Docker works on this host."""
    if backend != "auto":
        return backend
    return "docker" if native_obstacle() and not docker_obstacle() else "native"


def open_cache(settings: SandboxSettings | None = None) -> ImageCache:
    """Open the cache of images, which holds those of both the native and the Docker back end."""
    settings = settings or SandboxSettings()
    return ImageCache({"native": Buildah(settings), "docker": DockerBuilder()}, settings.cache_gb)


class Backend:
    """The back end that a run's settings name: `native`, `docker` or `harbor:TYPE`.

    With `look_only` nothing is pulled or built, and `prepare` raises for an image that is not cached.
    """

    def __init__(self, settings: SandboxSettings, *, look_only: bool = False) -> None:
        self.name = choose_backend(settings.backend)
        self._settings = settings
        builder = "native" if self.name == "native" else "docker"
        self._images = ImageResolver(builder, open_cache(settings), settings, look_only=look_only)
        self._harbor = Provider(settings, self._images) if self.name.startswith("harbor:") else None

    def refusals(self, container: Container, users: Collection[str | None]) -> list[str]:
        """List the reasons why this back end cannot run a container whose commands run as these `users`."""
        if self._harbor:
            return list(self._harbor.refusals(container, users))
        if self.name == "native":
            return list(native.refusals(container, users))
        return list(docker.refusals(container, users))

    def prepare(self, container: Container) -> SandboxSpec:
        """Pull or build a container's images, and return the spec of its sandboxes.

        This blocks. It raises InputError if the task is at fault.
        """
        if self._harbor:
            spec = self._harbor.prepare(container)
        elif self.name == "native":
            spec = self._prepare_native(container)
        else:
            spec = self._prepare_docker(container)
        return _with_index_variables(spec, self._settings)

    def forget(self, container: Container) -> None:
        """Have the next `prepare` pull or build the container's images again."""
        self._images.forget(container)

    def make(self, spec: SandboxSpec) -> Sandbox:
        """Make a sandbox, which the caller starts and closes."""
        if self._harbor:
            return self._harbor.make(spec)
        if self.name == "native":
            return native.NativeSandbox(spec)
        return docker.DockerSandbox(spec)

    def _prepare_native(self, container: Container) -> SandboxSpec:
        image = _with_bash(self._images.for_container(container), container)
        allowed = self._allow_rules if "public" in container.network_modes else ()
        settings = self._settings
        return SandboxSpec(image, container, settings.processes, settings.storage_mb, allowed=allowed)

    def _prepare_docker(self, container: Container) -> SandboxSpec:
        settings = self._settings
        if container.compose or "allowlist" in container.network_modes:
            project, services = compose.read_project(container, self._images, settings)
            spec = SandboxSpec(
                services[MAIN], container, settings.processes, project=project, services=services
            )
        else:
            spec = SandboxSpec(self._images.for_container(container), container, settings.processes)
        if container.network_modes == {"no-network"}:
            return spec
        # The container that installs the firewall needs a Python. The host's own needs no download, but only
        # a daemon on this machine can mount it.
        name = PYTHON_IMAGE if client.is_on_this_host() else settings.proxy_image
        network_image = self._images.for_container(Container(image=name))
        return replace(spec, allowed=(*self._allow_rules, *self._docker_rules), network_image=network_image)

    @functools.cached_property
    def _allow_rules(self) -> tuple[network.Rule, ...]:
        return network.allowed_by(self._settings)

    @functools.cached_property
    def _docker_rules(self) -> list[network.Rule]:
        return launch.shared_network_rules()


def _with_index_variables(spec: SandboxSpec, settings: SandboxSettings) -> SandboxSpec:
    """Point each container of a sandbox with a network at the run's package index and HTTP proxy.

    The task's own values for these variables win.
    """
    modes = spec.container.network_modes
    if modes == {"no-network"}:
        return spec
    variables = network.index_variables(settings)
    if "allowlist" not in modes:  # An allowlist has a proxy of its own.
        variables |= network.proxy_variables(settings, spec.services)
    project = copy.deepcopy(spec.project)
    if project:
        for service in project["services"].values():
            service["environment"] = compose.escape_values(variables) | service.get("environment", {})
    container = spec.container.model_copy(update={"env": variables | spec.container.env})
    return replace(spec, container=container, project=project)


def _with_bash(image: Image, container: Container) -> Image:
    """Find bash in the layers of a native image, and return the image with that path."""
    if image.on_host:
        return image
    for path in ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"):
        if any(os.path.lexists(layer + path) for layer in image.layers["/"]):
            return image.model_copy(update={"bash": path})
    raise BuildError(f"{container.image or container.dockerfile}: holds no bin/bash, which tasks need")


def check_hidden(path: Path, image: Image) -> None:
    """Refuse a task that lies in a folder which its image shows, since the agent could read it there.

    `path` is the task's folder on the host.
    """
    shown = list(image.read_only.values())
    for layers in image.layers.values():
        shown += layers
    # A host's folder is covered if the sandbox has another folder mounted in its place.
    covered = [target for target, source in image.read_only.items() if target != source]
    is_shown = any(path.is_relative_to(folder) for folder in shown)
    is_covered = any(path.is_relative_to(folder) for folder in covered)
    if is_shown and not is_covered:
        raise InputError("the task lies inside its image, where the agent could read its tests; move it")
