"""Run a repository's tests on versions of its files, in a sandbox like the verifier's."""

import asyncio
import hashlib
import json
import shlex
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import write_atomic
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Container, Limits, Network, Task
from shellcamp.core.text import head_and_tail
from shellcamp.factory.mine.image import BUILD_SECONDS, ProjectImage, pinned
from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.project import read_project
from shellcamp.factory.mine.records import (
    UID,
    USER,
    WORKSPACE,
    ProjectOverrides,
    PytestReport,
    Rejected,
    Tree,
    differing,
)
from shellcamp.factory.probes import ProbeRunner
from shellcamp.sandbox.archives import pack_files

# Bytecode could outlive the version that it was compiled from.
PYTHON = "env -u PYTHONPATH PYTHONHASHSEED=0 PYTHONDONTWRITEBYTECODE=1 python3 -s"
START_SECONDS = 120
_TOOLS = "/opt/shellcamp"


def program(name: str) -> bytes:
    return files("shellcamp.factory.mine.inside").joinpath(name).read_bytes()


def plan(environment: ProjectImage, tests: Collection[str], seconds: float, *options: str) -> dict[str, Any]:
    """For inside/grade.py. A test is a file, a function or one case of it."""
    return {
        "workspace": WORKSPACE,
        "user": UID,
        "env": {"HOME": f"/home/{USER}"} | environment.variables,
        "settings": environment.project.settings,
        "options": ["--continue-on-collection-errors", *options],
        "start_seconds": START_SECONDS,
        "seconds": seconds,
        "tests": list(tests),
    }


class PytestSandbox:
    def __init__(self, sandbox: Sandbox, environment: ProjectImage) -> None:
        self._sandbox, self.environment = sandbox, environment
        self._tree: Tree = {}

    async def lay(self, tree: Tree) -> None:
        tree = self.environment.installed(tree)
        paths = differing(self._tree, tree)
        if gone := [path for path in paths if path not in tree]:
            # An empty folder would still import, as a namespace.
            folders = shlex.join(f"./{Path(path).parent}" for path in gone)
            await self._sandbox.exec(f"rm -f -- {shlex.join(gone)}; rmdir -p {folders}")
        new = {p: (tree[p].data, 0o755 if tree[p].executable else 0o644) for p in paths if p in tree}
        with pack_files(new) as file:
            await self._sandbox.put(file, WORKSPACE)
        self._tree = tree

    async def run(
        self,
        tree: Tree,
        tests: Collection[str],
        *options: str,
        seconds: float | None = None,
        restarts: int = 0,
        watch: Sequence[str] = (),
    ) -> PytestReport:
        """`seconds` is for each test. `restarts` is how many may hang before the rest are given up."""
        await self.lay(tree)
        seconds = seconds or self.environment.overrides.test_seconds
        given = plan(self.environment, tests, seconds, "--tb=no", "--maxfail=0", *options)
        given |= {"restarts": restarts, "watch": watch}
        await self._sandbox.write(f"{_TOOLS}/plan.json", json.dumps(given).encode())
        done = await self._sandbox.exec(f"{PYTHON} {_TOOLS}/grade.py {_TOOLS}/plan.json {_TOOLS}/report.json")
        if done.exit_code:
            raise Rejected("host", f"the test runner failed: {head_and_tail(done.output, 600)}")
        report = PytestReport.model_validate(json.loads(await self._sandbox.read(f"{_TOOLS}/report.json")))
        if not (report.results or report.broken or report.status == 5):  # 5 is for no tests.
            return report.model_copy(
                update={"broken": {"": done.output.strip()[-600:] or "pytest did not start"}}
            )
        return report


class PytestSandboxes:
    """They build each environment once."""

    def __init__(self, lab: ProbeRunner, folder: Path, overrides: ProjectOverrides) -> None:
        self._lab, self._folder, self.overrides = lab, folder, overrides
        self._versions: dict[str, dict[str, str]] = {}
        self._resolving = asyncio.Lock()

    async def environment(self, tree: Tree, layout: SourceLayout) -> ProjectImage:
        """With versions pinned, so that a task that is built later has the same tests pass."""
        loose = ProjectImage(read_project(tree, layout, self.overrides), layout, self.overrides)
        async with self._resolving:
            if (key := loose.shared_dockerfile()) not in self._versions:
                await self._check_base(loose)
                async with self._sandbox(loose) as sandbox:
                    await sandbox.write(f"{_TOOLS}/versions.py", program("versions.py"))
                    words = shlex.join(loose.project.requirements)
                    done = await sandbox.exec(f"{PYTHON} -W ignore {_TOOLS}/versions.py {words}", timeout=300)
                if done.exit_code:
                    raise Rejected("environment", f"its packages cannot be listed: {done.output[-600:]}")
                self._versions[key] = json.loads(done.output)
        return replace(loose, pins=pinned(loose.project, self._versions[key]))

    def _task(self, name: str, container: Container) -> Task:
        path = self._folder / hashlib.sha256(name.encode()).hexdigest()[:16]
        return Task(name=path.name, family="", digest="", instruction="", path=path, container=container)

    async def _check_base(self, environment: ProjectImage) -> None:
        """No other change would fare better, so this ends the command."""
        task = self._task(environment.base, Container(image=environment.base))
        if refusal := (await self._lab.ready(task)).refusal:
            raise InputError(refusal.removeprefix(f"{task.path}: "))

    @asynccontextmanager
    async def _sandbox(self, environment: ProjectImage) -> AsyncIterator[Sandbox]:
        text, overrides = environment.shared_dockerfile(), self.overrides
        file = self._task(text, Container()).path / "Dockerfile"
        if not file.exists():
            write_atomic(file, text)
        container = Container(
            dockerfile=file,
            build_seconds=BUILD_SECONDS,
            limits=Limits(memory_mb=overrides.memory_mb, gpus=overrides.gpus),
            later_networks=(Network(mode="public"),) * bool(overrides.build),
            workdir=WORKSPACE,
        )
        if lacking := self._lab.environments.backend.refusals(container, [USER]):
            raise Rejected("host", "; ".join(lacking))
        task = await self._lab.ready(self._task(text, container))
        if task.refusal:
            raise Rejected("environment", task.refusal.removeprefix(f"{task.path}/"))
        sandbox = await self._lab.environments.sandbox(task, container)
        try:
            await sandbox.start()
            yield sandbox
        finally:
            await sandbox.close()

    @asynccontextmanager
    async def open(self, environment: ProjectImage, tree: Tree) -> AsyncIterator[PytestSandbox]:
        async with self._sandbox(environment) as sandbox:
            await sandbox.write(f"{_TOOLS}/grade.py", program("grade.py"))
            await (bench := PytestSandbox(sandbox, environment)).lay(tree)
            for command in environment.build_commands():
                await sandbox.set_network(Network(mode="public"))
                if (done := await sandbox.exec(command, timeout=BUILD_SECONDS)).exit_code:
                    raise Rejected("environment", f"`{command}` failed: {done.output[-600:]}")
                await sandbox.set_network(Network())
            await sandbox.exec(f"chown -R {UID}:{UID} {WORKSPACE}")
            yield bench
