"""Bring a sandbox to the state that a task, or one of its steps, starts from."""

import asyncio
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from shellcamp.core.errors import InputError, SandboxError, SetupError
from shellcamp.core.logs import shorten_log
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Container, Healthcheck, Step
from shellcamp.environments.terminal.downloads import failed_fetches
from shellcamp.sandbox.archives import normalize_script, pack_folders

_SETUP_SCRIPT = "setup.sh"


async def upload(sandbox: Sandbox, folder: Path, target: str, *, scripts: bool = False) -> None:
    try:
        await _put(sandbox, folder, target, scripts)
    except OSError as error:
        raise SandboxError(f"cannot copy {folder} into the sandbox: {error}") from error


async def _put(sandbox: Sandbox, folder: Path, target: str, scripts: bool = False) -> None:
    with pack_folders([folder], scripts=scripts) as archive:
        await sandbox.put(archive, target)


async def start(sandbox: Sandbox, container: Container) -> None:
    await sandbox.start()
    if container.files:
        await upload(sandbox, container.files, ".")
    for check in (sandbox.healthcheck, container.healthcheck):
        await _await_health(sandbox, check, None)


async def start_step(sandbox: Sandbox, step: Step, seconds: float) -> None:
    user = step.agent.user
    if step.files:
        script = step.files / _SETUP_SCRIPT
        try:
            await _put(sandbox, step.files, ".")
            if script.is_file() and not script.is_symlink():
                await sandbox.write(_SETUP_SCRIPT, normalize_script(script.read_bytes()), 0o755)
        except OSError as error:
            raise SetupError(f"cannot copy {step.files} into the sandbox: {error}") from error
        if script.is_file():
            result = await sandbox.exec(f"bash {shlex.quote(_SETUP_SCRIPT)}", timeout=seconds, user=user)
            if result.exit_code:
                raise SetupError(
                    f"{script} exited with {result.exit_code}:\n{shorten_log(result.output, 2000)}"
                )
    await _await_health(sandbox, step.healthcheck, user)


async def run_scripts(sandbox: Sandbox, scripts: Sequence[str], seconds: float) -> list[str]:
    """Run a task's set-up scripts, and describe those that failed.

    The task goes on after a failure, because such scripts often end in a command that fails harmlessly.
    """
    failures = []
    for script in scripts:
        result = await sandbox.exec(f"$BASH -c {shlex.quote(script)}", timeout=seconds)
        if result.timed_out:
            raise SetupError(f"the task's set-up ran past its {seconds:g} s")
        if result.exit_code:
            failure = f"the task's set-up exited with {result.exit_code}:\n{shorten_log(result.output, 2000)}"
            if failed_fetches(result.output):
                raise SetupError(failure)
            failures.append(failure)
    return failures


async def check_user(sandbox: Sandbox, user: str | None) -> None:
    """Else every command would fail, and the task would seem merely hard."""
    if user and (result := await sandbox.exec(":", user=user, timeout=60)).exit_code:
        raise InputError(f"agent.user = {user!r} cannot run a command in this image: {result.output.strip()}")


async def _await_health(sandbox: Sandbox, check: Healthcheck | None, user: str | None) -> None:
    """As Docker polls: failures in the start period do not count."""
    if check is None:
        return
    grace_ends, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        in_grace = time.monotonic() < grace_ends
        result = await sandbox.exec(check.command, timeout=check.timeout_sec, user=user)
        if result.exit_code == 0:
            return
        failures += not in_grace
        if failures >= max(check.retries, 1):
            output = shorten_log(result.output.strip(), 2000)
            raise SetupError(f"the health check `{check.command}` failed {failures} times:\n{output}")
        await asyncio.sleep(check.start_interval_sec if in_grace else check.interval_sec)
