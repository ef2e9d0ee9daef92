"""One of Harbor's environment types: what it refuses, and what its sandboxes are made from."""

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
from shellcamp.sandbox.docker import sandbox as docker
from shellcamp.sandbox.harbor import worker
from shellcamp.sandbox.harbor.sandbox import HarborSandbox
from shellcamp.sandbox.images import host
from shellcamp.sandbox.images.dockerfile import replace_images
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.resolver import ImageResolver
from shellcamp.sandbox.images.substitutes import named_substitute, substitute_for

_ONLY_HERE = re.compile(rf"host|{PYTHON_IMAGE}|[/.~].*|.*\.(tar(\.\w+)?|tgz)")


class Provider:
    """Harbor's Docker type shares this machine's daemon, so it gets our images, `--image` and cache."""

    def __init__(self, settings: SandboxSettings, library: ImageResolver) -> None:
        self._settings, self._library, self._label = settings, library, settings.backend
        self._kind = settings.backend.removeprefix("harbor:")
        self._local = self._kind == "docker"
        secrets: list[str] = []
        self._options = _expanded(settings.options, secrets)
        self._preflight = {"kind": self._kind, "options": self._options, "secrets": secrets}
        self._checked: worker.Worker | None = None
        self._worker()

    def _worker(self) -> worker.Worker:
        if (current := worker.shared()) is self._checked:
            return current
        kinds = current.submit("environments.kinds").result()
        if ":" not in self._kind and self._kind not in kinds:
            raise InputError(
                f"--sandbox {self._label}: Harbor has no such type; {suggest(self._kind, kinds)}"
            )
        state = {"variables": dict(os.environ) | worker.QUIET, "cwd": os.getcwd()}
        try:
            current.submit("environments.preflight", **self._preflight, **state).result()
        except InputError as error:
            raise InputError(f"--sandbox {self._label}, in {worker.find_python()}: {error}") from error
        self._checked = current
        return current

    def refusals(self, container: Container, users: Collection[str | None]) -> Iterator[str]:
        if container.compose:  # Harbor would fill it in from the variables that hold the credentials.
            yield f"{container.compose.name} needs --sandbox docker"
        if self._local:
            yield from docker.refusals(container, users)
            if not self._settings.pull and (
                container.later_networks or container.network.mode == "allowlist"
            ):
                yield (
                    f"for an allowlist or a network_mode that changes, {self._label} pulls images, "
                    "and pulling is off; use --sandbox docker"
                )

    def prepare(self, container: Container) -> SandboxSpec:
        """Blocks. Raises InputError for what the type cannot enforce."""
        if reasons := list(self.refusals(container, ())):
            raise InputError("; ".join(reasons))
        image = self._library.for_container(container) if self._local else self._remote_image(container)
        spec, current = SandboxSpec(image, container, self._settings.processes), self._worker()
        try:
            with tempfile.TemporaryDirectory(dir=current.folder) as folder:
                enforced = current.submit("environments.check", folder=folder, plan=self._plan(spec)).result()
        except InputError as error:
            raise InputError(f"{self._label} refuses it: {error}") from error
        asked = ["cpus", "memory_mb", "storage_mb", *["gpu_types"] * self._local]
        notes = [
            f"{self._label} does not promise to enforce environment.{name}"
            for name in asked
            if getattr(container.limits, name) and name not in enforced
        ]
        notes += [f"{self._label} does not enforce sandbox.processes"] * (not self._local)
        return SandboxSpec(
            image.model_copy(update={"notes": (*image.notes, *notes)}), container, spec.processes
        )

    def make(self, spec: SandboxSpec) -> HarborSandbox:
        self._worker()
        return HarborSandbox(spec, self._plan(spec), self._label)

    def _reference(self, name: str) -> str:
        reference = substitute_for(name, self._settings.images) or name
        if _ONLY_HERE.fullmatch(reference) or (reference != name and os.path.exists(reference)):
            raise InputError(
                f"{self._label} cannot use {reference!r}, which is on this machine; "
                f"pass --image {name}=REF, where REF is an image in a registry"
            )
        return reference

    def _remote_image(self, container: Container) -> Image:
        """Its id is a reference, or the absolute path of a folder for the provider to build."""
        images, dockerfile = self._settings.images, container.dockerfile
        if not dockerfile or (
            container.image and ("*" not in images or named_substitute(container.image, images))
        ):
            return Image(id=self._reference(container.image))
        context, text = dockerfile.parent.resolve(), replace_images(read_text(dockerfile), self._reference)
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
        container, built = spec.container, spec.image.id.startswith("/")
        config = container.limits.model_dump(include={"cpus", "memory_mb", "storage_mb", "gpus", "gpu_types"})
        config = {name: value for name, value in config.items() if value}
        config |= {
            "build_timeout_sec": container.build_seconds,
            "docker_image": None if built else spec.image.id,
        }
        networks, options = [container.network, *container.later_networks], dict(self._options)
        if self._local:
            # Harbor would pull and build a firewall for what Docker can do alone.
            offline = networks == [Network()]
            networks = [Network(mode="public")] if offline else networks
            options["extra_docker_compose"] = [_compose_file(spec, offline, self._worker().folder)]
        else:  # For an entry point. Harbor would fill in a `${NAME}`, and commands get them all from us.
            config["env"] = {name: value for name, value in container.env.items() if "$" not in value}
        (empty := cache_folder() / "host/empty").mkdir(parents=True, exist_ok=True)
        return {
            "kind": self._kind,
            "name": f"shellcamp-{hashlib.sha256(spec.image.id.encode()).hexdigest()[:12]}",
            "context": spec.image.id if built else empty,
            "config": config,
            "networks": [each.model_dump() for each in networks],
            "options": options,
        }


def _compose_file(spec: SandboxSpec, offline: bool, folder: Path) -> Path:
    """What our own Docker back end gives a container."""
    image, memory = spec.image, spec.container.limits.memory_mb
    main: dict[str, Any] = {
        "command": [image.bash, "-c", IDLE],
        "environment": image.env | spec.container.env,
        "healthcheck": {"disable": True},
        "labels": {"shellcamp.sandbox": ""},
        "pids_limit": spec.processes,
        "pull_policy": "never",
        "stop_grace_period": "0s",
        "volumes": [
            {"type": "bind", "source": source, "target": target, "read_only": True}
            for target, source in image.read_only.items()
        ],
    }
    main |= {"network_mode": "none"} if offline else {}
    main |= {"memswap_limit": f"{memory}m"} if memory else {}
    main |= {"working_dir": spec.container.workdir} if spec.container.workdir else {}
    text = json.dumps({"services": {"main": main}}, ensure_ascii=False).replace("$", "$$")
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, delete=False) as file:
            file.write(text)
        os.replace(file.name, path)
    return path


def _expanded(value: Any, secrets: list[str], key: str = "sandbox.options") -> Any:
    """With the host's value for each `${NAME}`. What may be a credential is added to `secrets`."""
    if isinstance(value, dict):
        return {name: _expanded(each, secrets, f"{key}.{name}") for name, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, secrets, key) for each in value]
    if isinstance(value, str):
        if hit := re.fullmatch(r"\$\{(\w+)\}", value):
            if hit[1] not in os.environ:
                raise InputError(f"{key} = {value!r}, but {hit[1]} is not set; set it")
            value = os.environ[hit[1]]
        secrets.append(value)
    return value
