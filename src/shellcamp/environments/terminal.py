"""A Harbor task in a sandbox: one bash tool, and the task's own tests."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shellcamp.core.errors import InputError, VerifierError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Result, Score, Task, Tool
from shellcamp.core.settings import SandboxSettings
from shellcamp.core.text import head_and_tail
from shellcamp.environments.verifier import run_verifier
from shellcamp.sandbox.images import Image, resolve_image, substitute_for
from shellcamp.sandbox.native import NativeSandbox
from shellcamp.sandbox.shell import Shell

BASH = Tool(
    name="bash",
    description="Run a command in a live bash shell, and get its output and exit code.",
    parameters={
        "type": "object",
        "properties": {"command": {"type": "string", "description": "The command to run."}},
        "required": ["command"],
    },
)
CONTROL_SECONDS = 60


@dataclass
class _Control:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    expires: float = 0.0
    gives_verdict: bool = False


class Terminals:
    """Makes a TerminalEnvironment for each rollout, and holds what they share."""

    def __init__(self, settings: SandboxSettings) -> None:
        if settings.backend != "native":
            raise InputError(f"sandbox {settings.backend!r} is not supported yet; use --sandbox native")
        self._substitutes = settings.images
        self._images: dict[str, Image] = {}
        self._controls: dict[str, _Control] = {}

    def __call__(self, task: Task) -> "TerminalEnvironment":
        return TerminalEnvironment(task, self)

    def image(self, task: Task) -> Image:
        if task.image not in self._images:
            self._images[task.image] = resolve_image(task.image, self._substitutes)
        if self._images[task.image].shows(task.path):
            raise InputError("the task lies inside its image, where the agent could read its tests; move it")
        return self._images[task.image]

    def warnings(self, task: Task) -> list[str]:
        host = substitute_for(task.image, self._substitutes) == "host"
        unbuilt = host and (task.path / "environment" / "Dockerfile").exists()
        return ["on the host image, nothing in environment/Dockerfile is done or copied"] * unbuilt

    def sandbox(self, task: Task) -> Sandbox:
        return NativeSandbox(self.image(task), task.limits, workdir=task.workdir, env=task.env)

    async def verifier_works(self, task: Task) -> bool:
        """Does the verifier give a verdict on the untouched task, here and now?"""
        control = self._controls.setdefault(task.digest, _Control())
        async with control.lock:
            if time.monotonic() >= control.expires:
                sandbox = self.sandbox(task)
                try:
                    await _prepare(sandbox, task)
                    await run_verifier(sandbox, task)
                    control.gives_verdict = True
                except VerifierError:
                    control.gives_verdict = False
                finally:
                    await sandbox.close()
                control.expires = time.monotonic() + CONTROL_SECONDS
            return control.gives_verdict


async def _prepare(sandbox: Sandbox, task: Task) -> None:
    await sandbox.start()
    files = task.path / "environment"
    # With a Dockerfile the folder is a build context, whose result the image already holds.
    if files.is_dir() and not (files / "Dockerfile").exists():
        await sandbox.upload(files, task.workdir)


class TerminalEnvironment:
    tools = (BASH,)

    def __init__(self, task: Task, terminals: Terminals) -> None:
        self.instruction = task.instruction
        self._task, self._terminals = task, terminals
        self._sandbox = terminals.sandbox(task)
        self._shell = Shell(self._sandbox)
        self._touched = False
        self._solution_log = ""
        self.warnings = [*self._sandbox.warnings, *terminals.warnings(task)]

    async def start(self) -> None:
        await _prepare(self._sandbox, self._task)

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        command = arguments.get("command")
        if tool != BASH.name or not isinstance(command, str):
            return Result(output="The only tool is bash(command), where command is a string.", exit_code=2)
        self._touched = True
        return await self._shell.run(command, timeout)

    async def solve(self) -> Result:
        solution = self._task.path / "solution"
        if not (solution / "solve.sh").is_file():
            raise InputError(f"{solution / 'solve.sh'}: missing, so the oracle has nothing to run")
        self._touched = True
        await self._sandbox.upload(solution, "/solution", scripts=True)
        env = {"DEBIAN_FRONTEND": "noninteractive", **self._task.solution_env}
        result = await self._sandbox.exec("/solution/solve.sh", env=env)
        if result.exit_code:
            self._solution_log = (
                f"solve.sh exited with {result.exit_code}: {head_and_tail(result.output, 2000)}\n"
            )
        return result

    async def grade(self) -> Sequence[Score]:
        try:
            scores = await run_verifier(self._sandbox, self._task)
        except VerifierError as error:
            if not self._touched or not await self._terminals.verifier_works(self._task):
                raise
            blame = f"the verifier works on the untouched task, but not after the agent: {error}"
            scores = [Score(name="reward", value=0.0, explanation=blame)]
        return [
            each.model_copy(update={"explanation": self._solution_log + each.explanation}) for each in scores
        ]

    async def close(self) -> None:
        await self._sandbox.close()
