"""The sandbox of `do`: the host's programs, and a throwaway layer over the user's folder.

The folder becomes the read-only lower part of an overlay, as an image's layers do. So nothing is copied at
the start, and no write in the sandbox can reach the folder.
"""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

import psutil

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.task import Container, Network
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.backend import Backend
from shellcamp.sandbox.images.host import cached_folder
from shellcamp.sandbox.images.substitutes import substitute_for
from shellcamp.sandbox.native.sandbox import NativeSandbox
from shellcamp.sandbox.processes import INIT_PID

MOUNT_POINT = "/app"
"""Where the sandbox shows the folder. The built-in training tasks have their files there too."""
IMAGE_NAME = "do"
"""The name by which `--image` replaces the sandbox's image, which is otherwise `host`."""
_EVERY_PROCESS = -1
_STOP_SECONDS = 30


def check_folder(folder: Path) -> Path:
    """Return the real path of the folder that `--in` names, or refuse one that no overlay can show."""
    real = Path(os.path.realpath(folder.expanduser()))
    if not real.is_dir():
        raise InputError(f"--in {folder}: is not a folder; give the folder that the model is to work on")
    for mounted in psutil.disk_partitions(all=True):
        if real in Path(mounted.mountpoint).parents:
            raise InputError(
                f"--in {folder}: another file system is mounted inside it, at {mounted.mountpoint}, which "
                "the sandbox could not show; give a folder with no mount inside"
            )
    return real


def make_sandbox(folder: Path, settings: SandboxSettings, *, network: bool) -> NativeSandbox:
    """Make the sandbox that shows `folder` at `MOUNT_POINT`. The caller starts and closes it."""
    if settings.backend not in ("auto", "native"):
        raise InputError(
            f"--sandbox {settings.backend}: `do` needs the native sandbox; give --sandbox native"
        )
    image_name = substitute_for(IMAGE_NAME, settings.images) or "host"
    backend = Backend(settings.model_copy(update={"backend": "native", "images": {IMAGE_NAME: image_name}}))
    container = Container(
        image=IMAGE_NAME, workdir=MOUNT_POINT, network=Network(mode="public" if network else "no-network")
    )
    if reasons := backend.refusals(container, ()):
        raise InputError(f"--network: is not possible here ({reasons[0]}); run `shellcamp doctor`")
    spec = backend.prepare(container)
    with_mount_point = cached_folder(MOUNT_POINT, lambda root: (root / MOUNT_POINT.lstrip("/")).mkdir())
    layers = spec.image.layers | {
        "/": (str(with_mount_point), *spec.image.layers["/"]),
        MOUNT_POINT: (str(folder),),
    }
    # The user's files belong to the sandbox's root, and an image's own start-up must not run on them.
    image = spec.image.model_copy(update={"layers": layers, "user": "", "entrypoint": ()})
    return NativeSandbox(replace(spec, image=image), guarded=False)


async def freeze(sandbox: NativeSandbox) -> set[str]:
    """End all of the sandbox's programs, and return the paths in the layer, relative to the folder.

    With no program left, the changes that the user is shown are the ones that get applied.
    """
    try:
        async with asyncio.timeout(_STOP_SECONDS):
            await sandbox.signal([_EVERY_PROCESS], "KILL")
            while (await sandbox.processes()).keys() - {INIT_PID}:
                await asyncio.sleep(0.005)
    except TimeoutError:
        raise SandboxError("a program of the model's does not end, so nothing is applied") from None
    prefix = f"{MOUNT_POINT}/"
    return {path.removeprefix(prefix) for path in await sandbox.touched() if path.startswith(prefix)}
