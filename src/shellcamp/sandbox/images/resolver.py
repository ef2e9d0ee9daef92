"""Turn what a task names into an image that is ready to run: a substitute, a pull or a build.

A substitute is what the user puts in an image's place, with `--image NAME=REF`.

Before a Dockerfile is built, each image that it names is resolved in the same way and replaced by its id. So
the builder never pulls by itself, and a changed base gives the built image a new key in the cache.
"""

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
from functools import partial
from pathlib import Path

from shellcamp.core.errors import BuildError
from shellcamp.core.files import digest_parts, read_text
from shellcamp.core.task import PYTHON_IMAGE, Container
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.archives import normalize_script
from shellcamp.sandbox.images import builder, host, python
from shellcamp.sandbox.images.cache import ImageCache
from shellcamp.sandbox.images.dockerfile import (
    LeadingPart,
    leading_parts,
    replace_images,
    without_early_volumes,
)
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.shared_bases import identity_of
from shellcamp.sandbox.images.substitutes import (
    as_instructions,
    inherited_settings,
    is_private,
    looks_like_path,
    named_substitute,
    plain_name,
    refuse_private,
    substitute_for,
    with_settings,
)
from shellcamp.sandbox.network import index_variables, proxy_variables

_IMAGE_NAME = re.compile(r"\w[\w.-]*(:\d+(?=/))?(/\w[\w.-]*)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.ASCII)
"""The name of an image, as in `[registry[:port]/]path[:tag][@sha256:digest]`."""
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_RETRY_SECONDS = 60
"""How long a failure to get an image is remembered.

After that it is tried again, since the registry may have recovered.
"""


class NotCached(Exception):
    """Something would have to be built or downloaded, but only what is cached may be used."""


class ImageResolver:
    """The source of one back end's images. Its methods block, and any number of threads may call them.

    With `look_only` it pulls and builds nothing, and raises for an image that is not cached.
    """

    def __init__(
        self, backend: str, cache: ImageCache, settings: SandboxSettings, *, look_only: bool = False
    ) -> None:
        self._backend = backend
        self._settings = settings
        self._look_only = look_only
        self._cache = cache
        self._builder = cache.builders[backend]
        self._needs_store = backend == "docker"
        """Whether the back end runs only images in its builder's store. The native one can run a folder."""
        self._stale_folders: set[Path] = set()
        """The folders whose Dockerfiles are to be built afresh."""
        self._rebuilt: set[str] = set()
        self._outcomes: dict[tuple[str, bool], tuple[Image | BuildError, float]] = {}
        """What each call of `named` has found, and when."""
        self._python_images: dict[bool, Image] = {}
        self._failed_bases: dict[str, tuple[str, float]] = {}
        """For each shared base that did not build, why, and when it may be tried again."""

    def forget(self, container: Container) -> None:
        """Remove a container's image from the cache, and have its next build repeat every instruction."""
        self._cache.remove(self._backend, plain_name(container.image))
        self._outcomes.clear()
        for file in (container.dockerfile, container.compose):
            if file:
                self._stale_folders.add(file.parent.resolve())

    def for_container(self, container: Container) -> Image:
        """Return the image that a container names. If it names none that can be had, build its Dockerfile."""
        name = container.image
        dockerfile = container.dockerfile
        own_substitute = named_substitute(name, self._settings.images)
        if name == PYTHON_IMAGE and not (own_substitute or dockerfile):
            return self._host_python(self._needs_store)
        notes: tuple[str, ...] = ()
        # `--image '*=REF'` replaces only the base of a Dockerfile, so the Dockerfile is still built.
        if name and (own_substitute or not dockerfile or "*" not in self._settings.images):
            try:
                image = self.named(name, container.build_seconds)
            except BuildError:
                if own_substitute or not dockerfile:
                    raise
                notes = (
                    f"docker_image {self._why_missing(name)}, so the task's Dockerfile was built instead",
                )
            else:
                if dockerfile and image.on_host:
                    notes = ("on the host image, nothing in environment/Dockerfile is done or copied",)
                return image.model_copy(update={"notes": notes})
        assert dockerfile
        build = builder.ImageBuild(
            dockerfile, dockerfile.parent, container.build_seconds, shared_bases=container.shared_bases
        )
        return self.built(build).model_copy(update={"notes": notes})

    def _why_missing(self, name: str) -> str:
        if is_private(name):
            return "belongs to a private platform"
        return "could not be pulled" if self._settings.pull else "is not cached and pulling is off"

    # Images that are given by name.

    def named(self, name: str, seconds: float = 600, *, stored: bool = False) -> Image:
        """Return the image of this name, or its substitute. `seconds` limits a pull.

        With `stored` the image is put into the builder's store, where a build can start from it.
        """
        outcome = self._remembered(name, stored)
        if outcome is None:
            try:
                outcome = self._find(name, self._settings.images, seconds, stored or self._needs_store)
            except BuildError as error:
                outcome = error
            self._outcomes[name, stored] = outcome, time.monotonic()
        if isinstance(outcome, BuildError):
            raise BuildError(str(outcome))
        return with_settings(outcome, inherited_settings(name, self._settings))

    def _remembered(self, name: str, stored: bool) -> Image | BuildError | None:
        """Return what an earlier call of `named` found, unless the image is pruned or the failure is old."""
        outcome, found_at = self._outcomes.get((name, stored), (None, 0))
        if isinstance(outcome, Image):
            return outcome if outcome.is_kept() else None
        return outcome if time.monotonic() < found_at + _RETRY_SECONDS else None

    def _find(self, name: str, substitutes: Mapping[str, str], seconds: float, stored: bool) -> Image:
        # A name that a task gives is only ever looked up as an image. Only a substitute, which the user
        # chose, may be a path on the host.
        reference = substitute_for(name, substitutes)
        if reference is None:
            return self._pull(name, seconds)
        path = Path(reference).expanduser()
        if reference == "host":
            return host.with_programs(self._from_root(host.skeleton(), stored, "host"))
        if reference == PYTHON_IMAGE:
            return self._host_python(stored)
        if path.exists():
            try:
                return self._from_root(path.resolve(), stored, reference)
            except BuildError as error:
                raise BuildError(
                    f"--image {name}={reference}: not a usable root file system ({error})"
                ) from error
        if looks_like_path(reference):
            raise BuildError(f"--image {name}={reference}: no such folder or tarball")
        # The substitute is another image's name, which may have a substitute too. No key is used twice.
        remaining = {
            key: value
            for key, value in substitutes.items()
            if key != "*" and plain_name(key) != plain_name(name)
        }
        return self._find(reference, remaining, seconds, stored)

    def _host_python(self, stored: bool) -> Image:
        image = self._python_images.get(stored)
        if image is None or not image.is_kept():
            root = python.root()
            image = python.with_python(self._from_root(root, stored, PYTHON_IMAGE), root)
            self._python_images[stored] = image
        return image

    def _cached_or_made(self, identity: object, name: str, make: Callable[[str], None]) -> Image:
        image = self._cache.get(self._backend, identity, name, None if self._look_only else make)
        if image is None:
            raise NotCached
        return image

    def _pull(self, name: str, seconds: float) -> Image:
        """Return an image from the user's own store, or else from the cache, or else from its registry."""
        advice = f"pass --image {name}=REF, where REF is another image, a folder, a tarball or `host`"
        if not _IMAGE_NAME.fullmatch(name):
            raise BuildError(f"{name!r} is not the name of an image; {advice}")
        if image := self._builder.local(name):
            return image
        refuse_private(name)  # This comes before the cache, into which an earlier release may have pulled it.
        if image := self._cache.get(self._backend, plain_name(name), name, None):
            return image
        if not self._settings.pull or self._look_only:
            raise BuildError(f"image {name!r} is not cached, and pulling is off; {advice}")
        try:
            return self._cached_or_made(
                plain_name(name), name, lambda tag: self._builder.pull(name, tag, seconds)
            )
        except BuildError as error:
            raise BuildError(f"image {name!r} cannot be pulled ({error}); {advice}") from error

    def _from_root(self, path: Path, stored: bool, name: str) -> Image:
        """Make an image of a root file system in a folder or a tarball. A folder may be used in place."""
        if path.is_dir() and not stored:
            return Image(layers={"/": (str(path),)})

        def load(tag: str) -> None:
            if path.is_dir():
                # In a sandbox, an ordinary user's files are root's.
                owners = ["--owner=0", "--group=0"] if os.getuid() != 0 else []
                with tempfile.NamedTemporaryFile(suffix=".tar") as file:
                    builder.run(["tar", "--numeric-owner", "-C", str(path), "-cf", file.name, *owners, "."])
                    self._builder.load(Path(file.name), tag)
            elif tarfile.is_tarfile(path) or path.suffix == ".zst":
                self._builder.load(path, tag)
            else:
                raise BuildError("it is no tarball")

        # Reading all the content would take too long, so the files' sizes and times stand for it.
        identity = hashlib.sha256()
        for file in (str(path), *_paths_below(path)):
            status = os.lstat(file)
            identity.update(repr((file, status.st_size, status.st_mtime_ns, status.st_mode)).encode())
        return self._cached_or_made(identity.hexdigest(), name, load)

    # Images that are built.

    def built(self, build: builder.ImageBuild) -> Image:
        """Return the image of a Dockerfile, and build it unless the cache has one from the same content."""
        bases: list[Image] = []

        def id_of_base(name: str) -> str:
            base = self.named(name, build.seconds, stored=True)
            bases.append(base)
            return base.id

        def inherited_instructions(name: str) -> list[str]:
            return as_instructions(inherited_settings(name, self._settings))

        try:
            source = without_early_volumes(read_text(build.dockerfile))
            text = replace_images(source, id_of_base, build.arguments, inherited_instructions)
            identity = _identity(build, text)
            name = str(build.context.parent if build.context.name == "environment" else build.context)
            context = build.context.resolve()
            if not self._stale_folders.isdisjoint([context, *context.parents]):
                build = replace(build, fresh=True)
                if repr(identity) not in self._rebuilt:  # Several tasks may share the image.
                    self._rebuilt.add(repr(identity))
                    self._cache.remove(self._backend, identity)
            image = self._cached_or_made(
                identity, name, partial(self._build_in_parts, build, text, bases, name)
            )
        except BuildError as error:
            raise BuildError(f"{build.dockerfile} did not build: {error}") from error
        return host.with_programs(image) if any(base.on_host for base in bases) else image

    def _build_in_parts(
        self, build: builder.ImageBuild, text: str, bases: list[Image], name: str, tag: str
    ) -> None:
        """Build the bases that a Dockerfile shares with others unless they are cached, and then all of it."""
        if build.fresh:  # It repeats the instructions of the shared bases too, and so gets their time.
            seconds = build.seconds + sum(build.shared_bases.values())
            self._build(replace(build, seconds=seconds), text, bases, tag)
            return
        with ExitStack() as stack:
            for runs, part in enumerate(leading_parts(text), 1):
                if limit := build.shared_bases.get(runs):
                    shared = self._shared_base(replace(build, seconds=limit), part, bases, name)
                    stack.enter_context(shared.in_use())
            self._build(build, text, bases, tag)

    def _shared_base(
        self, build: builder.ImageBuild, part: LeadingPart, bases: list[Image], name: str
    ) -> Image:
        """Return the image of a Dockerfile's leading part. One thread builds it, while the others wait."""
        # With another package index, the builder would not reuse the layers.
        identity = repr((identity_of(part, build.context), sorted(index_variables(self._settings).items())))

        def make(tag: str) -> None:
            reason, retry_at = self._failed_bases.get(identity, ("", 0))
            if time.monotonic() < retry_at:  # Those who waited do not each fail in the same way.
                raise BuildError(reason)
            began = time.monotonic()
            try:
                self._build(build, part.text, bases, tag)
            except BuildError as error:
                reason = f"in the base that it shares with other tasks, {error}"
                ended = time.monotonic()
                self._failed_bases[identity] = reason, ended + max(_RETRY_SECONDS, ended - began)
                raise BuildError(reason) from error

        return self._cached_or_made(identity, f"the shared base of {name}", make)

    def _build(self, build: builder.ImageBuild, text: str, bases: list[Image], tag: str) -> None:
        """Have the builder build `text` in place of the task's own Dockerfile, which stays as it is."""
        with ExitStack() as stack:
            for base in bases:
                stack.enter_context(base.in_use())
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            # As ARG variables, these reach every RUN, but neither the image nor its key in the cache.
            indexes = index_variables(self._settings)
            declarations = [f"ARG {name}" for name in indexes]
            text = replace_images(
                text, lambda name: name, build.arguments, first_lines=lambda _: declarations
            )
            (folder / "Dockerfile").write_text(text, encoding="utf-8")
            staged = replace(
                build,
                dockerfile=folder / "Dockerfile",
                context=_context_with_normal_scripts(build, folder / "context"),
                arguments={**self._proxy_arguments(), **indexes, **build.arguments},
            )
            mounts = host.build_mounts() if any(base.on_host for base in bases) else {}
            self._builder.build(staged, tag, mounts)

    def _proxy_arguments(self) -> dict[str, str]:
        """Return a build's HTTP proxy variables: those of `sandbox.proxy`, or the host's if allowed."""
        allowed = set(self._settings.allow_env) & os.environ.keys()
        of_host = {name: os.environ[name] for name in allowed if name.lower() in _PROXY_VARIABLES}
        return of_host | proxy_variables(self._settings)


def _identity(build: builder.ImageBuild, text: str) -> object:
    """Return all that a built image depends on. `text` is its Dockerfile, with the ids of its bases."""
    files = _paths_below(build.context)
    executables = sorted(os.path.relpath(file, build.context) for file in files if os.access(file, os.X_OK))
    return (
        text,
        digest_parts(build.context, ["."]),
        executables,
        sorted(build.arguments.items()),
        build.target,
    )


def _context_with_normal_scripts(build: builder.ImageBuild, copy: Path) -> Path:
    """Return a build's context, or a `copy` of it whose shell scripts have Unix line endings.

    If an editor gave the Dockerfile a byte order mark or other line endings, it has probably changed the
    scripts too, and they would not run. If the Dockerfile is clean, the scripts are left as they are.
    """
    dockerfile = build.dockerfile.read_bytes()
    if normalize_script(dockerfile) == dockerfile:
        return build.context
    shutil.copytree(build.context, copy, symlinks=True)
    for script in map(Path, _paths_below(copy)):
        if script.suffix == ".sh" and script.is_file() and not script.is_symlink():
            script.write_bytes(normalize_script(script.read_bytes()))
    return copy


def _paths_below(folder: Path) -> Iterator[str]:
    """Yield every path below a folder, in an order that is always the same. No link is followed."""
    for parent, folders, files in os.walk(folder):
        folders.sort()
        for name in sorted(folders + files):
            yield os.path.join(parent, name)
