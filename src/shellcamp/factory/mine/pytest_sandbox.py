"""Run a repository's tests on versions of its files, in a sandbox like the verifier's.

The tests are run by inside/grade.py, the same program that later grades the task. It takes a plan in JSON.

A `Tree` is one version of the files, by path. The audit's `ProbeRunner` is used here only to build images and
to start sandboxes.
"""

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
from shellcamp.factory.mine.image import BUILD_SECONDS, ProjectImage, pin_versions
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
    differing_paths,
)
from shellcamp.factory.probes import ProbeRunner
from shellcamp.sandbox.archives import pack_files

PYTHON = "env -u PYTHONPATH PYTHONHASHSEED=0 PYTHONDONTWRITEBYTECODE=1 python3 -s"
"""How Python starts in a sandbox. It writes no bytecode, which could outlive the version of its source."""
START_SECONDS = 120
"""How long pytest may stay silent outside a test, as while it collects the tests."""
_TOOLS = "/opt/shellcamp"
_NO_TESTS_STATUS = 5
_SHOWN_CHARACTERS = 600


def inside_program(name: str) -> bytes:
    """Return the source of one of the programs in inside/."""
    return files("shellcamp.factory.mine.inside").joinpath(name).read_bytes()


def make_plan(image: ProjectImage, tests: Collection[str], seconds: float, *options: str) -> dict[str, Any]:
    """Make the plan that tells inside/grade.py what to run, and with which of pytest's options.

    Each of the `tests` is a file, a function or one case of a function. `seconds` limits each single test.
    """
    return {
        "workspace": WORKSPACE,
        "user": UID,
        "env": {"HOME": f"/home/{USER}"} | image.variables,
        "settings": image.project.pytest_config,
        "options": ["--continue-on-collection-errors", *options],
        "start_seconds": START_SECONDS,
        "seconds": seconds,
        "tests": list(tests),
    }


class PytestSandbox:
    """A running sandbox in which a project's tests can be run on one version of its files after another."""

    def __init__(self, sandbox: Sandbox, image: ProjectImage) -> None:
        self._sandbox = sandbox
        self.image = image
        self._tree: Tree = {}

    async def sync(self, tree: Tree) -> None:
        """Make the workspace hold these files. Only those that differ from the last version are sent."""
        tree = self.image.with_egg_info(tree)
        paths = differing_paths(self._tree, tree)
        if gone := [path for path in paths if path not in tree]:
            # Folders that become empty go too, since they could still be imported as namespace packages.
            folders = shlex.join(f"./{Path(path).parent}" for path in gone)
            await self._sandbox.exec(f"rm -f -- {shlex.join(gone)}; rmdir -p {folders}")
        changed = {path: (tree[path].data, tree[path].mode) for path in paths if path in tree}
        with pack_files(changed) as archive:
            await self._sandbox.put(archive, WORKSPACE)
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
        """Run the `tests`, given by their pytest ids, on the files of `tree`. `options` go to pytest.

        `seconds` limits each single test. `restarts` is how often pytest starts again after a test that
        hangs, before the rest are given up. For the files in `watch`, each test's lines are recorded.
        """
        await self.sync(tree)
        seconds = seconds or self.image.overrides.test_seconds
        plan = make_plan(self.image, tests, seconds, "--tb=no", "--maxfail=0", *options)
        plan |= {"restarts": restarts, "watch": watch}
        await self._sandbox.write(f"{_TOOLS}/plan.json", json.dumps(plan).encode())
        command = f"{PYTHON} {_TOOLS}/grade.py {_TOOLS}/plan.json {_TOOLS}/report.json"
        result = await self._sandbox.exec(command)
        if result.exit_code:
            output = head_and_tail(result.output, _SHOWN_CHARACTERS)
            raise Rejected("host", f"the test runner failed: {output}")
        report = PytestReport.model_validate(json.loads(await self._sandbox.read(f"{_TOOLS}/report.json")))
        if report.results or report.broken or report.status == _NO_TESTS_STATUS:
            return report
        error = result.output.strip()[-_SHOWN_CHARACTERS:] or "pytest did not start"
        return report.model_copy(update={"broken": {"": error}})


