"""Run the `docker` command, which unlike the daemon's API knows the user's contexts and credentials."""

import asyncio
import functools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import IO, Any

from shellcamp.core.errors import SandboxError

_TIMEOUT_SECONDS = 600
_ULIMIT_BLOCK_BYTES = 512


def program() -> str:
    """Return the path of `docker`, or raise SandboxError."""
    if path := shutil.which("docker"):
        return path
    raise SandboxError("docker is not installed; install it, or use --sandbox native")


def run_blocking(*arguments: str) -> "subprocess.CompletedProcess[str]":
    """Run a docker command to its end, and capture its output. The caller checks its exit code."""
    try:
        return subprocess.run(
            [program(), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise SandboxError(f"docker {arguments[0]} did not answer in {_TIMEOUT_SECONDS} s") from error


@functools.cache
def daemon_info() -> dict[str, Any]:
    """Return what `docker info` says, or raise SandboxError if the daemon does not answer."""
    answer = run_blocking("info", "--format={{json .}}")
    info: dict[str, Any] = json.loads(answer.stdout.strip() or "{}")
    if answer.returncode or not info.get("ServerVersion"):
        reason = " ".join(info.get("ServerErrors") or [answer.stderr.strip()])
        raise SandboxError(f"the Docker daemon does not answer ({reason})")
    return info


def is_on_this_host() -> bool:
    """Tell whether the daemon sees this machine's files, which one in a virtual machine does not."""
    return sys.platform == "linux" and daemon_info().get("Name") == os.uname().nodename


def has_compose() -> bool:
    """Tell whether the plug-in Docker Compose v2 is installed."""
    plugins = daemon_info().get("ClientInfo", {}).get("Plugins") or ()
    return any(plugin["Name"] == "compose" for plugin in plugins)


async def run(
    *arguments: str, stdin: IO[bytes] | None = None, stdout: IO[bytes] | None = None, max_bytes: int = 0
) -> tuple[int, bytes]:
    """Run a docker command, and return its exit code with its stdout, or with its stderr if it failed.

    Given a file as `stdout`, the output goes there instead, and may take `max_bytes` unless that is 0.
    """
    argv = [program(), *arguments]
    if max_bytes:
        argv = ["sh", "-c", f'ulimit -f {max_bytes // _ULIMIT_BLOCK_BYTES}; exec "$@"', "sh", *argv]
    process = await asyncio.create_subprocess_exec(
        *argv,
        stdin=stdin or subprocess.DEVNULL,
        stdout=stdout or subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            output, errors = await process.communicate()
    except TimeoutError:
        raise SandboxError(f"docker {arguments[0]} did not answer in {_TIMEOUT_SECONDS} s") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        return process.returncode, errors
    return 0, output or b""


async def check_output(*arguments: str) -> str:
    """Run a docker command, and return its stdout. Raise SandboxError if it fails."""
    exit_code, output = await run(*arguments)
    if exit_code:
        raise SandboxError(f"docker {arguments[0]} failed: {output.decode(errors='replace').strip()}")
    return output.decode(errors="surrogateescape")


def env_options(env: Mapping[str, str]) -> list[str]:
    """Return the options that set these variables in a container.

    A variable with the same value on the host is passed by name alone, and Docker reads it from its own
    environment. That keeps a secret off the command line.
    """
    return [
        f"--env={name}" if os.environ.get(name) == value else f"--env={name}={value}"
        for name, value in env.items()
    ]
