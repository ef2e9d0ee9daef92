"""What the proofs of all rows share: their sandboxes, and the two ways in which they end.

A proof returns a `ProvedTask`, or raises `Unfit`.
"""

import shlex
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import tomli_w

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Result
from shellcamp.core.task import Record, Task
from shellcamp.core.text import one_line
from shellcamp.environments.terminal.reader import read_task
from shellcamp.environments.terminal.setup import SandboxStarter
from shellcamp.factory.probes import ProbeRunner
from shellcamp.sandbox.shell import Shell
from shellcamp.tasks.conversion import write_tasks

COMMAND_SECONDS = 3
"""How long a row's command may take."""
_ERRORS = "/logs/.errors"
"""Where a command's stderr is kept. Files below /logs are no part of an effect."""


class Unfit(Exception):
    """A row gives no sound task. The report counts rows by the `reason`, and `detail` is about this row."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.detail = one_line(detail, 200)


class ProvedTask(Record):
    """A task that has passed its proof."""

    files: dict[str, str]
    """The text of each of the task's files, by its path."""
    answer: str = ""
    """The output that passes the task, if nothing else is needed to pass it."""


class ImportSandboxes:
    """Starts sandboxes that are like those of the imported tasks, and have no network."""

    def __init__(self, probes: ProbeRunner, drafts: Path, image: str, workdir: str) -> None:
        """`drafts` is a folder for tasks that are still to be proved. Call `start` before anything else."""
        self.probes = probes
        self._drafts = drafts
        self._environment = {
            "docker_image": image,
            "workdir": workdir,
            "network_mode": "no-network",
            "memory_mb": 1024,
            "storage_mb": 128,
        }
        self.programs: frozenset[str] = frozenset()
        """The names of the image's programs, and of the shell's builtins."""

    async def start(self) -> None:
        """Get the image ready and list its programs. Raise InputError if it cannot run here."""
        config = self.task_file({}, shellcamp={"references": {"commands": [":"]}})
        blank = self.draft("blank", {"task.toml": config, "instruction.md": "Do nothing."})
        self._blank = await self.probes.ready(blank)
        if self._blank.refusal:
            raise InputError(self._blank.refusal.removeprefix(f"{blank.path}: "))
        async with self.fresh() as sandbox:
            self.programs = frozenset((await sandbox.exec("compgen -c", timeout=60)).output.split())

    async def check_host(self) -> None:
        """Raise SandboxError if this host cannot run a command that does nothing."""
        async with self.fresh() as sandbox:
            await sandbox.exec(":", timeout=60)

    def task_file(self, metadata: dict[str, str], **tables: dict[str, Any]) -> str:
        """Write the task.toml of a task that runs in these sandboxes, with further tables by their names."""
        return tomli_w.dumps({"metadata": metadata, "environment": self._environment, **tables})

    def draft(self, name: str, files: dict[str, str]) -> Task:
        """Write a task among the drafts, and read it."""
        write_tasks({name: files}, self._drafts)
        return read_task(self._drafts / name)

    def fresh(self, setup: Sequence[str] = ()) -> AbstractAsyncContextManager[Sandbox]:
        """Start a sandbox for the length of a block, and run these set-up scripts in it."""
        return SandboxStarter(self._blank, self.probes.environments).temporary(self._blank.container, setup)


async def run_cleanly(sandbox: Sandbox, command: str) -> Result:
    """Run a row's command as an agent would. Raise Unfit unless it ends in time, and with no complaint."""
    result = await Shell(sandbox).run(f"eval -- {shlex.quote(command)} 2>{_ERRORS}", COMMAND_SECONDS)
    if result.timed_out:
        raise Unfit(f"runs for more than {COMMAND_SECONDS} s")
    errors = (await sandbox.read(_ERRORS)).decode(errors="replace")
    if result.exit_code or errors.strip():
        raise Unfit("fails, or prints to stderr", errors or f"exit status {result.exit_code}")
    return result
