"""Print results on stdout, and notes on stderr.

Text from tasks and models is printed as text, so it can hold neither markup nor escape codes.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import TypeVar

_Result = TypeVar("_Result")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Matches a control character, one that reorders or breaks the text around it, or half a surrogate pair."""
_MOST_FOLDED_ROWS = 500
"""Rich takes longer to lay out a row than it takes to read a task, so longer tables are only padded."""


def print_result(result: _Result, print_for_people: Callable[[_Result], None], as_json: bool) -> None:
    """Print a command's result: as one JSON object with `--json`, and otherwise for people."""
    if as_json:
        print_json(result)
    else:
        print_for_people(result)


def print_json(record: object) -> None:
    """Print a record, or a dataclass, as one line of JSON on stdout."""
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(record)), flush=True)


def plain(text: object) -> str:
    """Replace control characters and lone surrogates by their escapes, so that the text is safe to print."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: object) -> None:
    """Print one line of a result on stdout."""
    print(plain(text), flush=True)


def note(text: str) -> None:
    """Print progress, a warning or an error on stderr. The text may have several lines."""
    for line in text.splitlines():
        print(plain(line), file=sys.stderr, flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without borders on stdout. A short one is folded to fit a terminal."""
    cells = [[plain(cell) for cell in row] for row in rows]
    # Off a terminal there is no width to fit, and a folded cell would be harder to search.
    if sys.stdout.isatty() and len(cells) <= _MOST_FOLDED_ROWS:
        _print_folded(headers, cells)
        return
    columns = [_padded(column) for column in zip_longest(headers, *cells, fillvalue="")]
    print("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)), flush=True)


def _padded(column: Sequence[str]) -> list[str]:
    """Add spaces to the cells of a column until all are equally wide."""
    from rich.cells import cell_len

    widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in column]
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(column, widths, strict=True)]


def _print_folded(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)


def format_counts(counts: Iterable[tuple[str, int]]) -> str:
    """Write pairs of a name and a count as in "3 sound, 1 blocked"."""
    return ", ".join(f"{count} {name}" for name, count in counts)


def format_gigabytes(size: float) -> str:
    """Write a number of bytes as in "1.25 GB"."""
    return f"{size / 1e9:.2f} GB"
