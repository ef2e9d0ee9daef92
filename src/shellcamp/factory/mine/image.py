"""The image that a project's tests run in. All tasks with the same requirements share its lower layers."""

import posixpath
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.project import PythonProject
from shellcamp.factory.mine.records import UID, USER, WORKSPACE, ProjectOverrides, Tree, TreeFile

BUILD_SECONDS = 1800
"""The time limit for building an image, and for each of the user's build commands."""


@dataclass(frozen=True)
class ProjectImage:
    """The description of a project's image, from which its Dockerfile is written.

    The project itself is not installed. It is imported from the workspace, through PYTHONPATH.
    """

    project: PythonProject
    layout: SourceLayout
    overrides: ProjectOverrides
    pins: tuple[str, ...] = ()
    """Every package as `name==version`. It is empty until a first build has shown the versions."""

    @property
    def base(self) -> str:
        """The name of the image to build on."""
        return self.overrides.base or f"python:{self.project.python}-slim-bookworm"

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables of the agent and of the tests."""
        roots = (posixpath.normpath(posixpath.join(WORKSPACE, root)) for root in self.layout.roots)
        return {"PYTHONPATH": ":".join(roots)} | self.overrides.env

    def shared_dockerfile(self) -> str:
        """Return the part of the Dockerfile that tasks share, which is all that precedes the workspace."""
        wanted = ["--no-deps", *self.pins] if self.pins else self.project.requirements
        steps = [
            f"useradd --create-home --shell /bin/bash --uid {UID} {USER}",
            f"install -d -o {USER} -g {USER} {WORKSPACE}",
            f"PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --quiet --no-cache-dir {shlex.join(wanted)}",
        ]
        if self.pins:
            steps.append(self._removal_command())
        return f"FROM {self.base}\n" + _run_lines([*self.overrides.setup, " \\\n && ".join(steps)])

    def _removal_command(self) -> str:
        """Return a command that deletes the installed and vendored copies of the project.

        Other packages may bring such a copy, and a later release of the project holds the answer.
        """
        conditions = []
        for name in self.layout.installed:
            for parent in ("*-packages", "*/_vendor"):
                conditions.append("-path " + shlex.quote(f"{parent}/{name}"))
        return rf"find /usr/lib /usr/local/lib \( {' -o '.join(conditions)} \) -prune -exec rm -rf {{}} +"

    def dockerfile(self) -> str:
        """Return a task's whole Dockerfile."""
        copy = f"COPY --chown={UID}:{UID} workspace {WORKSPACE}\n"
        return self.shared_dockerfile() + copy + _run_lines(self.build_commands())

    def build_commands(self) -> list[str]:
        """Return the user's build commands, and then one that hands what they made to the agent's user."""
        commands = [f"cd {WORKSPACE} && {command}" for command in self.overrides.build]
        if commands:
            commands.append(f"chown -R {UID}:{UID} {WORKSPACE}")
        return commands

    def with_egg_info(self, tree: Tree) -> Tree:
        """Add the file that an editable install leaves, so that the project can look up its own version."""
        name = self.project.name
        path = posixpath.join(self.layout.roots[0], f"{name.replace('-', '_')}.egg-info/PKG-INFO")
        text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {self.project.version}\n"
        return {path: TreeFile(text.encode()), **tree}


def _run_lines(commands: Iterable[str]) -> str:
    return "".join(f"RUN {command}\n" for command in commands)


def pin_versions(project: PythonProject, versions: Mapping[str, str]) -> tuple[str, ...]:
    """Return a pin for each installed package but the project itself. A requirement with a URL keeps it."""
    pins = {name: f"{name}=={version}" for name, version in versions.items() if name != project.name}
    for requirement in map(Requirement, project.requirements):
        if requirement.url:
            pins[canonicalize_name(requirement.name)] = str(requirement)
    return tuple(sorted(pins.values()))
