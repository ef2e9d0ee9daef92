"""Find a project's name, Python version and requirements in its packaging files, which are never run.

pyproject.toml (with Poetry's tables), setup.cfg and setup.py are read in that order. The first that gives
a name or a version decides it, and their requirements add up.
"""

import ast
import configparser
import posixpath
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from shellcamp.core.files import decode
from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.records import ProjectOverrides, Rejected, Tree
from shellcamp.factory.mine.syntax import parse

_TEST_GROUPS = ("test", "tests", "testing")
"""The usual names of the extra, the group or the file that lists what the tests need."""
_TEST_FILES = ("requirements/{}", "requirements-{}", "requirements_{}", "{}-requirements", "{}/requirements")
_DEV_TOOLS = re.compile(
    r"ruff|black|flake8.*|isort|mypy|pyright|pylint|pre-commit|tox.*|nox|coverage|codecov"
)
"""Tools that lists for testing often hold too. Leaving them out lets many more commits share an image."""
_PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.10", "3.9", "3.8")
"""The versions of Python that an image can have, the preferred one first."""
_PYTEST_CONFIGS = {
    "pytest.toml": "",
    "pytest.ini": "",
    ".pytest.ini": "",
    "pyproject.toml": "[tool.pytest",
    "tox.ini": "[pytest]",
    "setup.cfg": "[tool:pytest]",
}
"""The files that can configure pytest, by precedence, each with the text that it must hold to do so."""
_POETRY_RANGE = re.compile(r"(?P<operator>\^|~(?!=))\s*(?P<version>[\d.]+)")
_INCLUDED_FILE = re.compile(r"\s*(?:-r|--requirement)[\s=]*(\S+)")
_COMMENT_OR_OPTION = re.compile(r"(?:^|\s)(?:#|--)")
_MAX_NAME_CHARACTERS = 60


@dataclass(frozen=True)
class PythonProject:
    """What must be known of a project to build an image in which its tests run."""

    name: str
    version: str
    python: str
    """The version of Python to build on, such as "3.11"."""
    requirements: tuple[str, ...]
    """All that pip is to install, for the project and for its tests."""
    pytest_config: str
    """The path of the file that configures pytest. It is empty if there is none."""


@dataclass
class _Declarations:
    """What the packaging files that were read so far declare."""

    name: str = ""
    version: str = ""
    python: str = ""
    dependencies: list[str] = field(default_factory=list)
    groups: dict[str, list[Any]] = field(default_factory=dict)
    """The entries of each extra and each dependency group."""

    def add(self, name: Any, version: Any, python: Any, dependencies: Any) -> None:
        """Add what one file says. The values are as the file has them, so any may be None."""
        self.name = self.name or str(name or "")
        self.version = self.version or str(version or "")
        self.python = self.python or str(python or "")
        self.dependencies += _as_list(dependencies)

    def add_groups(self, groups: Mapping[str, Any]) -> None:
        """Add entries to extras or dependency groups."""
        for group, entries in groups.items():
            self.groups.setdefault(canonicalize_name(group), []).extend(_as_list(entries))


def read_project(tree: Tree, layout: SourceLayout, overrides: ProjectOverrides) -> PythonProject:
    """Read the project in a commit's files. Raise Rejected if one of its packaging files is broken."""
    declared = _Declarations()
    readers = {"pyproject.toml": _read_pyproject, "setup.cfg": _read_setup_cfg, "setup.py": _read_setup_py}
    for path, read in readers.items():
        try:
            read(_text(tree, path), declared)
        except (ValueError, TypeError, AttributeError, LookupError, configparser.Error, Rejected) as error:
            raise Rejected("unreadable", f"{path} cannot be read: {error}") from error
    pytest_config = _find_pytest_config(tree)
    if "--cov" in _text(tree, pytest_config):
        declared.add_groups({"pytest": ["pytest-cov"]})
    if not declared.name:
        declared.name = posixpath.basename(layout.sources[0]).removesuffix(".py")
    slug = re.sub(r"[^a-z0-9]+", "-", declared.name.lower()).strip("-")
    return PythonProject(
        name=slug[:_MAX_NAME_CHARACTERS] or "project",
        version=_find_version(tree, layout, declared),
        python=_choose_python(declared.python),
        requirements=_requirements(tree, declared, overrides),
        pytest_config=pytest_config,
    )


