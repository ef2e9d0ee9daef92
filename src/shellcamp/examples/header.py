"""The `# /// script` block of PEP 723, and our table in it."""

import re
import tomllib
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from shellcamp.core.errors import InputError, suggest

_OPENING = re.compile(r"^[ \t]*#[ \t]*///[ \t]*script[ \t]*$", re.M | re.I)
_OWN_KEYS = {"skip": (str, bool), "args": (list,), "timeout": (int, float)}


@dataclass(frozen=True)
class Header:
    requirements: tuple[Requirement, ...] = ()
    """All but shellcamp, which is never installed again."""
    shellcamp: Requirement | None = None
    python: SpecifierSet = field(default_factory=SpecifierSet)
    uv: dict[str, Any] = field(default_factory=dict)
    skip: str = ""
    args: tuple[str, ...] = ()
    timeout: float | None = None


def has_header(text: str) -> bool:
    return bool(_OPENING.search(text))


def read_header(text: str) -> Header:
    """An empty one if there is no block."""
    data = _table(text)
    for key in data.keys() - {"dependencies", "requires-python", "tool"}:
        raise InputError(f"unknown key {key!r}; {suggest(key, ('dependencies', 'requires-python', 'tool'))}")
    tools = _typed(data, "tool", {}, dict)
    own = _typed(tools, "shellcamp", {}, dict)
    for key in own:
        if key not in _OWN_KEYS:
            raise InputError(f"unknown key 'tool.shellcamp.{key}'; {suggest(key, _OWN_KEYS)}")
        _typed(own, key, None, *_OWN_KEYS[key])
    if not 0 < own.get("timeout", 1) < float("inf"):
        raise InputError(f"timeout = {own['timeout']}: give a number of seconds above 0")
    try:
        python = SpecifierSet(_typed(data, "requires-python", "", str))
    except InvalidSpecifier:
        raise InputError(f"requires-python = {data['requires-python']!r}: write it as in '>=3.11'") from None
    listed = [_requirement(each) for each in _typed(data, "dependencies", [], list)]
    ours = [each for each in listed if canonicalize_name(each.name) == "shellcamp"]
    return Header(
        requirements=tuple(each for each in listed if each not in ours),
        shellcamp=next(iter(ours), None),
        python=python,
        uv=_typed(tools, "uv", {}, dict),
        skip="it asks to be skipped" if own.get("skip") is True else own.get("skip") or "",
        args=tuple(map(str, own.get("args", ()))),
        timeout=own.get("timeout"),
    )


def _table(text: str) -> dict[str, Any]:
    if not (opening := _OPENING.search(text)):
        return {}
    lines: list[str] = []
    end = None
    for line in map(str.strip, text[opening.end() :].split("\n")):
        if line and not line.startswith("#"):
            break
        # A string may hold such a line too, so the last one closes the block, unless another type opens.
        if (content := line[1:].strip()) == "///":
            end = len(lines)
        elif end is not None and (not line or content.startswith("/// ")):
            break
        lines.append(line[1:].removeprefix(" "))
    if end is None:
        raise InputError("its `# /// script` block is not closed; end it with a line `# ///`")
    if re.search(r"\\(u0000|U00000000)", "\n".join(lines[:end])):  # No command line can carry it.
        raise InputError("its `# /// script` block holds a NUL; remove it")
    try:  # With the file's own line numbers.
        return tomllib.loads("\n" * text.count("\n", 0, opening.end()) + "\n".join(lines[:end]))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"its `# /// script` block is not valid TOML: {error}") from error


def _typed(table: dict[str, Any], key: str, default: Any, *kinds: type) -> Any:
    if key in table and type(table[key]) not in kinds:
        wanted = {list: "a list", dict: "a table", str: "text", int: "a number"}[kinds[0]]
        raise InputError(f"{key} = {table[key]!r}: must be {wanted}")
    return table.get(key, default)


def _requirement(text: object) -> Requirement:
    try:
        requirement = Requirement(str(text))
        if requirement.marker:
            requirement.marker.evaluate()
    except (InvalidRequirement, InvalidVersion, ValueError, KeyError):
        raise InputError(f"dependencies: {text!r} is no requirement; write it as in 'rich>=13'") from None
    return requirement
