"""Tell by their paths which of a repository's files are its source, and which are its tests."""

import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from shellcamp.factory.mine.records import ProjectOverrides, Rejected

_TEST_MODULE = re.compile(r"(^|/)(test_[^/]*|[^/]*_tests?|tests)\.py$|^test\.py$")
"""The names that make a file a test module wherever it lies."""
_TEST_MODULE_AMONG_TESTS = re.compile(r"/test[^/]*\.py$")
"""The names that make a file a test module if it lies among the tests."""
_TEST_SUPPORT = re.compile(r"(^|/)(tests?/|conftest\.py$)|^testing/")
_NOT_SOURCE = re.compile(
    r"(tests?|testing|docs?|examples?|bench(marks?)?|scripts|tools|ci|build|setup|conftest|noxfile|tasks"
    r"|fabfile|versioneer|manage)(\.py)?|\W.*",
    re.I,
)
"""The names of packages and modules that belong to a project's tooling, or that cannot be imported."""
_SOURCE_FOLDERS = ("src", "lib")


@dataclass(frozen=True)
class SourceLayout:
    """Where a project keeps its source and its tests."""

    sources: tuple[str, ...]
    """The paths of the importable packages and modules. Only these reach the verifier."""
    tests: tuple[str, ...] = ()
    """The folders of tests that the user named, if any."""

    @staticmethod
    def of(paths: Collection[str], overrides: ProjectOverrides) -> "SourceLayout":
        """Find the layout of a commit with these paths. Raise Rejected if it has no source."""
        if overrides.sources:
            sources = [source for source in overrides.sources if _exists(source, paths)]
        else:
            sources = _find_sources(paths)
        if not sources:
            wanted = " or ".join(overrides.sources) or "Python package at the top or in src/"
            raise Rejected("no_package", f"it has no {wanted}; name the package's folder with --source")
        return SourceLayout(tuple(sources), overrides.tests)

    @property
    def roots(self) -> list[str]:
        """The folders from which the sources are imported."""
        return sorted(set(map(_import_root, self.sources)))

    @property
    def installed(self) -> list[str]:
        """The paths that the sources would have within site-packages."""
        return [posixpath.relpath(f"/{source}", f"/{_import_root(source)}") for source in self.sources]

    def is_test(self, path: str) -> bool:
        """Tell whether a file is a test module, or a helper or data of the tests."""
        return _within(path, self.tests) or bool(_TEST_SUPPORT.search(path) or _TEST_MODULE.search(path))

    def is_test_module(self, path: str) -> bool:
        """Tell whether a file holds tests. If the user named folders of tests, it must lie in one of them."""
        if self.tests and not _within(path, self.tests):
            return False
        if _TEST_MODULE.search(path):
            return True
        return self.is_test(path) and bool(_TEST_MODULE_AMONG_TESTS.search(path))

    def is_source(self, path: str) -> bool:
        """Tell whether a file is part of the source. Tests that lie inside a package are not."""
        return self.is_submitted(path) and not self.is_test(path)

    def is_submitted(self, path: str) -> bool:
        """Tell whether the agent's version of a file is handed to the verifier."""
        return _within(path, self.sources)


def _within(path: str, places: Iterable[str]) -> bool:
    """Tell whether a path is one of the places, or lies below one."""
    return any(path == place or path.startswith(f"{place}/") for place in places)


def _exists(place: str, paths: Iterable[str]) -> bool:
    return any(_within(path, [place]) for path in paths)


def _import_root(source: str) -> str:
    return "src" if source.startswith("src/") else posixpath.dirname(source)


def _find_sources(paths: Collection[str]) -> list[str]:
    """Return the packages in src/ or lib/, or else those at the top, or else the modules at the top."""
    files = [path.split("/") for path in paths if path.endswith(".py") and not _TEST_MODULE.search(path)]
    top_packages = {parts[0] for parts in files if parts[1:] == ["__init__.py"]}
    top_modules = {parts[0] for parts in files if len(parts) == 1}
    nested: set[str] = set()
    if top_packages.isdisjoint(_SOURCE_FOLDERS):  # With an __init__.py, src/ is itself the package.
        with_modules = {"/".join(parts[:-1]) for parts in files}
        nested = {_package_of(parts, with_modules) for parts in files if parts[0] in _SOURCE_FOLDERS}
    for candidates in (nested, top_packages, top_modules):
        sources = [path for path in candidates if not _NOT_SOURCE.fullmatch(posixpath.basename(path))]
        if sources:
            return sorted(sources)
    return []


def _package_of(parts: list[str], folders_with_modules: Collection[str]) -> str:
    """Return the package that a file below src/ or lib/ belongs to, or the file if it is in none.

    A folder of src/ with no module of its own is a namespace. Other projects share it, so it is passed over.
    """
    if parts[0] == "lib":
        return "/".join(parts[:2])
    for depth in range(2, len(parts)):
        folder = "/".join(parts[:depth])
        if folder in folders_with_modules:
            return folder
    return "/".join(parts)