def _text(tree: Tree, path: str) -> str:
    """Return the text of a file in whatever encoding it was saved, or an empty text if it is missing."""
    return decode(tree[path].data, "replace") if path in tree else ""


def _as_list(value: Any) -> list[Any]:
    """Return the entries of a list of requirements, which may also be given as the lines of one string."""
    if isinstance(value, str):
        return value.splitlines()
    return list(value or ())


def _find_pytest_config(tree: Tree) -> str:
    for path, marker in _PYTEST_CONFIGS.items():
        if path in tree and marker in _text(tree, path):
            return path
    return ""


def _find_version(tree: Tree, layout: SourceLayout, declared: _Declarations) -> str:
    """Return the first literal version in the packaging files, a `__version__` or the file VERSION."""
    init_code = "".join(_text(tree, f"{source}/__init__.py") for source in layout.sources)
    assigned = re.findall(r"^__version__ = ['\"](.*)['\"]", init_code, re.M)
    for version in [declared.version, *assigned, _text(tree, "VERSION")]:
        if re.fullmatch(r"\d[\w.+!-]*\s*", version):
            return version.strip()
    return "0"


def _choose_python(specifier: str) -> str:
    """Return the most preferred Python whose latest release the project allows."""
    allowed = SpecifierSet()
    with suppress(InvalidSpecifier):  # Old tools accepted specifiers such as ">=3.6.*".
        allowed = SpecifierSet(specifier)
    for python in _PYTHONS:
        if f"{python}.99" in allowed:
            return python
    return _PYTHONS[0]


# Reading each packaging file.


def _read_pyproject(text: str, declared: _Declarations) -> None:
    document = tomllib.loads(text)
    table = document.get("project", {})
    declared.add(
        table.get("name"), table.get("version"), table.get("requires-python"), table.get("dependencies")
    )
    declared.add_groups(table.get("optional-dependencies", {}))
    declared.add_groups(document.get("dependency-groups", {}))
    _read_poetry(document.get("tool", {}).get("poetry", {}), declared)


def _read_poetry(table: Mapping[str, Any], declared: _Declarations) -> None:
    dependencies = dict(table.get("dependencies", {}))
    # Poetry lists Python among the dependencies. Without a name, only its specifier is left.
    python = "".join(_poetry_requirements({"": dependencies.pop("python", "*")}))
    declared.add(table.get("name"), table.get("version"), python, _poetry_requirements(dependencies))
    for name, group in table.get("group", {}).items():
        declared.add_groups({name: _poetry_requirements(group.get("dependencies", {}))})


def _poetry_requirements(dependencies: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dependencies in one of Poetry's tables as pip takes them, apart from the optional ones."""
    for name, value in dependencies.items():
        if isinstance(value, dict):
            entry = value
        elif isinstance(value, str):
            entry = {"version": value}
        else:
            entry = {}
        if not entry.get("optional"):
            specifier = _poetry_specifier(entry.get("version", "*").strip())
            extras = f"[{','.join(entry['extras'])}]" if entry.get("extras") else ""
            yield name + extras + specifier


def _poetry_specifier(constraint: str) -> str:
    """Translate one of Poetry's version constraints for pip. For example, "^1.2" becomes ">=1.2,==1.*"."""
    if constraint == "*":
        return ""
    if match := _POETRY_RANGE.fullmatch(constraint):
        parts = match["version"].split(".")
        fixed_parts = parts[:2] if match["operator"] == "~" else _up_to_first_nonzero(parts)
        return f">={match['version']},=={'.'.join(fixed_parts)}.*"
    if constraint[0].isdigit():
        return f"=={constraint}"
    return constraint


def _up_to_first_nonzero(parts: list[str]) -> list[str]:
    for index, part in enumerate(parts):
        if int(part):
            return parts[: index + 1]
    return parts


def _read_setup_cfg(text: str, declared: _Declarations) -> None:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)

    def section(name: str) -> dict[str, str]:
        return dict(parser[name]) if name in parser else {}

    extras = section("options.extras_require")
    _add_setup_arguments({**section("metadata"), **section("options"), "extras_require": extras}, declared)


