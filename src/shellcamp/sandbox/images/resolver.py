"""Turn what a task names into an image: a substitute, a pull or a build."""

import hashlib
import os
import re
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from shellcamp.core.errors import BuildError
from shellcamp.core.files import digest_parts, read_text
from shellcamp.core.task import PYTHON_IMAGE, Container
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.archives import normalize_script
from shellcamp.sandbox.images import builder, host, python
from shellcamp.sandbox.images.cache import ImageCache
from shellcamp.sandbox.images.dockerfile import replace_images, without_early_volumes
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.substitutes import (
    as_instructions,
    inherited_settings,
    named_substitute,
    plain_name,
    substitute_for,
    with_settings,
)
from shellcamp.sandbox.network import index_variables, proxy_variables

_REFERENCE = re.compile(r"\w[\w.-]*(:\d+(?=/))?(/\w[\w.-]*)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.A)
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")


class NotCached(Exception):
    """Raised by a library that only looks."""


class ImageResolver:
    """Its methods block. Any number of threads may call them."""

    def __init__(
        self, backend: str, cache: ImageCache, settings: SandboxSettings, *, look_only: bool = False
    ) -> None:
        self._backend, self._settings, self._look_only = backend, settings, look_only
        self._builder, self._cache = cache.builders[backend], cache
        self._stale: set[Path] = set()
        self._rebuilt: set[str] = set()
        self._named: dict[tuple[str, bool], tuple[Image | BuildError, float]] = {}
        self._pythons: dict[bool, Image] = {}

    def forget(self, container: Container) -> None:
        """Remove a container's image from the cache, and have its next build repeat every instruction."""
        self._cache.remove(self._backend, plain_name(container.image))
        self._named.clear()
        for file in filter(None, (container.dockerfile, container.compose)):
            self._stale.add(file.parent.resolve())

    def for_container(self, container: Container) -> Image:
        dockerfile, name = container.dockerfile, container.image
        note: tuple[str, ...] = ()
        own = named_substitute(name, self._settings.images)
        if name == PYTHON_IMAGE and not (own or dockerfile):
            return self._host_python(self._backend == "docker")
        # `*` stands for a base, so a Dockerfile is still built on it.
        if name and (own or not dockerfile or "*" not in self._settings.images):
            try:
                image = self.named(name, container.build_seconds)
                skipped = ("on the host image, nothing in environment/Dockerfile is done or copied",)
                return image.model_copy(update={"notes": skipped if dockerfile and image.on_host else ()})
            except BuildError:
                if own or not dockerfile:
                    raise
            why = "could not be pulled" if self._settings.pull else "is not cached and pulling is off"
            note = (f"docker_image {why}, so the task's Dockerfile was built instead",)
        assert dockerfile
        image = self.built(builder.ImageBuild(dockerfile, dockerfile.parent, container.build_seconds))
        return image.model_copy(update={"notes": note})

    def named(self, name: str, seconds: float = 600, *, stored: bool = False) -> Image:
        """With `stored` it is in the builder's store, where a build can start from it."""
        known, when = self._named.get((name, stored), (None, 0))
        # A failure may be a registry's passing one.
        if not (known.is_kept() if isinstance(known, Image) else known and time.monotonic() < when + 60):
            try:
                known = self._find(name, self._settings.images, seconds, stored or self._backend == "docker")
            except BuildError as error:
                known = error
            self._named[name, stored] = known, time.monotonic()
        if not isinstance(known, Image):
            raise BuildError(str(known))
        return with_settings(known, inherited_settings(name, self._settings))

    def _find(self, name: str, substitutes: Mapping[str, str], seconds: float, stored: bool) -> Image:
        # A name alone never reaches the host's files: only the user's mapping does.
        if (reference := substitute_for(name, substitutes)) is None:
            return self._pull(name, seconds)
        path = Path(reference).expanduser()
        if reference == "host":
            return host.with_programs(self._root(host.skeleton(), stored, "host"))
        if reference == PYTHON_IMAGE:
            return self._host_python(stored)
        if path.exists():
            try:
                return self._root(path.resolve(), stored, reference)
            except BuildError as error:
                raise BuildError(
                    f"--image {name}={reference}: not a usable root file system ({error})"
                ) from error
        if reference.startswith(("/", ".", "~")) or re.search(r"\.(tar(\.\w+)?|tgz)$", reference):
            raise BuildError(f"--image {name}={reference}: no such folder or tarball")
        rest = {
            key: value
            for key, value in substitutes.items()
            if key != "*" and plain_name(key) != plain_name(name)
        }
        return self._find(reference, rest, seconds, stored)

    def _host_python(self, stored: bool) -> Image:
        known = self._pythons.get(stored)
        if not (known and known.is_kept()):
            folder = python.root()
            known = self._pythons[stored] = python.with_python(
                self._root(folder, stored, PYTHON_IMAGE), folder
            )
        return known

    def _get(self, identity: object, name: str, make: Callable[[str], None]) -> Image:
        if image := self._cache.get(self._backend, identity, name, None if self._look_only else make):
            return image
        raise NotCached

    def _pull(self, name: str, seconds: float) -> Image:
        advice = f"pass --image {name}=REF, where REF is another image, a folder, a tarball or `host`"
        if not _REFERENCE.fullmatch(name):
            raise BuildError(f"{name!r} is not the name of an image; {advice}")
        if image := self._builder.local(name):
            return image
        if image := self._cache.get(self._backend, plain_name(name), name, None):
            return image
        if not self._settings.pull or self._look_only:
            raise BuildError(f"image {name!r} is not cached, and pulling is off; {advice}")
        try:
            return self._get(plain_name(name), name, lambda tag: self._builder.pull(name, tag, seconds))
        except BuildError as error:
            raise BuildError(f"image {name!r} cannot be pulled ({error}); {advice}") from error

    def _root(self, path: Path, stored: bool, name: str) -> Image:
        if path.is_dir() and not stored:
            return Image(layers={"/": (str(path),)})

        def load(tag: str) -> None:
            if path.is_dir():
                with tempfile.NamedTemporaryFile(suffix=".tar") as file:
                    builder.run(
                        ["tar", "--numeric-owner", "-C", str(path), "-cf", file.name, *_owner_options(), "."]
                    )
                    self._builder.load(Path(file.name), tag)
            elif tarfile.is_tarfile(path) or path.suffix == ".zst":
                self._builder.load(path, tag)
            else:
                raise BuildError("it is no tarball")

        stamps = hashlib.sha256()
        for file in (str(path), *_below(path)):
            status = os.lstat(file)
            stamps.update(repr((file, status.st_size, status.st_mtime_ns, status.st_mode)).encode())
        return self._get(stamps.hexdigest(), name, load)

    def built(self, build: builder.ImageBuild) -> Image:
        bases: list[Image] = []

        def base(name: str) -> str:
            bases.append(self.named(name, build.seconds, stored=True))
            return bases[-1].id

        def inherited(name: str) -> list[str]:
            return as_instructions(inherited_settings(name, self._settings))

        try:
            source = without_early_volumes(read_text(build.dockerfile))
            text = replace_images(source, base, build.arguments, inherited)
            on_host = any(each.on_host for each in bases)
            runs = sorted(
                os.path.relpath(file, build.context)
                for file in _below(build.context)
                if os.access(file, os.X_OK)
            )
            identity = (
                text,
                digest_parts(build.context, ["."]),
                runs,
                sorted(build.arguments.items()),
                build.target,
            )
            name = str(build.context.parent if build.context.name == "environment" else build.context)
            if not self._stale.isdisjoint([build.context.resolve(), *build.context.resolve().parents]):
                build = replace(build, fresh=True)
                if repr(identity) not in self._rebuilt:  # Several tasks may share the image.
                    self._rebuilt.add(repr(identity))
                    self._cache.remove(self._backend, identity)
            image = self._get(identity, name, lambda tag: self._build(build, text, bases, tag))
        except BuildError as error:
            raise BuildError(f"{build.dockerfile} did not build: {error}") from error
        return host.with_programs(image) if on_host else image

    def _build(self, build: builder.ImageBuild, text: str, bases: list[Image], tag: str) -> None:
        with ExitStack() as stack:
            for each in bases:
                stack.enter_context(each.in_use())
            folder, context = Path(stack.enter_context(tempfile.TemporaryDirectory())), build.context
            # As arguments these reach every RUN, but neither the image nor its name in the cache.
            indexes = index_variables(self._settings)
            declarations = [f"ARG {name}" for name in indexes]
            text = replace_images(text, lambda name: name, build.arguments, lambda _: declarations)
            (folder / "Dockerfile").write_text(text, encoding="utf-8")
            # If an editor converted the Dockerfile, it did the scripts too. Else their bytes are meant.
            if normalize_script(raw := build.dockerfile.read_bytes()) != raw:
                context = shutil.copytree(context, folder / "context", symlinks=True)
                for script in map(Path, _below(context)):
                    if script.suffix == ".sh" and script.is_file() and not script.is_symlink():
                        script.write_bytes(normalize_script(script.read_bytes()))
            allowed = set(self._settings.allow_env) & os.environ.keys()
            proxies = {name: os.environ[name] for name in allowed if name.lower() in _PROXY_VARIABLES}
            proxies |= proxy_variables(self._settings)
            staged = replace(build, dockerfile=folder / "Dockerfile", context=context)
            staged = replace(staged, arguments={**proxies, **indexes, **build.arguments})
            self._builder.build(staged, tag, host.bound() if any(each.on_host for each in bases) else {})


def _below(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders.sort()
        yield from (os.path.join(parent, name) for name in sorted(folders + files))


def _owner_options() -> list[str]:
    """In a sandbox, an ordinary user's files are root's."""
    return ["--owner=0", "--group=0"] if os.getuid() else []