class PytestSandboxes:
    """Builds the images that a project's commits need, each of them once, and opens sandboxes on them."""

    def __init__(self, probes: ProbeRunner, folder: Path, overrides: ProjectOverrides) -> None:
        self._probes = probes
        self._folder = folder
        self.overrides = overrides
        self._versions_by_dockerfile: dict[str, dict[str, str]] = {}
        self._resolving = asyncio.Lock()

    async def pinned_image(self, tree: Tree, layout: SourceLayout) -> ProjectImage:
        """Return the image for a commit, with every package pinned to the version that pip chooses today.

        So the same tests pass when the task's image is built later.
        """
        image = ProjectImage(read_project(tree, layout, self.overrides), layout, self.overrides)
        async with self._resolving:
            dockerfile = image.shared_dockerfile()
            if dockerfile not in self._versions_by_dockerfile:
                await self._check_base(image)
                self._versions_by_dockerfile[dockerfile] = await self._installed_versions(image)
        return replace(image, pins=pin_versions(image.project, self._versions_by_dockerfile[dockerfile]))

    @asynccontextmanager
    async def open(self, image: ProjectImage, tree: Tree) -> AsyncIterator[PytestSandbox]:
        """Start a sandbox with these files in its workspace, and run the user's build commands in it."""
        async with self._start(image) as sandbox:
            await sandbox.write(f"{_TOOLS}/grade.py", inside_program("grade.py"))
            pytest_sandbox = PytestSandbox(sandbox, image)
            await pytest_sandbox.sync(tree)
            for command in image.build_commands():
                await sandbox.set_network(Network(mode="public"))
                result = await sandbox.exec(command, timeout=BUILD_SECONDS)
                if result.exit_code:
                    raise Rejected("environment", f"`{command}` failed: {result.output[-_SHOWN_CHARACTERS:]}")
                await sandbox.set_network(Network())
            await sandbox.exec(f"chown -R {UID}:{UID} {WORKSPACE}")
            yield pytest_sandbox

    async def _installed_versions(self, image: ProjectImage) -> dict[str, str]:
        """Build an image, and return the version of each package that its requirements brought."""
        async with self._start(image) as sandbox:
            await sandbox.write(f"{_TOOLS}/versions.py", inside_program("versions.py"))
            command = f"{PYTHON} -W ignore {_TOOLS}/versions.py {shlex.join(image.project.requirements)}"
            result = await sandbox.exec(command, timeout=300)
        if result.exit_code:
            output = result.output[-_SHOWN_CHARACTERS:]
            raise Rejected("environment", f"its packages cannot be listed: {output}")
        versions: dict[str, str] = json.loads(result.output)
        return versions

    async def _check_base(self, image: ProjectImage) -> None:
        """End the command if the base image cannot be had, since no other candidate would fare better."""
        task = self._placeholder_task(image.base, Container(image=image.base))
        if refusal := (await self._probes.ready(task)).refusal:
            raise InputError(refusal.removeprefix(f"{task.path}: "))

    @asynccontextmanager
    async def _start(self, image: ProjectImage) -> AsyncIterator[Sandbox]:
        """Start a sandbox on the image's shared layers, which are built first if need be."""
        dockerfile = image.shared_dockerfile()
        file = self._folder_for(dockerfile) / "Dockerfile"
        if not file.exists():
            write_atomic(file, dockerfile)
        container = Container(
            dockerfile=file,
            build_seconds=BUILD_SECONDS,
            limits=Limits(memory_mb=self.overrides.memory_mb, gpus=self.overrides.gpus),
            later_networks=(Network(mode="public"),) if self.overrides.build else (),
            workdir=WORKSPACE,
        )
        if refusals := self._probes.environments.backend.refusals(container, [USER]):
            raise Rejected("host", "; ".join(refusals))
        task = await self._probes.ready(self._placeholder_task(dockerfile, container))
        if task.refusal:
            raise Rejected("environment", task.refusal.removeprefix(f"{task.path}/"))
        sandbox = await self._probes.environments.sandbox(task, container)
        try:
            await sandbox.start()
            yield sandbox
        finally:
            await sandbox.close()

    def _folder_for(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()[:16]

    def _placeholder_task(self, key: str, container: Container) -> Task:
        """Make a task that has only a container, since images and sandboxes are made for tasks."""
        path = self._folder_for(key)
        return Task(name=path.name, family="", digest="", instruction="", path=path, container=container)
