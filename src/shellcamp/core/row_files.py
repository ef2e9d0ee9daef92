"""The rows of a JSON, JSONL, Parquet, CSV or Excel file, one at a time."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import IO

from shellcamp.core.errors import InputError
from shellcamp.core.extras import require_extra
from shellcamp.core.files import NOT_TEXT, decode, read_text
from shellcamp.core.workbooks import read_sheets

MAX_LINE = 64 << 20
MAX_DOCUMENT = 512 << 20
MAX_TITLE_LINES = 1000
_NOTES = re.compile(r"(?:\s*(?:```|//|#).*$)*\s*", re.M)
"""Blank lines, comments and Markdown's fences, which stand around JSON that was pasted or exported."""
_GAP = re.compile(r"(?:[\s,]+|(?:```|//|#).*)*")
_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"', re.I)
_OBJECTS = re.compile(r'\[?\s*\{\s*"[^"\n]*"\s*:')
# A bracket alone on the first line, or a first line that an indented one continues.
_WRAPPED = re.compile(r"[\[{]([ \t]*\n|.*[,:\[{][ \t]*\n[ \t]+\S)")


@dataclass(frozen=True)
class Unreadable:
    place: str
    problem: str


class NoHeader(Exception):
    """A text file is neither JSON nor a table with the header wanted. Holds its first line."""


class Cells(dict[str, str]):
    """A row of a table, where a number cannot be told from text."""

    delimiter = ","


Rows = Iterator[tuple[str, object] | Unreadable]
"""Each with its place."""
IsHeader = Callable[[list[str]], bool]


def read_rows(path: Path, is_header: IsHeader | None = None) -> Rows:
    """What the file holds decides, not its name. CSV and workbooks are read only with `is_header`."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            yield from _parquet(path)
        elif magic == b"PK\x03\x04" and is_header:
            yield from _workbook(path, is_header)
        elif magic == b"\xd0\xcf\x11\xe0":
            raise InputError(f"{path}: is an old or an encrypted Office file; save it as .xlsx or CSV")
        elif magic.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd")):
            raise InputError(f"{path}: is compressed; unpack it")
        else:
            # JSON lines may not fit in memory. This only finds where they end, and `decode` reads each.
            with path.open(encoding=json.detect_encoding(magic), errors="surrogateescape") as text:
                yield from _text_rows(path, text, is_header)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read ({getattr(error, 'strerror', error)})") from error


def cell_text(value: object) -> str:
    """Spell a value in one way, whether it came from JSON, from Parquet or from a table."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    text = "" if value is None else str(value).encode(errors="replace").decode()
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0").strip()


def _text_rows(path: Path, text: IO[str], is_header: IsHeader | None) -> Rows:
    head = _head(text)
    if is_header and not _OBJECTS.match(head):
        table = io.StringIO(read_text(path, MAX_DOCUMENT))
        if found := _find_header(table, is_header):
            return _csv(path, table, *found)
        if not head.startswith(("{", "[")):
            raise NoHeader(head.partition("\n")[0][:200])
    return _document(path) if _spans_lines(head) else _lines(path, text)


def _head(text: IO[str]) -> str:
    head = text.read(1 << 16)
    text.seek(0)
    return head[_start(head) :]


def _start(text: str) -> int:
    """Find where the data begins."""
    notes = _NOTES.match(text)
    return notes.end() if notes else 0


def _spans_lines(head: str) -> bool:
    """Is it indented JSON, or one array of rows?"""
    return bool(_WRAPPED.match(head)) or (head.startswith("[") and not _MESSAGES.match(head))


def _lines(path: Path, text: IO[str]) -> Rows:
    for number in count(1):
        if not (line := text.readline(MAX_LINE)):
            return
        place = f"{path}:{number}"
        if len(line) == MAX_LINE and not line.endswith("\n"):
            while (rest := text.readline(MAX_LINE)) and not rest.endswith("\n"):
                pass
            yield Unreadable(place, f"longer than the limit of {MAX_LINE >> 20} Mi characters")
            continue
        try:
            # Line by line, so that one damaged row cannot change how the others are read.
            line = decode(line.encode(errors="surrogateescape")).strip().removesuffix(",")
            if _start(line) < len(line):
                yield place, json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            yield Unreadable(place, _problem(error))


