"""Which of a repository's files are its source, and which its tests."""

import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from shellcamp.factory.mine.records import ProjectOverrides, Rejected

_TEST_MODULE = re.compile(r"(^|/)(test_[^/]*|[^/]*_tests?|tests)\.py$|^test\.py$")
_TEST_FILE = re.compile(r"(^|/)(tests?/|conftest\.py$)|^testing/")
_NOT_SOURCE = re.compile(
    r"(tests?|testing|docs?|examples?|bench(marks?)?|scripts|tools|ci|build|setup|conftest|noxfile|tasks"
    r"|fabfile|versioneer|manage)(\.py)?|\W.*",
    re.I,
)


def _within(path: str, places: Iterable[str]) -> bool:
    return any(path == place or path.startswith(f"{place}/") for place in places)


def _root(source: str) -> str:
    return "src" if source.startswith("src/") else posixpath.dirname(source)


@dataclass(frozen=True)
class SourceLayout:
    sources: tuple[str, ...]
    """The importable packages and modules. Only these reach the verifier."""
    tests: tuple[str, ...] = ()

    @staticmethod
    def of(paths: Collection[str], overrides: ProjectOverrides) -> "SourceLayout":
        sources = [each for each in overrides.sources if any(_within(path, [each]) for path in paths)]
        if not (sources := sources if overrides.sources else _find_sources(paths)):
            where = " or ".join(overrides.sources) or "Python package at the top or in src/"
            raise Rejected("no_package", f"it has no {where}; name the package's folder with --source")
        return SourceLayout(tuple(sources), overrides.tests)

    @property
    def roots(self) -> list[str]:
        """The folders to import from."""
        return sorted(set(map(_root, self.sources)))

    @property
    def installed(self) -> list[str]:
        """The sources' paths in site-packages."""
        return [posixpath.relpath(f"/{source}", f"/{_root(source)}") for source in self.sources]

    def is_test(self, path: str) -> bool:
        """Test modules, and their helpers and data."""
        return _within(path, self.tests) or bool(_TEST_FILE.search(path) or _TEST_MODULE.search(path))

    def is_test_module(self, path: str) -> bool:
        named = _TEST_MODULE.search(path) or (self.is_test(path) and re.search(r"/test[^/]*\.py$", path))
        return bool(named) and (not self.tests or _within(path, self.tests))

    def is_source(self, path: str) -> bool:
        return self.is_submitted(path) and not self.is_test(path)

    def is_submitted(self, path: str) -> bool:
        return _within(path, self.sources)


def _find_sources(paths: Collection[str]) -> list[str]:
    code = [path.split("/") for path in paths if path.endswith(".py") and not _TEST_MODULE.search(path)]
    holders = {"/".join(parts[:-1]) for parts in code}

    def package(parts: list[str]) -> str:
        """A folder of src/ with no module of its own is a namespace, which other projects share."""
        places = ["/".join(parts[:end]) for end in range(2, len(parts) + 1)]
        return next(each for each in places if each in holders or each == places[-1] or parts[0] == "lib")

    nested = {package(parts) for parts in code if parts[0] in ("src", "lib")}
    packages = {parts[0] for parts in code if parts[1:] == ["__init__.py"]}
    modules = {parts[0] for parts in code if len(parts) == 1}
    for found in (set() if packages & {"src", "lib"} else nested, packages, modules):
        if kept := sorted(each for each in found if not _NOT_SOURCE.fullmatch(posixpath.basename(each))):
            return kept
    return []
