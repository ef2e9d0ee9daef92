"""Read a script's header: the `# /// script` block of PEP 723, with our table `[tool.shellcamp]` in it.

The block is TOML inside comment lines. It lists the packages that the script needs, and our table says how
`shellcamp examples` should run it.
"""

import math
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
_ESCAPED_NUL = re.compile(r"\\(u0000|U00000000)")
_TOP_KEYS = ("dependencies", "requires-python", "tool")
_OWN_KEYS = {"skip": (str, bool), "args": (list,), "timeout": (int, float)}
"""The keys of `[tool.shellcamp]`, each with the types that it may have."""


@dataclass(frozen=True)
class Header:
    """What a script says that it needs, and how it wants to be run."""

    requirements: tuple[Requirement, ...] = ()
    """The script's dependencies apart from shellcamp, which is never installed again."""
    shellcamp: Requirement | None = None
    """The dependency on shellcamp, if the script lists one."""
    python: SpecifierSet = field(default_factory=SpecifierSet)
    """The versions of Python that the script can run on."""
    uv: dict[str, Any] = field(default_factory=dict)
    """The table `[tool.uv]`."""
    skip: str = ""
    """Why the script is not to be run, if that is so."""
    args: tuple[str, ...] = ()
    """The script's arguments. A placeholder such as `{tasks}` gets its value from `--workload tasks=...`."""
    timeout: float | None = None
    """The script's time limit, in seconds."""


def has_header(text: str) -> bool:
    """Tell whether a script opens a header, even one that is broken."""
    return bool(_OPENING.search(text))


def read_header(text: str) -> Header:
    """Read a script's header, or raise InputError. A script without one gets an empty `Header`."""
    block = _parse_block(text)
    for key in block:
        if key not in _TOP_KEYS:
            raise InputError(f"unknown key {key!r}; {suggest(key, _TOP_KEYS)}")
    tools = _get_typed(block, "tool", {}, dict)
    own = _get_typed(tools, "shellcamp", {}, dict)
    for key in own:
        if key not in _OWN_KEYS:
            raise InputError(f"unknown key 'tool.shellcamp.{key}'; {suggest(key, _OWN_KEYS)}")
        _get_typed(own, key, None, *_OWN_KEYS[key])
    timeout = own.get("timeout")
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"timeout = {timeout}: give a number of seconds above 0")
    try:
        python = SpecifierSet(_get_typed(block, "requires-python", "", str))
    except InvalidSpecifier:
        raise InputError(f"requires-python = {block['requires-python']!r}: write it as in '>=3.11'") from None
    listed = [_parse_requirement(entry) for entry in _get_typed(block, "dependencies", [], list)]
    ours = [requirement for requirement in listed if canonicalize_name(requirement.name) == "shellcamp"]
    skip = own.get("skip") or ""
    if skip is True:
        skip = "it asks to be skipped"
    return Header(
        requirements=tuple(requirement for requirement in listed if requirement not in ours),
        shellcamp=ours[0] if ours else None,
        python=python,
        uv=_get_typed(tools, "uv", {}, dict),
        skip=skip,
        args=tuple(map(str, own.get("args", ()))),
        timeout=timeout,
    )


def read_header_or_empty(text: str) -> Header:
    """Read a script's header, and take a broken one for empty. Its fault is reported when the script runs."""
    try:
        return read_header(text)
    except InputError:
        return Header()


def _parse_block(text: str) -> dict[str, Any]:
    """Parse the TOML in a script's block. Without a block, the result is empty."""
    opening = _OPENING.search(text)
    if not opening:
        return {}
    toml = _uncomment_block(text[opening.end() :])
    if _ESCAPED_NUL.search(toml):  # No command line can carry a NUL.
        raise InputError("its `# /// script` block holds a NUL; remove it")
    # With as many blank lines in front, an error in the TOML gets the script's own line number.
    lines_above = text.count("\n", 0, opening.end())
    try:
        return tomllib.loads("\n" * lines_above + toml)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"its `# /// script` block is not valid TOML: {error}") from error


def _uncomment_block(rest: str) -> str:
    """Return the lines that follow a block's opening, up to its closing `# ///`, without their `#`.

    A multi-line string in the block may hold a line `# ///` too. So the last such line closes the block. The
    search for it ends at a line of code, or once one has been found, at a blank line or the opening of
    another block.
    """
    lines: list[str] = []
    end = None
    for line in map(str.strip, rest.split("\n")):
        if line and not line.startswith("#"):
            break
        content = line[1:].strip()
        if content == "///":
            end = len(lines)
        elif end is not None and (not line or content.startswith("/// ")):
            break
        lines.append(line[1:].removeprefix(" "))
    if end is None:
        raise InputError("its `# /// script` block is not closed; end it with a line `# ///`")
    return "\n".join(lines[:end])


def _get_typed(table: dict[str, Any], key: str, default: Any, *types: type) -> Any:
    """Return a key's value or the default. Refuse a value that has none of these types."""
    if key in table and type(table[key]) not in types:
        wanted = {list: "a list", dict: "a table", str: "text", int: "a number"}[types[0]]
        raise InputError(f"{key} = {table[key]!r}: must be {wanted}")
    return table.get(key, default)


def _parse_requirement(entry: object) -> Requirement:
    try:
        requirement = Requirement(str(entry))
        if requirement.marker:
            requirement.marker.evaluate()  # Some faults of a marker, such as `; os_name ...`, show only here.
    except (InvalidRequirement, InvalidVersion, ValueError, KeyError):
        raise InputError(f"dependencies: {entry!r} is no requirement; write it as in 'rich>=13'") from None
    return requirement