def _document(path: Path) -> Rows:
    whole = read_text(path, MAX_DOCUMENT)
    decoder, number, counted = json.JSONDecoder(strict=False), 1, 0
    end = _start(whole)
    if whole.startswith("[", end) and not _MESSAGES.match(whole, end):
        end += 1
    while (gap := _GAP.match(whole, end)) and (start := gap.end()) < len(whole):
        number, counted = number + whole.count("\n", counted, start), start
        if whole[start] == "]" and _NOTES.fullmatch(whole, start + 1):
            return
        try:
            value, end = decoder.raw_decode(whole, start)
            yield f"{path}:{number}", value
        except (ValueError, RecursionError) as error:
            yield Unreadable(f"{path}:{number}", f"{_problem(error)}; the rest of the file is left out too")
            return


def _csv(path: Path, text: IO[str], above: int, delimiter: str, header: list[str]) -> Rows:
    """Read the rows below the header, which is line `above`."""
    _check_header(f"{path}:{above}", header)
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path}:{above + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                yield Unreadable(
                    place, f"has more cells than the header; put quotes around text that holds {delimiter!r}"
                )
            elif cells != ["```"] and (row := _row(header, cells)):
                row.delimiter = delimiter
                yield place, row
            place = f"{path}:{above + reader.line_num + 1}"
    except csv.Error as error:
        yield Unreadable(place, f"not valid CSV ({error}); close each quote, and double those inside a cell")


def _find_header(text: IO[str], is_header: IsHeader) -> tuple[int, str, list[str]] | None:
    """Give its line, the delimiter and the names, and leave `text` just below it."""
    for number, line in enumerate(islice(text, MAX_TITLE_LINES + 1), 1):
        line = line[: 1 << 16].replace("\0", "\ufffd")
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(names := [cell.strip() for cell in cells]):
                return number, delimiter, names
    return None


def _workbook(path: Path, is_header: IsHeader) -> Rows:
    """Read each sheet that has the header. The others may be a cover or notes."""
    sheets, found = read_sheets(path), False
    for title, rows in sheets.items():
        header: list[str] = []
        for number, cells in enumerate(rows, 1):
            place = f"{path}, sheet {title!r}, row {number}"
            if header and (row := _row(header, cells)):
                yield place, row
            elif not header and is_header(names := [cell.strip() for cell in cells]):
                _check_header(place, names)
                header, found = names, True
    if not found:
        raise NoHeader(
            next((",".join(row) for rows in sheets.values() for row in rows if any(row)), "")[:200]
        )


def _check_header(place: str, header: list[str]) -> None:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{place}: two columns are named {twice[0]!r}; rename one")


def _row(header: list[str], cells: list[str]) -> Cells | None:
    """Name the cells. An empty row, or one that repeats the header, is none."""
    row = Cells(zip(header, cells + [""] * len(header), strict=False))
    if not any(cell.strip() for cell in cells) or all(name == cell.strip() for name, cell in row.items()):
        return None
    return row


def _problem(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return NOT_TEXT
    return f"not valid JSON ({getattr(error, 'msg', 'too deep or too long')})"


def _parquet(path: Path) -> Rows:
    require_extra("train", f"{path}: Parquet", "pyarrow")
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=32) for row in batch.to_pylist())
            short = [field.name for field in file.schema_arrow if field.type == pyarrow.float32()]
            for number, row in enumerate(rows, 1):
                for name in short:  # Through its shortest text, or 2.1 would become 2.0999999046.
                    text = pyarrow.scalar(row[name], pyarrow.float32()).cast(pyarrow.string()).as_py()
                    row[name] = text and float(text)
                yield f"{path}, row {number}", _without_nulls(row)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: damaged Parquet ({error}); fetch or write it again") from error


def _without_nulls(value: object) -> object:
    """A struct has every key that any row has, so a call would gain the arguments of all other calls."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # A map.
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
