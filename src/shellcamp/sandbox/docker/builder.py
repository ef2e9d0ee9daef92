"""Pull and build the Docker back end's images, which lie in the daemon's own store."""

import json
from collections.abc import Mapping
from pathlib import Path

from shellcamp.core.errors import BuildError
from shellcamp.sandbox.docker import client
from shellcamp.sandbox.images import builder
from shellcamp.sandbox.images.image import SYSTEM_PATH, Image


def _run(*arguments: str, seconds: float = 3600) -> None:
    """Run a docker command whose failure is a BuildError."""
    client.daemon_info()  # This raises SandboxError, since a daemon that is down is no fault of the task.
    builder.run([client.program(), *arguments], seconds)


class DockerBuilder:
    """The `Builder` of the Docker back end."""

    def local(self, name: str) -> Image | None:
        client.daemon_info()  # A daemon that is down must not look like a missing image.
        answer = client.run_blocking("image", "inspect", "--", name)
        if answer.returncode:
            return None
        inspected = json.loads(answer.stdout)[0]
        return Image(id=inspected["Id"], **builder.settings_of(inspected.get("Config") or {}))

    def pull(self, reference: str, tag: str, seconds: float) -> None:
        """Pull an image, and leave it only our `tag`, since a second name would keep it from being pruned."""
        _run("pull", "--quiet", "--", reference, seconds=seconds)
        _run("tag", reference, tag)
        client.run_blocking("rmi", reference)  # The image keeps our tag.

    def load(self, tarball: Path, tag: str) -> None:
        _run("import", f"--change=ENV PATH={SYSTEM_PATH}", str(tarball), tag)

    def build(self, build: builder.ImageBuild, tag: str, mounts: Mapping[str, str]) -> None:
        # A daemon that was started without a bridge can give a build no other network than the host's.
        has_bridge = client.run_blocking("network", "inspect", "bridge").returncode == 0
        network = [] if has_bridge else ["--network=host"]
        try:
            _run("build", *network, *build.options(tag), seconds=build.seconds)
        except BuildError as error:
            if mounts:  # Docker cannot mount the host's programs into a build.
                raise BuildError(f"{error}; on Docker, `host` cannot RUN anything") from error
            raise

    def describe(self, tag: str) -> Image:
        image = self.local(tag)
        if image is None:
            raise BuildError(f"Docker has lost {tag}")
        history = client.run_blocking(
            "history", "--no-trunc", "--human=false", "--format={{.CreatedAt}} {{.Size}}", tag
        )
        # Pulled layers have no id here, so a layer is known by when it was made and by its size.
        sizes = {}
        for layer in history.stdout.splitlines():
            if size := int(layer.split()[-1]):
                sizes[layer] = size
        return image.model_copy(update={"sizes": sizes})

    def has(self, image: Image) -> bool:
        return self.local(image.id) is not None

    def remove(self, tag: str) -> None:
        _run("rmi", tag)

    def tidy(self) -> None:
        """Do nothing. The daemon is shared, so what has no tag of ours is left to `docker image prune`."""

    def store_folder(self) -> Path | None:
        return Path(client.daemon_info()["DockerRootDir"]) if client.is_on_this_host() else None
