"""What a back end's image builder must do, and the helpers that both builders use.

A builder is the tool that pulls and builds images: buildah for the native back end, or else Docker.
"""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from shellcamp.core.children import TetheredProcess
from shellcamp.core.errors import BuildError
from shellcamp.core.files import read_tail
from shellcamp.core.host import free_memory, usable_cores
from shellcamp.core.logs import fatal_line
from shellcamp.core.task import Healthcheck
from shellcamp.sandbox.images.image import SYSTEM_PATH, Image

_SHOWN_LOG_LINES = 12
_SHOWN_LOG_CHARACTERS = 3000
_SEARCHED_LOG_BYTES = 200_000
_NANOSECONDS_PER_SECOND = 1e9
_CORES_PER_BUILD = 4
_BYTES_PER_BUILD = 4 * 10**9
_FEWEST_BUILDS = 2
_MOST_BUILDS = 32

_running: set[TetheredProcess] = set()


@dataclass(frozen=True)
class ImageBuild:
    """A request to build a Dockerfile."""

    dockerfile: Path
    context: Path
    """The folder whose files the Dockerfile may copy."""
    seconds: float = 600
    """The time limit of the build."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """The values of the Dockerfile's ARG variables."""
    target: str = ""
    """The stage to build, if that is not the last one."""
    fresh: bool = False
    """Whether to repeat instructions whose layers the builder has kept."""
    shared_bases: Mapping[int, float] = field(default_factory=dict)
    """The leading parts to build first, as `Container.shared_bases` gives them."""

    def options(self, tag: str) -> list[str]:
        """Return the arguments for this build, which `docker build` and `buildah build` take alike."""
        options = [f"--build-arg={name}={value}" for name, value in self.arguments.items()]
        if self.target:
            options.append(f"--target={self.target}")
        if self.fresh:
            options.append("--no-cache")
        return [*options, "--force-rm", f"--tag={tag}", f"--file={self.dockerfile}", str(self.context)]


class Builder(Protocol):
    """A tool that makes images and keeps them in its store, under the `tag` that it is given.

    Every method blocks, and raises BuildError if the tool fails.
    """

    def local(self, name: str) -> Image | None:
        """Return the image of this name if the user has put one into the builder's store."""

    def pull(self, reference: str, tag: str, seconds: float) -> None:
        """Download an image from its registry."""

    def load(self, tarball: Path, tag: str) -> None:
        """Make an image from a tarball of a root file system."""

    def build(self, build: ImageBuild, tag: str, mounts: Mapping[str, str]) -> None:
        """Build a Dockerfile. `mounts` has the host's folders that its commands need, by mount point."""

    def describe(self, tag: str) -> Image:
        """Read the settings and the layers of an image that this builder has made."""

    def has(self, image: Image) -> bool:
        """Tell whether an image is still in the store."""

    def remove(self, tag: str) -> None:
        """Remove an image from the store."""

    def tidy(self) -> None:
        """Remove what failed builds have left. This is called only while no build is running."""

    def store_folder(self) -> Path | None:
        """Return the folder of the builder's store, or None if that lies on another machine."""


def builds_for_host() -> int:
    """Return the default of `sandbox.builds`, which leaves most of this machine to the sandboxes."""
    fitting = min(usable_cores() // _CORES_PER_BUILD, free_memory() // _BYTES_PER_BUILD)
    return max(_FEWEST_BUILDS, min(fitting, _MOST_BUILDS))


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `config` of a Docker or OCI image to fields of `Image`."""
    env = {"PATH": SYSTEM_PATH}
    for assignment in config.get("Env") or ():
        name, _, value = assignment.partition("=")
        env[name] = value
    return {
        "env": env,
        "workdir": os.path.join("/", config.get("WorkingDir") or ""),
        "user": config.get("User") or "",
        "entrypoint": tuple(config.get("Entrypoint") or ()),
        "healthcheck": _healthcheck(config.get("Healthcheck") or {}),
    }


def _healthcheck(check: Mapping[str, Any]) -> Healthcheck | None:
    """Convert an image's HEALTHCHECK. It gets as long to pass as under Docker, but is run more often."""
    kind, *words = check.get("Test") or ["NONE"]
    if kind == "NONE":
        return None

    def seconds(key: str, default: float) -> float:
        return float(check[key] / _NANOSECONDS_PER_SECOND if check.get(key) else default)

    retries = check.get("Retries") or 3
    return Healthcheck(
        command=shlex.join(words) if kind == "CMD" else " ".join(words),
        timeout_sec=seconds("Timeout", 30),
        start_period_sec=seconds("StartPeriod", 0) + seconds("Interval", 30) * retries,
        start_interval_sec=0.25,
        retries=1,
    )


def run(
    argv: Sequence[str],
    seconds: float = 3600,
    *,
    env: Mapping[str, str] | None = None,
    quiet: bool = False,
    on_start: Callable[["subprocess.Popen[bytes]"], None] | None = None,
) -> str:
    """Run a builder's program. If it fails, raise a BuildError with the end of its log.

    The program is killed after `seconds`. With `quiet`, its stdout is returned and is no part of the log.
    `on_start` is called once the program runs, and the program then gets a line on stdin as the sign to go
    on. Its stdin stays open until this call ends.
    """
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as output:
        stdout = output if quiet else log
        with TetheredProcess(
            argv, grace_seconds=0, env=env, stdin=subprocess.PIPE, stdout=stdout, stderr=log
        ) as process:
            _running.add(process)
            try:
                if on_start and process.stdin:
                    on_start(process)
                    with suppress(BrokenPipeError):
                        os.write(process.stdin.fileno(), b"\n")
                process.wait(seconds)
                failure = None if process.returncode == 0 else f"exit {process.returncode}"
            except subprocess.TimeoutExpired:
                failure = f"not done after {seconds:g} s"
            finally:
                _running.remove(process)
        if failure:
            raise BuildError(f"{failure}: {_last_lines(read_tail(log, _SEARCHED_LOG_BYTES))}")
        output.seek(0)
        return output.read().decode(errors="replace")


def _last_lines(log: str) -> str:
    """Join the last lines of a log, after its fatal line if that came earlier."""
    lines = [line.strip() for line in log[-_SHOWN_LOG_CHARACTERS:].splitlines() if line.strip()]
    lines = lines[-_SHOWN_LOG_LINES:]
    fatal = fatal_line(log)
    if fatal != fatal_line("\n".join(lines)):
        lines.insert(0, fatal)
    return " | ".join(lines)


def interrupt() -> None:
    """End the builders' programs that other threads are waiting for."""
    for process in list(_running):
        process.stop()
