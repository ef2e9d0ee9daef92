"""What a builder does, and how its programs are run."""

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
from shellcamp.core.logs import fatal_line
from shellcamp.core.task import Healthcheck
from shellcamp.sandbox.images.image import SYSTEM_PATH, Image

_LOG_LINES = 12
_SEARCHED_BYTES = 200_000


@dataclass(frozen=True)
class ImageBuild:
    dockerfile: Path
    context: Path
    seconds: float = 600
    arguments: Mapping[str, str] = field(default_factory=dict)
    target: str = ""
    fresh: bool = False
    """Whether to repeat instructions whose layers the builder has kept."""

    def options(self, tag: str) -> list[str]:
        words = [f"--build-arg={name}={value}" for name, value in self.arguments.items()]
        words += [f"--target={self.target}"] * bool(self.target)
        if self.fresh:
            words.append("--no-cache")
        return [*words, "--force-rm", f"--tag={tag}", f"--file={self.dockerfile}", str(self.context)]


class Builder(Protocol):
    """Each method that makes an image leaves it under `tag`. They block, and raise BuildError."""

    def local(self, name: str) -> Image | None:
        """One that the user put in the builder's store."""

    def pull(self, reference: str, tag: str, seconds: float) -> None: ...

    def load(self, tarball: Path, tag: str) -> None: ...

    def build(self, build: ImageBuild, tag: str, mounts: Mapping[str, str]) -> None: ...

    def describe(self, tag: str) -> Image: ...

    def has(self, image: Image) -> bool: ...

    def remove(self, tag: str) -> None: ...

    def tidy(self) -> None:
        """Drop what failed builds left. No build is running."""


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """From an OCI image's `config`."""
    env = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
    return {
        "env": {"PATH": SYSTEM_PATH} | env,
        "workdir": os.path.join("/", config.get("WorkingDir") or ""),
        "user": config.get("User") or "",
        "entrypoint": tuple(config.get("Entrypoint") or ()),
        "healthcheck": _healthcheck(config.get("Healthcheck") or {}),
    }


def _healthcheck(check: Mapping[str, Any]) -> Healthcheck | None:
    """It gets as long as Docker would give it, but is asked more often."""
    kind, *words = check.get("Test") or ["NONE"]
    if kind == "NONE":
        return None
    defaults = {"StartPeriod": 0, "Interval": 30e9, "Timeout": 30e9}
    grace, interval, timeout = ((check.get(key) or default) / 1e9 for key, default in defaults.items())
    return Healthcheck(
        command=shlex.join(words) if kind == "CMD" else " ".join(words),
        timeout_sec=timeout,
        start_period_sec=grace + interval * (check.get("Retries") or 3),
        start_interval_sec=0.25,
        retries=1,
    )


def run(
    argv: Sequence[str],
    seconds: float = 3600,
    *,
    env: Mapping[str, str] | None = None,
    quiet: bool = False,
    started: Callable[["subprocess.Popen[bytes]"], None] | None = None,
) -> str:
    """Run a builder's program, and return its stdout if `quiet`. A BuildError has the end of its log.

    Once `started` returns, it gets a line on stdin, which stays open for as long as it is wanted.
    """
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as output:
        streams: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": output if quiet else log,
            "stderr": log,
        }
        with TetheredProcess(argv, grace_seconds=0, env=env, **streams) as process:
            _running.add(process)
            try:
                if started and process.stdin:
                    started(process)
                    with suppress(BrokenPipeError):
                        os.write(process.stdin.fileno(), b"\n")
                process.wait(seconds)
                reason = None if process.returncode == 0 else f"exit {process.returncode}"
            except subprocess.TimeoutExpired:
                reason = f"not done after {seconds:g} s"
            finally:
                _running.remove(process)
        if reason:
            raise BuildError(f"{reason}: {_last_lines(read_tail(log, _SEARCHED_BYTES))}")
        output.seek(0)
        return output.read().decode(errors="replace")


def _last_lines(log: str) -> str:
    """Join the last lines of a log, after its fatal line if that came earlier."""
    lines = [line.strip() for line in log[-3000:].splitlines() if line.strip()][-_LOG_LINES:]
    if (fatal := fatal_line(log)) != fatal_line("\n".join(lines)):
        lines.insert(0, fatal)
    return " | ".join(lines)


_running: set[TetheredProcess] = set()


def interrupt() -> None:
    """End the builders that other threads are waiting for."""
    for process in list(_running):
        process.stop()
