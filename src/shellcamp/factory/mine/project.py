"""What a project's packaging files say. They are read, never run."""

import ast
import configparser
import posixpath
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from shellcamp.core.errors import InputError
from shellcamp.core.files import decode
from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.records import ProjectOverrides, Rejected, Tree
from shellcamp.factory.mine.syntax import parse

_TESTING = ("test", "tests", "testing")
_TEST_LISTS = ("requirements/{}", "requirements-{}", "requirements_{}", "{}-requirements", "{}/requirements")
# Lists for testing hold these too. Leaving them out lets many more commits share an image.
_TOOLS = re.compile(r"ruff|black|flake8.*|isort|mypy|pyright|pylint|pre-commit|tox.*|nox|coverage|codecov")
_PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.10", "3.9", "3.8")
_SETTINGS = {
    "pytest.toml": "",
    "pytest.ini": "",
    ".pytest.ini": "",
    "pyproject.toml": "[tool.pytest",
    "tox.ini": "[pytest]",
    "setup.cfg": "[tool:pytest]",
}


@dataclass(frozen=True)
class PythonProject:
    name: str
    version: str
    python: str
    requirements: tuple[str, ...]
    settings: str
    """pytest's file, if it has one."""


@dataclass
class _Declared:
    name: str = ""
    version: str = ""
    python: str = ""
    needs: list[str] = field(default_factory=list)
    groups: dict[str, list[Any]] = field(default_factory=dict)
    """Extras and dependency groups."""

    def add(self, name: Any, version: Any, python: Any, needs: Any, groups: Mapping[str, Any]) -> None:
        self.name, self.version = self.name or str(name or ""), self.version or str(version or "")
        self.python = self.python or str(python or "")
        self.needs += _listed(needs)
        for group, entries in groups.items():
            self.groups.setdefault(canonicalize_name(group), []).extend(_listed(entries))


def _listed(value: Any) -> list[Any]:
    return value.splitlines() if isinstance(value, str) else list(value or ())


def _text(tree: Tree, path: str) -> str:
    return decode(tree[path].data, "replace") if path in tree else ""


def _pyproject(text: str, found: _Declared) -> None:
    document = tomllib.loads(text)
    table, poetry = document.get("project", {}), document.get("tool", {}).get("poetry", {})
    keys = ("name", "version", "requires-python", "dependencies")
    found.add(*(table.get(key) for key in keys), table.get("optional-dependencies", {}))  # type: ignore[call-arg]
    found.add("", "", "", (), document.get("dependency-groups", {}))
    groups = {name: _poetry(each.get("dependencies", {})) for name, each in poetry.get("group", {}).items()}
    needs = dict(poetry.get("dependencies", {}))
    python = "".join(_poetry({"": needs.pop("python", "*")}))
    found.add(poetry.get("name"), poetry.get("version"), python, _poetry(needs), groups)


def _poetry(table: Mapping[str, Any]) -> Iterator[str]:
    for name, value in table.items():
        entry = value if isinstance(value, dict) else {"version": value if isinstance(value, str) else "*"}
        if not entry.get("optional"):
            version = entry.get("version", "*").strip()
            if hit := re.fullmatch(r"(\^|~(?!=))\s*([\d.]+)", version):
                parts = hit[2].split(".")
                fixed = (
                    2 if hit[1] == "~" else next((i for i, n in enumerate(parts, 1) if int(n)), len(parts))
                )
                version = f">={hit[2]},=={'.'.join(parts[:fixed])}.*"
            extras = f"[{','.join(entry['extras'])}]" if entry.get("extras") else ""
            yield name + extras + ("" if version == "*" else "==" * version[0].isdigit() + version)


def _setup_cfg(text: str, found: _Declared) -> None:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    names = ("metadata", "options", "options.extras_require")
    about, options, extras = (dict(parser[name]) if name in parser else {} for name in names)
    _setuptools({**about, **options, "extras_require": extras}, found)


def _setup_py(text: str, found: _Declared) -> None:
    """Only literals, and names that are bound to one."""
    nodes, given = list(ast.walk(parse(text))), {}
    bound = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup"):
            for each in node.keywords:
                with suppress(ValueError):
                    given[each.arg or ""] = ast.literal_eval(bound.get(ast.unparse(each.value), each.value))
    _setuptools(given, found)


def _setuptools(given: Mapping[str, Any], found: _Declared) -> None:
    get = given.get
    found.add(get("name"), get("version"), get("python_requires"), get("install_requires"), {})
    found.add("", "", "", (), get("extras_require") or {})
    found.add("", "", "", (), {"test": get("tests_require")})


