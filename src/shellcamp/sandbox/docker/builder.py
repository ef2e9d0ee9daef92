"""Images for the Docker back end, in the daemon's own store."""

import json
from collections.abc import Mapping
from pathlib import Path

from shellcamp.core.errors import BuildError
from shellcamp.sandbox.docker import client
from shellcamp.sandbox.images import builder
from shellcamp.sandbox.images.image import SYSTEM_PATH, Image


def _run(*arguments: str, seconds: float = 3600) -> None:
    client.daemon_info()  # A daemon that is down is no fault of the task.
    builder.run([client.program(), *arguments], seconds)


class DockerBuilder:
    def local(self, name: str) -> Image | None:
        client.daemon_info()
        answer = client.ask("image", "inspect", "--", name)
        if answer.returncode:
            return None
        facts = json.loads(answer.stdout)[0]
        return Image(id=facts["Id"], **builder.settings_of(facts.get("Config") or {}))

    def pull(self, reference: str, tag: str, seconds: float) -> None:
        _run("pull", "--quiet", "--", reference, seconds=seconds)
        _run("tag", reference, tag)
        client.ask("rmi", reference)  # Only the name, which would keep it from being pruned.

    def load(self, tarball: Path, tag: str) -> None:
        _run("import", f"--change=ENV PATH={SYSTEM_PATH}", str(tarball), tag)

    def build(self, build: builder.ImageBuild, tag: str, mounts: Mapping[str, str]) -> None:
        # A daemon that was started without a bridge can give a build no other network.
        bridged = client.ask("network", "inspect", "bridge").returncode == 0
        try:
            _run("build", *["--network=host"] * (not bridged), *build.options(tag), seconds=build.seconds)
        except BuildError as error:
            raise BuildError(f"{error}{'; on Docker, `host` cannot RUN anything' * bool(mounts)}") from error

    def describe(self, tag: str) -> Image:
        if (image := self.local(tag)) is None:
            raise BuildError(f"Docker has lost {tag}")
        rows = client.ask(
            "history", "--no-trunc", "--human=false", "--format={{.CreatedAt}} {{.Size}}", tag
        ).stdout
        # A layer is known by when it was made and by its size, as pulled ones have no id here.
        sizes = {row: int(row.split()[-1]) for row in rows.splitlines() if row.split()[-1] != "0"}
        return image.model_copy(update={"sizes": sizes})

    def has(self, image: Image) -> bool:
        return self.local(image.id) is not None

    def remove(self, tag: str) -> None:
        _run("rmi", tag)

    def tidy(self) -> None:
        """The daemon is shared with others, so what has no tag of ours is left to `docker image prune`."""
