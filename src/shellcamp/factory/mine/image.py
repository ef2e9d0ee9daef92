"""The image that a project's tests run in. All tasks with the same requirements share its layers."""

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


@dataclass(frozen=True)
class ProjectImage:
    project: PythonProject
    layout: SourceLayout
    overrides: ProjectOverrides
    pins: tuple[str, ...] = ()
    """Every package with its version, once a first build has shown them."""

    @property
    def base(self) -> str:
        return self.overrides.base or f"python:{self.project.python}-slim-bookworm"

    @property
    def variables(self) -> dict[str, str]:
        roots = (posixpath.normpath(posixpath.join(WORKSPACE, root)) for root in self.layout.roots)
        return {"PYTHONPATH": ":".join(roots)} | self.overrides.env

    def shared_dockerfile(self) -> str:
        wanted = ["--no-deps", *self.pins] if self.pins else self.project.requirements
        steps = [
            f"useradd --create-home --shell /bin/bash --uid {UID} {USER}",
            f"install -d -o {USER} -g {USER} {WORKSPACE}",
            f"PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --quiet --no-cache-dir {shlex.join(wanted)}",
            *[self._removal()] * bool(self.pins),
        ]
        return f"FROM {self.base}\n{_run(self.overrides.setup)}" + _run([" \\\n && ".join(steps)])

    def _removal(self) -> str:
        """A release of the project holds the answer. Other packages bring one, or a vendored copy."""
        names = self.layout.installed
        paths = (shlex.quote(f"*{place}/{name}") for name in names for place in ("-packages", "/_vendor"))
        return (
            rf"find /usr/lib /usr/local/lib \( -path {' -o -path '.join(paths)} \) -prune -exec rm -rf {{}} +"
        )

    def dockerfile(self) -> str:
        copy = f"COPY --chown={UID}:{UID} workspace {WORKSPACE}\n"
        return self.shared_dockerfile() + copy + _run(self.build_commands())

    def build_commands(self) -> list[str]:
        given = [f"cd {WORKSPACE} && {command}" for command in self.overrides.build]
        return given and [*given, f"chown -R {UID}:{UID} {WORKSPACE}"]

    def installed(self, tree: Tree) -> Tree:
        """With what an editable install leaves, so that the project can look up its own version."""
        name, version = self.project.name, self.project.version
        path = posixpath.join(self.layout.roots[0], f"{name.replace('-', '_')}.egg-info/PKG-INFO")
        return {path: TreeFile(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode()), **tree}


def _run(commands: Iterable[str]) -> str:
    return "".join(f"RUN {command}\n" for command in commands)


def pinned(project: PythonProject, versions: Mapping[str, str]) -> tuple[str, ...]:
    """A requirement with a URL keeps it."""
    pins = {name: f"{name}=={version}" for name, version in versions.items() if name != project.name}
    for each in map(Requirement, project.requirements):
        if each.url:
            pins[canonicalize_name(each.name)] = str(each)
    return tuple(sorted(pins.values()))
