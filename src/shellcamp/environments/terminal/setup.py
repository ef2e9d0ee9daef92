"""Start a task's sandboxes, and bring them to the state that the task or one of its steps begins in.

A step is one instruction of a task. It may bring files and a setup.sh of its own.
"""

import asyncio
import shlex
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path

from shellcamp.core.errors import InputError, SandboxError, SetupError
from shellcamp.core.logs import shorten_log
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Container, Healthcheck, Step, Task
from shellcamp.environments.kind import Sandboxes
from shellcamp.environments.terminal.downloads import failed_fetches
from shellcamp.sandbox.archives import normalize_script, pack_folders

SCRIPT_SECONDS = 120
"""How long each set-up script in a task's table `[shellcamp]` may take."""
_SETUP_SCRIPT = "setup.sh"

TemporarySandbox = Callable[[], AbstractAsyncContextManager[Sandbox]]
"""Starts a sandbox that is closed when the `async with` block ends."""


class SandboxStarter:
    """Starts the sandboxes of one rollout: the agent's own, and the temporary ones that grading needs."""

    def __init__(self, task: Task, sandboxes: Sandboxes) -> None:
        self._task = task
        self._sandboxes = sandboxes
        self.warnings: list[str] = []
        """Where the rollout's sandboxes differ from what the task asks for."""

    async def start(self, container: Container, cleanup: AsyncExitStack) -> Sandbox:
        """Start a sandbox for one of the task's containers. `cleanup` closes it, even if the start fails."""
        sandbox = await self._sandboxes.sandbox(self._task, container)
        cleanup.push_async_callback(sandbox.close)
        await start_container(sandbox, container)
        add_new(self.warnings, sandbox.warnings)
        return sandbox

    @asynccontextmanager
    async def temporary(self, container: Container, scripts: Sequence[str] = ()) -> AsyncIterator[Sandbox]:
        """Start a sandbox for the length of a block, and run these set-up scripts in it."""
        async with AsyncExitStack() as cleanup:
            sandbox = await self.start(container, cleanup)
            await run_scripts(sandbox, scripts)
            yield sandbox


def add_new(known: list[str], messages: Sequence[str]) -> None:
    """Add to a list the messages that it does not hold yet."""
    known += [message for message in messages if message not in known]


async def upload(sandbox: Sandbox, folder: Path, target: str, *, scripts: bool = False) -> None:
    """Copy a folder's contents to `target`. With `scripts`, its shell scripts are made ready to run."""
    try:
        await _put(sandbox, folder, target, scripts)
    except OSError as error:
        raise SandboxError(f"cannot copy {folder} into the sandbox: {error}") from error


async def _put(sandbox: Sandbox, folder: Path, target: str, scripts: bool = False) -> None:
    with pack_folders([folder], scripts=scripts) as archive:
        await sandbox.put(archive, target)


async def start_container(sandbox: Sandbox, container: Container) -> None:
    """Start a sandbox, copy in its container's files, and wait until its health checks pass."""
    await sandbox.start()
    if container.files:
        await upload(sandbox, container.files, ".")
    for check in (sandbox.healthcheck, container.healthcheck):
        await _wait_until_healthy(sandbox, check, None)


async def start_step(sandbox: Sandbox, step: Step, seconds: float) -> None:
    """Copy in a step's files, run its setup.sh for at most `seconds`, and wait until it is healthy."""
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
    await _wait_until_healthy(sandbox, step.healthcheck, user)


async def run_scripts(sandbox: Sandbox, scripts: Sequence[str]) -> list[str]:
    """Run a task's set-up scripts, and describe those that failed.

    The task goes on after a failure, because such scripts often end in a command that fails harmlessly.
    Only a timeout or a failed download raises SetupError.

    `scripts` holds the text of each script, and not its path.
    """
    failures = []
    for script in scripts:
        result = await sandbox.exec(f"$BASH -c {shlex.quote(script)}", timeout=SCRIPT_SECONDS)
        if result.timed_out:
            raise SetupError(f"the task's set-up ran past its {SCRIPT_SECONDS} s")
        if result.exit_code:
            failure = f"the task's set-up exited with {result.exit_code}:\n{shorten_log(result.output, 2000)}"
            if failed_fetches(result.output):
                raise SetupError(failure)
            failures.append(failure)
    return failures


async def check_user(sandbox: Sandbox, user: str | None) -> None:
    """Raise InputError if the agent's user cannot run commands in this image.

    Without this check every rollout would score 0, and the broken task would look like a hard one.
    """
    if not user:
        return
    result = await sandbox.exec(":", user=user, timeout=60)
    if result.exit_code:
        raise InputError(f"agent.user = {user!r} cannot run a command in this image: {result.output.strip()}")


async def _wait_until_healthy(sandbox: Sandbox, check: Healthcheck | None, user: str | None) -> None:
    """Repeat a health check until it passes. As in Docker, failures in its start period do not count."""
    if check is None:
        return
    grace_ends = time.monotonic() + check.start_period_sec
    failures = 0
    while True:
        in_grace = time.monotonic() < grace_ends
        result = await sandbox.exec(check.command, timeout=check.timeout_sec, user=user)
        if result.exit_code == 0:
            return
        if not in_grace:
            failures += 1
        if failures >= max(check.retries, 1):
            output = shorten_log(result.output.strip(), 2000)
            raise SetupError(f"the health check `{check.command}` failed {failures} times:\n{output}")
        await asyncio.sleep(check.start_interval_sec if in_grace else check.interval_sec)
