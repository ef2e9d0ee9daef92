"""Check a task against one of Harbor's environment types, and describe its sandboxes in Harbor's terms.

Harbor is a framework for agent benchmarks, and an environment type is one of its providers of sandboxes, such
as Docker or a cloud service. Harbor runs in a process of its own, the *worker*. A *spec* is our own record of
all that is needed to start a sandbox.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.files import cache_folder, digest_parts, read_text
from shellcamp.core.task import PYTHON_IMAGE, Container, Network
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.base import IDLE, SandboxSpec
from shellcamp.sandbox.docker import compose, launch
from shellcamp.sandbox.docker import sandbox as docker
from shellcamp.sandbox.harbor import worker
from shellcamp.sandbox.harbor.sandbox import HarborSandbox
from shellcamp.sandbox.images import host
from shellcamp.sandbox.images.dockerfile import replace_images
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.resolver import ImageResolver
from shellcamp.sandbox.images.substitutes import (
    is_private,
    looks_like_path,
    named_substitute,
    refuse_private,
    substitute_for,
)

_VARIABLE_REFERENCE = re.compile(r"\$\{(?P<name>\w+)\}")


class Provider:
    """The back end `harbor:TYPE`, for one of Harbor's environment types. Its methods are those of `Backend`.

    Harbor's Docker type shares this machine's daemon, so it gets our images, `--image` and cache. Any other
    type pulls or builds its images itself.
    """

    def __init__(self, settings: SandboxSettings, resolver: ImageResolver) -> None:
        self._settings = settings
        self._resolver = resolver
        self._label = settings.backend
        self._kind = settings.backend.removeprefix("harbor:")
        self._is_local = self._kind == "docker"
        self._secrets: list[str] = []
        self._options = _expand_variables(settings.options, self._secrets)
        self._checked_worker: worker.Worker | None = None
        self._worker()

    def _worker(self) -> worker.Worker:
        """Return Harbor's worker. A new one first checks the type, its options and its credentials."""
        current = worker.shared()
        if current is self._checked_worker:
            return current
        kinds = current.submit("environments.kinds").result()
        if ":" not in self._kind and self._kind not in kinds:
            raise InputError(
                f"--sandbox {self._label}: Harbor has no such type; {suggest(self._kind, kinds)}"
            )
        preflight = current.submit(
            "environments.preflight",
            kind=self._kind,
            options=self._options,
            secrets=self._secrets,
            variables=dict(os.environ) | worker.NO_TELEMETRY,
            cwd=os.getcwd(),
        )
        try:
            preflight.result()
        except InputError as error:
            raise InputError(f"--sandbox {self._label}, in {worker.find_python()}: {error}") from error
        self._checked_worker = current
        return current

    def refusals(self, container: Container, users: Collection[str | None]) -> Iterator[str]:
        """Yield those reasons against running a container that can be told without asking Harbor."""
        # Harbor would fill the file's `${NAME}` from its own variables, which hold the provider's
        # credentials.
        if container.compose:
            yield f"{container.compose.name} needs --sandbox docker"
        if self._is_local:
            yield from docker.refusals(container, users)
            needs_harbors_firewall = container.later_networks or container.network.mode == "allowlist"
            if needs_harbors_firewall and not self._settings.pull:
                yield (
                    f"for an allowlist or a network_mode that changes, {self._label} pulls images, "
                    "and pulling is off; use --sandbox docker"
                )

    def prepare(self, container: Container) -> SandboxSpec:
        """Return the spec of a container's sandboxes, with a note for each limit that may not be enforced.

        This blocks. It raises InputError if the type cannot give the task what it asks for.
        """
        if reasons := list(self.refusals(container, ())):
            raise InputError("; ".join(reasons))
        image = self._resolver.for_container(container) if self._is_local else self._remote_image(container)
        spec = SandboxSpec(image, container, self._settings.processes)
        current = self._worker()
        try:
            with tempfile.TemporaryDirectory(dir=current.folder) as folder:
                enforced = current.submit("environments.check", folder=folder, plan=self._plan(spec)).result()
        except InputError as error:
            raise InputError(f"{self._label} refuses it: {error}") from error
        limits = ["cpus", "memory_mb", "storage_mb"]
        if self._is_local:
            limits.append("gpu_types")
        notes = [
            f"{self._label} does not promise to enforce environment.{limit}"
            for limit in limits
            if getattr(container.limits, limit) and limit not in enforced
        ]
        if not self._is_local:
            notes.append(f"{self._label} does not enforce sandbox.processes")
        image = image.model_copy(update={"notes": (*image.notes, *notes)})
        return SandboxSpec(image, container, spec.processes)

    def make(self, spec: SandboxSpec) -> HarborSandbox:
        """Make a sandbox, which the caller starts and closes."""
        self._worker()  # A worker that has died is replaced and checked here.
        return HarborSandbox(spec, self._plan(spec), self._label)

    def _remote_reference(self, name: str) -> str:
        """Return the image that stands for `name`, and refuse one that exists only on this machine."""
        reference = substitute_for(name, self._settings.images) or name
        refuse_private(reference)
        is_existing_path = reference != name and os.path.exists(reference)
        if reference in ("host", PYTHON_IMAGE) or looks_like_path(reference) or is_existing_path:
            raise InputError(
                f"{self._label} cannot use {reference!r}, which is on this machine; "
                f"pass --image {name}=REF, where REF is an image in a registry"
            )
        return reference

    def _remote_image(self, container: Container) -> Image:
        """Return an image whose id is a name for the provider to pull, or the path of a folder to build."""
        substitutes = self._settings.images
        dockerfile = container.dockerfile
        # `--image '*=REF'` replaces only the base of a Dockerfile, so the Dockerfile is still built.
        own_substitute = named_substitute(container.image, substitutes)
        can_pull = container.image and "*" not in substitutes and not is_private(container.image)
        if not dockerfile or (container.image and own_substitute) or can_pull:
            return Image(id=self._remote_reference(container.image))
        context = dockerfile.parent.resolve()
        text = replace_images(read_text(dockerfile), self._remote_reference)
        for path in context.rglob("*"):
            if path.is_symlink() and path.exists() and not path.resolve().is_relative_to(context):
                raise InputError(
                    f"{path}: a link to a file of this machine, which may be uploaded; remove it"
                )

        def fill(draft: Path) -> None:
            shutil.copytree(context, draft, symlinks=True, dirs_exist_ok=True)
            (draft / "Dockerfile").unlink(missing_ok=True)
            (draft / "Dockerfile").write_text(text, encoding="utf-8")

        modes = sorted((str(path.relative_to(context)), path.lstat().st_mode) for path in context.rglob("*"))
        return Image(id=str(host.cached_folder((text, digest_parts(context, ["."]), modes), fill)))

    def _plan(self, spec: SandboxSpec) -> dict[str, Any]:
        """Return the values from which `inside/environments.py` makes Harbor's environment."""
        container = spec.container
        needs_build = spec.image.id.startswith("/")
        limits = container.limits.model_dump(include={"cpus", "memory_mb", "storage_mb", "gpus", "gpu_types"})
        config = {name: value for name, value in limits.items() if value}
        config["build_timeout_sec"] = container.build_seconds
        config["docker_image"] = None if needs_build else spec.image.id
        networks = [container.network, *container.later_networks]
        options = dict(self._options)
        if self._is_local:
            # For no network at all Harbor would pull and build a firewall, though Docker can do it alone.
            # So Harbor is told that the network is public, and our Compose file takes it away.
            offline = networks == [Network(mode="no-network")]
            if offline:
                networks = [Network(mode="public")]
            options["extra_docker_compose"] = [_compose_file(spec, offline, self._worker().folder)]
        else:
            # Only an entry point needs these, since commands get all variables from us. Values with a `$` are
            # left out, because Harbor would fill in a `${NAME}` from the host.
            config["env"] = {name: value for name, value in container.env.items() if "$" not in value}
        empty_folder = cache_folder() / "host/empty"
        empty_folder.mkdir(parents=True, exist_ok=True)
        return {
            "kind": self._kind,
            "name": f"shellcamp-{hashlib.sha256(spec.image.id.encode()).hexdigest()[:12]}",
            "context": spec.image.id if needs_build else empty_folder,
            "config": config,
            "networks": [network.model_dump() for network in networks],
            "options": options,
        }


