#!/usr/bin/env python3
"""Rewrite the tables of docs/cli.md from the command line itself. The page's introduction is kept."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from shellcamp.cli.main import app

PAGE = Path(__file__).parents[1] / "docs/cli.md"
START = "## Shared options"
_SHARED_BY = 3
"""An option that this many commands have is explained once, at the top of the page."""
_CODE = re.compile(r"`[^`]+`|\$[A-Z_]+|(?<!\w)--[a-z-]+|\*")
"""What is shown as code: text in backticks, a variable, a flag or a star."""

Row = tuple[str, str]
"""How an argument or an option is written, and its help."""


def commands(group: Any = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every command with its whole name, such as "tasks list"."""
    for word, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{word} ")
        else:
            yield prefix + word, command


def is_option(parameter: Any) -> bool:
    """Tell an option from a positional argument."""
    return bool(parameter.param_type_name == "option")


def _row(parameter: Any) -> Row:
    text = _CODE.sub(lambda match: f"`{match[0].strip('`')}`", parameter.help)
    has_default = parameter.default is not False and parameter.default not in (None, "")
    if has_default and "Default: " not in text:
        text += f" Default: {parameter.default}."
    flags = ", ".join(sorted(parameter.opts, key=len)) if is_option(parameter) else ""
    return f"{flags} {parameter.metavar or ''}".strip(), text


def _table(rows: Iterable[Row]) -> str:
    lines = "".join(f"| `{name}` | {text} |\n" for name, text in rows)
    return f"\n| | |\n|---|---|\n{lines}" if lines else ""


def _shared_rows() -> list[Row]:
    """Find the options that many commands share. A flag with two meanings is explained where it is used."""
    uses = Counter(_row(option) for _, command in commands() for option in filter(is_option, command.params))
    common = [row for row, count in uses.items() if count >= _SHARED_BY]
    meanings = Counter(flag for flag, _ in common)
    return [(flag, text) for flag, text in common if meanings[flag] == 1]


def _section(name: str, command: Any, shared: list[Row]) -> str:
    arguments = [parameter for parameter in command.params if not is_option(parameter)]
    options = [parameter for parameter in command.params if is_option(parameter)]
    usage = [argument.metavar if argument.required else f"[{argument.metavar}]" for argument in arguments]
    text = f"\n## `{' '.join([name, *usage])}`\n\n{command.help}\n"
    text += _table(row for row in map(_row, arguments + options) if row not in shared)
    if flags := [f"`{option.opts[0]}`" for option in options if _row(option) in shared]:
        text += f"\nShared: {', '.join(flags)}.\n"
    return text


def page() -> str:
    """Return the text that docs/cli.md should have."""
    introduction = PAGE.read_text().partition(START)[0]
    shared = _shared_rows()
    sections = "".join(_section(name, command, shared) for name, command in commands())
    return f"{introduction}{START}\n{_table(shared)}{sections}"


if __name__ == "__main__":
    PAGE.write_text(page())