def _requirement_file(tree: Tree, path: str, seen: frozenset[str] = frozenset()) -> Iterator[str]:
    for line in _text(tree, path).replace("\\\n", " ").splitlines():
        if hit := re.match(r"\s*(?:-r|--requirement)[\s=]*(\S+)", line):
            other = posixpath.normpath(posixpath.join(posixpath.dirname(path), hit[1]))
            yield from () if other in seen else _requirement_file(tree, other, seen | {path})
        else:
            yield line


def _parsed(lines: Iterable[str]) -> Iterator[Requirement]:
    """pip's options and local paths are passed over."""
    for line in lines:
        with suppress(InvalidRequirement):
            yield Requirement(re.split(r"(?:^|\s)(?:#|--)", line)[0].strip())


def _expanded(entries: Iterable[Any], found: _Declared, seen: frozenset[str]) -> Iterator[Requirement]:
    """A group may include another, and an extra may name the project itself."""
    for entry in entries:
        groups = [entry.get("include-group", "")] if isinstance(entry, dict) else []
        for each in _parsed([entry] if isinstance(entry, str) else ()):
            if canonicalize_name(each.name) == canonicalize_name(found.name):
                groups += each.extras
            else:
                yield each
        for group in set(map(canonicalize_name, groups)) - seen:
            yield from _expanded(found.groups.get(group, ()), found, seen | {group})


def _requirements(tree: Tree, found: _Declared, overrides: ProjectOverrides) -> tuple[str, ...]:
    files = [
        name.strip() for each in found.needs if str(each).startswith("file:") for name in each[5:].split(",")
    ]
    files += ["requirements.txt"] * (not found.needs)
    needs = [*found.needs, *(line for name in files for line in _requirement_file(tree, name))]
    testing: list[Any] = [entry for name in _TESTING for entry in found.groups.get(name, ())]
    # The lock file that is compiled from a `.in` changes far more often.
    lists = (form.format(name) + end for end in (".in", ".txt") for form in _TEST_LISTS for name in _TESTING)
    testing = testing or list(_requirement_file(tree, next(filter(tree.__contains__, lists), "")))
    extras = [{"include-group": name} for name in (*overrides.extras, "pytest")]
    wanted = [*_expanded([*needs, *extras, "pytest"], found, frozenset())]
    wanted += [
        each for each in _expanded(testing, found, frozenset()) if not _TOOLS.fullmatch(each.name.lower())
    ]
    given = [Requirement(text) for text in overrides.require]
    dropped = set(map(canonicalize_name, [*overrides.without, *(each.name for each in given)]))
    for each in wanted:
        each.name = canonicalize_name(each.name)
    return tuple(sorted({str(each) for each in wanted if each.name not in dropped} | set(map(str, given))))


def read_project(tree: Tree, layout: SourceLayout, overrides: ProjectOverrides) -> PythonProject:
    found = _Declared()
    for path, read in (("pyproject.toml", _pyproject), ("setup.cfg", _setup_cfg), ("setup.py", _setup_py)):
        try:
            read(_text(tree, path), found)
        except (ValueError, TypeError, AttributeError, LookupError, configparser.Error, Rejected) as error:
            raise Rejected("unreadable", f"{path} cannot be read: {error}") from error
    allowed = SpecifierSet()
    with suppress(InvalidSpecifier):  # Such as ">=3.6.*", which old tools took.
        allowed = SpecifierSet(found.python)
    settings = next(
        (path for path, mark in _SETTINGS.items() if path in tree and mark in _text(tree, path)), ""
    )
    found.groups.setdefault("pytest", []).extend(["pytest-cov"] * ("--cov" in _text(tree, settings)))
    found.name = found.name or posixpath.basename(layout.sources[0]).removesuffix(".py")
    own = "".join(_text(tree, f"{each}/__init__.py") for each in layout.sources)
    versions = [
        found.version,
        *re.findall(r"^__version__ = ['\"](.*)['\"]", own, re.M),
        _text(tree, "VERSION"),
    ]
    return PythonProject(
        name=re.sub(r"[^a-z0-9]+", "-", found.name.lower()).strip("-")[:60] or "project",
        version=next((each.strip() for each in versions if re.fullmatch(r"\d[\w.+!-]*\s*", each)), "0"),
        python=next((each for each in _PYTHONS if f"{each}.99" in allowed), _PYTHONS[0]),
        requirements=_requirements(tree, found, overrides),
        settings=settings,
    )


def check_requirements(texts: Iterable[str]) -> None:
    for text in texts:
        try:
            Requirement(text)
        except InvalidRequirement:
            raise InputError(f"--require {text!r}: write it as pip takes it, such as 'numpy>=2'") from None
