"""Find the substitute for an image, and the settings that the substitute takes over from that image.

A substitute is what the user puts in the place of an image that a task names, with `--image NAME=REF`. An
image of a private platform cannot be pulled, and needs a substitute or a Dockerfile.
"""

import json
import re
from collections.abc import Mapping
from typing import TypeVar

from shellcamp.core.errors import BuildError
from shellcamp.core.task import PYTHON_IMAGE
from shellcamp.recipe import SandboxSettings
from shellcamp.recipe.rollout import ImageSettings
from shellcamp.sandbox.images.image import Image

_Value = TypeVar("_Value")
_TERMINAL_BENCH_BASE = re.compile(r"(.*/)?laude-institute/t-bench/(ubuntu-24-04|python-3-13)([:@].*)?")
"""The two base images of the benchmark Terminal-Bench.

Both set `WORKDIR /app`, and no variable that a task depends on.
"""
_OF_PRIVATE_PLATFORM = re.compile(r"tmax/task_.*", re.IGNORECASE)
"""The names of images that exist only on the platform of those who published the tasks: so far, TMax's.

They name no registry, so a pull would go to Docker Hub, where anyone may own that namespace.
"""
_DEFAULT_REGISTRY = re.compile(r"^(docker\.io/)(library/)?|^library/")
_TARBALL_SUFFIX = re.compile(r"\.(tar(\.\w+)?|tgz)$")


def plain_name(name: str) -> str:
    """Drop the default registry and the default tag from an image's name."""
    return _DEFAULT_REGISTRY.sub("", name).removesuffix(":latest")


def is_private(name: str) -> bool:
    """Tell whether an image belongs to a private platform, so that no registry may be asked for it."""
    return bool(_OF_PRIVATE_PLATFORM.fullmatch(name))


def refuse_private(name: str) -> None:
    """Raise BuildError if an image that is about to be pulled belongs to a private platform."""
    if is_private(name):
        raise BuildError(
            f"image {name!r} belongs to a private platform, and the one of that name on Docker Hub could be "
            f"anyone's; give the task its Dockerfile, or pass --image {name}=REF"
        )


def looks_like_path(reference: str) -> bool:
    """Tell whether a substitute is written as a folder or a tarball, and not as the name of an image."""
    return reference.startswith(("/", ".", "~")) or bool(_TARBALL_SUFFIX.search(reference))


def named_substitute(name: str, table: Mapping[str, _Value]) -> _Value | None:
    """Look an image up by name. The key `ubuntu` also stands for `docker.io/library/ubuntu:latest`."""
    if exact := table.get(name):
        return exact
    for key, value in table.items():
        if plain_name(key) == plain_name(name):
            return value
    return None


def substitute_for(name: str, table: Mapping[str, _Value]) -> _Value | None:
    """Look an image up by name, or else under the key `*`.

    `*` stands for the images that would have to be pulled, and so not for the built-in `host-python`.
    """
    if named := named_substitute(name, table):
        return named
    return None if name == PYTHON_IMAGE else table.get("*")


def inherited_settings(name: str, settings: SandboxSettings) -> ImageSettings:
    """Return what a substitute takes over from the image `name`. The user's values win over known ones."""
    if substitute_for(name, settings.images) is None:
        return ImageSettings()
    given = substitute_for(name, settings.image_settings) or ImageSettings()
    if not given.workdir and _TERMINAL_BENCH_BASE.fullmatch(name):
        return ImageSettings(workdir="/app", env=given.env)
    return given


def with_settings(image: Image, settings: ImageSettings) -> Image:
    """Apply the settings to an image that is run as it is."""
    changes = {"workdir": settings.workdir or image.workdir, "env": image.env | settings.env}
    return image.model_copy(update=changes)


def as_instructions(settings: ImageSettings) -> list[str]:
    """Write the settings as Dockerfile instructions, for an image that a build starts from."""
    lines = [f"ENV {name}={_quoted(value)}" for name, value in settings.env.items()]
    if settings.workdir:
        lines.append(f"WORKDIR {_quoted(settings.workdir)}")
    return lines


def _quoted(text: str) -> str:
    """Quote a text so that a Dockerfile takes it literally."""
    return json.dumps(text, ensure_ascii=False).replace("$", r"\$")