def _compose_file(spec: SandboxSpec, offline: bool, folder: Path) -> Path:
    """Write a Compose file that gives Harbor's container the settings of our own Docker back end."""
    image = spec.image
    container = spec.container
    main: dict[str, Any] = {
        "command": [image.bash, "-c", IDLE],
        "environment": image.env | container.env,
        "healthcheck": {"disable": True},
        "labels": {launch.LABEL: ""},
        "pids_limit": spec.processes,
        "pull_policy": "never",
        "stop_grace_period": "0s",
        "volumes": [
            {"type": "bind", "source": source, "target": target, "read_only": True}
            for target, source in image.read_only.items()
        ],
    }
    if offline:
        main["network_mode"] = "none"
    if container.limits.memory_mb:
        main["memswap_limit"] = f"{container.limits.memory_mb}m"
    if container.workdir:
        main["working_dir"] = container.workdir
    text = compose.escape(json.dumps({"services": {"main": main}}, ensure_ascii=False))
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, delete=False) as file:
            file.write(text)
        os.replace(file.name, path)
    return path


def _expand_variables(value: Any, secrets: list[str], key: str = "sandbox.options") -> Any:
    """Replace each `${NAME}` among the options with the host's value.

    Any text may be a credential, so each is added to `secrets`.
    """
    if isinstance(value, dict):
        return {name: _expand_variables(item, secrets, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item, secrets, key) for item in value]
    if isinstance(value, str):
        if reference := _VARIABLE_REFERENCE.fullmatch(value):
            if reference["name"] not in os.environ:
                raise InputError(f"{key} = {value!r}, but {reference['name']} is not set; set it")
            value = os.environ[reference["name"]]
        secrets.append(value)
    return value