def _read_setup_py(text: str, declared: _Declarations) -> None:
    """Read those arguments of `setup(...)` that are literals, or names that a literal is assigned to."""
    nodes = list(ast.walk(parse(text)))
    assigned = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    arguments = {}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup"):
            for keyword in node.keywords:
                value = assigned.get(ast.unparse(keyword.value), keyword.value)
                with suppress(ValueError):
                    arguments[keyword.arg or ""] = ast.literal_eval(value)
    _add_setup_arguments(arguments, declared)


def _add_setup_arguments(arguments: Mapping[str, Any], declared: _Declarations) -> None:
    declared.add(
        arguments.get("name"),
        arguments.get("version"),
        arguments.get("python_requires"),
        arguments.get("install_requires"),
    )
    declared.add_groups(arguments.get("extras_require") or {})
    declared.add_groups({"test": arguments.get("tests_require")})


# Working out the requirements.


def _requirements(tree: Tree, declared: _Declarations, overrides: ProjectOverrides) -> tuple[str, ...]:
    """Return the sorted requirements of the project and of its tests, with the user's changes."""
    extras = [{"include-group": name} for name in (*overrides.extras, "pytest")]
    wanted = list(_expand([*_runtime_entries(tree, declared), *extras, "pytest"], declared))
    for requirement in _expand(_test_entries(tree, declared), declared):
        if not _DEV_TOOLS.fullmatch(requirement.name.lower()):
            wanted.append(requirement)
    from_user = [Requirement(text) for text in overrides.require]
    dropped = {canonicalize_name(name) for name in overrides.without}
    dropped |= {canonicalize_name(requirement.name) for requirement in from_user}
    texts = {str(requirement) for requirement in from_user}
    for requirement in wanted:
        requirement.name = canonicalize_name(requirement.name)
        if requirement.name not in dropped:
            texts.add(str(requirement))
    return tuple(sorted(texts))


def _runtime_entries(tree: Tree, declared: _Declarations) -> list[Any]:
    """Return what the project itself needs. If it declares nothing, requirements.txt is read."""
    if not declared.dependencies:
        return list(_requirement_file(tree, "requirements.txt"))
    entries = list(declared.dependencies)
    for entry in declared.dependencies:
        if str(entry).startswith("file:"):  # setup.cfg may say `file: a.txt, b.txt`.
            for path in entry.removeprefix("file:").split(","):
                entries += _requirement_file(tree, path.strip())
    return entries


def _test_entries(tree: Tree, declared: _Declarations) -> list[Any]:
    """Return what the tests need, from the groups for testing or else from the first file for testing."""
    entries: list[Any] = []
    for name in _TEST_GROUPS:
        entries += declared.groups.get(name, ())
    if entries:
        return entries
    # A `.in` file is preferred, since the lock file that is compiled from it changes far more often.
    for suffix, pattern, name in product((".in", ".txt"), _TEST_FILES, _TEST_GROUPS):
        path = pattern.format(name) + suffix
        if path in tree:
            return list(_requirement_file(tree, path))
    return []


def _requirement_file(tree: Tree, path: str, including: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the lines of a requirements file, and of those that it includes. Cycles are cut."""
    for line in _text(tree, path).replace("\\\n", " ").splitlines():
        if match := _INCLUDED_FILE.match(line):
            included = posixpath.normpath(posixpath.join(posixpath.dirname(path), match[1]))
            if included not in including:
                yield from _requirement_file(tree, included, including | {path})
        else:
            yield line


def _expand(
    entries: Iterable[Any], declared: _Declarations, including: frozenset[str] = frozenset()
) -> Iterator[Requirement]:
    """Yield the requirements that entries stand for. Cycles among groups are cut.

    An entry can stand for a whole group, either as `{include-group = "NAME"}` or as `PROJECT[NAME]`.
    """
    for entry in entries:
        groups: Iterable[str] = ()
        if isinstance(entry, dict):
            groups = [entry.get("include-group", "")]
        elif isinstance(entry, str) and (requirement := _parse_requirement(entry)):
            if canonicalize_name(requirement.name) == canonicalize_name(declared.name):
                groups = requirement.extras
            else:
                yield requirement
        for group in set(map(canonicalize_name, groups)) - including:
            yield from _expand(declared.groups.get(group, ()), declared, including | {group})


def _parse_requirement(line: str) -> Requirement | None:
    """Parse a line as pip would, but return None for a comment, one of pip's options or a local path."""
    try:
        return Requirement(_COMMENT_OR_OPTION.split(line)[0].strip())
    except InvalidRequirement:
        return None
