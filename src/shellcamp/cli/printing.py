"""Print results on stdout, and notes on stderr.

Text from tasks and models is printed as text, so it can hold neither markup nor escape codes.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

_Result = TypeVar("_Result")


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
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


def say(text: object) -> None:
    """Print one line of a result on stdout."""
    print(plain(text), flush=True)


def note(text: str) -> None:
    """Print progress, a warning or an error on stderr. The text may have several lines."""
    for line in text.splitlines():
        print(plain(line), file=sys.stderr, flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without borders on stdout."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    # Off a terminal there is no width to fit, and a folded cell would be harder to search.
    width = None if sys.stdout.isatty() else 1000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def format_counts(counts: Iterable[tuple[str, int]]) -> str:
    """Write pairs of a name and a count as in "3 sound, 1 blocked"."""
    return ", ".join(f"{count} {name}" for name, count in counts)


def format_gigabytes(size: float) -> str:
    """Write a number of bytes as in "1.25 GB"."""
    return f"{size / 1e9:.2f} GB"
