#!/usr/bin/env python3
"""Rewrite the tables of docs/cli.md from the command line itself."""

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


def commands(group: Any = None, name: str = "") -> Iterator[tuple[str, Any]]:
    for word, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name}{word} ")
        else:
            yield name + word, command


def is_option(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "option")


def _row(parameter: Any) -> tuple[str, str]:
    text = re.sub(r"`?(\$[A-Z_]+|(?<!\w)--[a-z-]+|\*)`?", r"`\1`", parameter.help)
    if parameter.default is not False and parameter.default not in (None, ""):
        text += f" Default: {parameter.default}."
    flags = ", ".join(sorted(parameter.opts, key=len)) if is_option(parameter) else ""
    return f"{flags} {parameter.metavar or ''}".strip(), text


def _table(rows: Iterable[tuple[str, str]]) -> str:
    lines = "".join(f"| `{name}` | {text} |\n" for name, text in rows)
    return lines and f"\n| | |\n|---|---|\n{lines}"


def page() -> str:
    rows = Counter(_row(each) for _, command in commands() for each in filter(is_option, command.params))
    shared = [row for row, count in rows.items() if count >= _SHARED_BY]
    # A flag that has two meanings is explained where it is used.
    shared = [row for row in shared if sum(row[0] == other[0] for other in shared) == 1]
    text = f"{PAGE.read_text().partition(START)[0]}{START}\n{_table(shared)}"
    for name, command in commands():
        arguments = [each for each in command.params if not is_option(each)]
        usage = "".join(f" {each.metavar}" if each.required else f" [{each.metavar}]" for each in arguments)
        text += f"\n## `{name}{usage}`\n\n{command.help}\n"
        text += _table(row for row in map(_row, command.params) if row not in shared)
        if flags := [f"`{each.opts[0]}`" for each in command.params if _row(each) in shared]:
            text += f"\nShared: {', '.join(flags)}.\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
