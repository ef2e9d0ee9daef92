"""The docker command, which knows the user's contexts, credentials and Compose."""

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

_SECONDS = 600


def program() -> str:
    if path := shutil.which("docker"):
        return path
    raise SandboxError("docker is not installed; install it, or use --sandbox native")


def ask(*arguments: str) -> "subprocess.CompletedProcess[str]":
    """Blocks."""
    try:
        return subprocess.run(
            [program(), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise SandboxError(f"docker {arguments[0]} did not answer in {_SECONDS} s") from error


@functools.cache
def daemon_info() -> dict[str, Any]:
    answer = ask("info", "--format={{json .}}")
    found: dict[str, Any] = json.loads(answer.stdout.strip() or "{}")
    if answer.returncode or not found.get("ServerVersion"):
        reason = " ".join(found.get("ServerErrors") or [answer.stderr.strip()])
        raise SandboxError(f"the Docker daemon does not answer ({reason})")
    return found


def is_on_this_host() -> bool:
    """Say whether the daemon sees this machine's files, which one in a virtual machine does not."""
    return sys.platform == "linux" and daemon_info().get("Name") == os.uname().nodename


def has_compose() -> bool:
    return any(each["Name"] == "compose" for each in daemon_info().get("ClientInfo", {}).get("Plugins") or ())


async def docker(
    *arguments: str, stdin: IO[bytes] | None = None, to: IO[bytes] | None = None, most: int = 0
) -> tuple[int, bytes]:
    """The exit code, with stdout or on failure stderr. Stdout may go `to` a file of at `most` that size."""
    limit = ["sh", "-c", f'ulimit -f {most // 512}; exec "$@"', "sh"] if most else []
    process = await asyncio.create_subprocess_exec(
        *limit,
        program(),
        *arguments,
        stdin=stdin or subprocess.DEVNULL,
        stdout=to or subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(_SECONDS):
            output, complaint = await process.communicate()
    except TimeoutError:
        raise SandboxError(f"docker {arguments[0]} did not answer in {_SECONDS} s") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return process.returncode or 0, (complaint if process.returncode else output) or b""


async def must(*arguments: str) -> str:
    code, output = await docker(*arguments)
    if code:
        raise SandboxError(f"docker {arguments[0]} failed: {output.decode(errors='replace').strip()}")
    return output.decode(errors="surrogateescape")


def variables(env: Mapping[str, str]) -> list[str]:
    # One of the host's own goes by name, which keeps a secret off the command line.
    return [
        f"--env={name}" if os.environ.get(name) == value else f"--env={name}={value}"
        for name, value in env.items()
    ]
