"""Read the rows of a JSON, JSONL, Parquet, CSV or Excel file, one at a time.

A file's content decides how it is read, and not its name. Files that were pasted or exported have comments,
Markdown fences or titles around their data, and those are skipped. Each row comes with its place, for
messages. A damaged row is yielded as `Unreadable`, so that the caller can go on.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import IO

from shellcamp.core.errors import InputError
from shellcamp.core.extras import require_extra
from shellcamp.core.files import NOT_TEXT, decode, read_text
from shellcamp.core.workbooks import read_sheets

MAX_LINE = 64 << 20
"""The most characters in a line of JSONL, or in a cell of CSV."""
MAX_DOCUMENT = 512 << 20
"""The most bytes in a text file that has to be read whole."""
MAX_TITLE_LINES = 1000
"""The most lines above a table's header."""
_HEAD_CHARACTERS = 1 << 16
_QUOTED_CHARACTERS = 200
_DELIMITERS = ",;\t|"

# Files of these formats begin with these bytes.
_PARQUET = b"PAR1"
_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_GZIP = b"\x1f\x8b"
_ZSTANDARD = b"\x28\xb5\x2f\xfd"

_NOTES = re.compile(r"(?:\s*(?:```|//|#).*$)*\s*", re.M)
"""Blank lines, comments and Markdown's code fences, which stand around JSON that was pasted or exported."""
_GAP = re.compile(r"(?:[\s,]+|(?:```|//|#).*)*")
"""What may stand between two JSON values: white space, commas, comments and fences."""
_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"', re.I)
"""The start of a list of chat messages. Such a list is one row, and not a list of rows."""
_OBJECTS = re.compile(r'\[?\s*\{\s*"[^"\n]*"\s*:')
"""The start of a JSON object, or of a list of objects."""
_WRAPPED = re.compile(r"[\[{]([ \t]*\n|.*[,:\[{][ \t]*\n[ \t]+\S)")
"""The start of JSON that spans lines: a bracket alone, or a line that an indented one continues."""


@dataclass(frozen=True)
class Unreadable:
    """A row that could not be read, with where it stands and what is wrong with it."""

    place: str
    problem: str


class NoHeader(Exception):
    """A file is neither JSON nor a table with the header that was wanted. The message is its first line."""


class Cells(dict[str, str]):
    """A row of a table, by the names of its columns. In a table, a number cannot be told from text."""

    delimiter = ","
    """The character between the cells in the row's file."""


Rows = Iterator[tuple[str, object] | Unreadable]
"""The rows of a file. Each is a pair of its place and its value, or else `Unreadable`."""
IsHeader = Callable[[list[str]], bool]
"""A function that tells whether these cells are the header of the table that is wanted."""


def read_rows(path: Path, is_header: IsHeader | None = None) -> Rows:
    """Yield each row of a file as a pair of its place, such as "data.jsonl:3", and its value.

    CSV files and workbooks are read only if `is_header` is given. It is called with the cells of each line
    until it accepts one as the table's header.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == _PARQUET:
            yield from _parquet_rows(path)
        elif magic == _ZIP and is_header:
            yield from _workbook_rows(path, is_header)
        elif magic == _OLD_OFFICE:
            raise InputError(f"{path}: is an old or an encrypted Office file; save it as .xlsx or CSV")
        elif magic.startswith((_GZIP, _ZIP, _ZSTANDARD)):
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
    """Read a text file as CSV, as a JSON document or as JSON lines, whichever its start shows it to be."""
    head = text.read(_HEAD_CHARACTERS)
    text.seek(0)
    head = head[_data_start(head) :]
    if is_header and not _OBJECTS.match(head):
        table = io.StringIO(read_text(path, MAX_DOCUMENT))
        if found := _find_header(table, is_header):
            return _csv_rows(path, table, *found)
        if not head.startswith(("{", "[")):
            raise NoHeader(head.partition("\n")[0][:_QUOTED_CHARACTERS])
    if _WRAPPED.match(head) or _opens_list_of_rows(head, 0):
        return _json_document_rows(path)
    return _json_line_rows(path, text)


def _data_start(text: str) -> int:
    """Find where the data begins, after any blank lines, comments and fences."""
    notes = _NOTES.match(text)
    return notes.end() if notes else 0


def _opens_list_of_rows(text: str, position: int) -> bool:
    """Tell whether a JSON list whose items are the rows begins at `position`."""
    return text.startswith("[", position) and not _MESSAGES.match(text, position)


def _json_line_rows(path: Path, text: IO[str]) -> Rows:
    """Read one JSON value from each line."""
    for number in count(1):
        line = text.readline(MAX_LINE)
        if not line:
            return
        place = f"{path}:{number}"
        if len(line) == MAX_LINE and not line.endswith("\n"):
            while line and not line.endswith("\n"):  # Skip the rest of the line.
                line = text.readline(MAX_LINE)
            yield Unreadable(place, f"longer than the limit of {MAX_LINE >> 20} Mi characters")
            continue
        try:
            # Each line is decoded by itself, so that one damaged row cannot change how the others are read.
            line = decode(line.encode(errors="surrogateescape")).strip().removesuffix(",")
            if _data_start(line) < len(line):
                yield place, json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            yield Unreadable(place, _describe_problem(error))


def _json_document_rows(path: Path) -> Rows:
    """Read the items of one JSON list, or values that follow each other and may each span lines."""
    document = read_text(path, MAX_DOCUMENT)
    decoder = json.JSONDecoder(strict=False)
    line_number, counted_to = 1, 0
    end = _data_start(document)
    if _opens_list_of_rows(document, end):
        end += 1
    while True:
        gap = _GAP.match(document, end)
        start = gap.end() if gap else end
        if start == len(document) or (document[start] == "]" and _NOTES.fullmatch(document, start + 1)):
            return
        line_number += document.count("\n", counted_to, start)
        counted_to = start
        place = f"{path}:{line_number}"
        try:
            value, end = decoder.raw_decode(document, start)
            yield place, value
        except (ValueError, RecursionError) as error:
            yield Unreadable(place, f"{_describe_problem(error)}; the rest of the file is left out too")
            return


def _describe_problem(error: Exception) -> str:
    """Say why a row could not be read as JSON."""
    if isinstance(error, UnicodeError):
        return NOT_TEXT
    return f"not valid JSON ({getattr(error, 'msg', 'too deep or too long')})"


def _find_header(text: IO[str], is_header: IsHeader) -> tuple[int, str, list[str]] | None:
    """Find a CSV file's header. Return its line's number, the delimiter and the names of the columns.

    `text` is left just below the header.
    """
    for number, line in enumerate(islice(text, MAX_TITLE_LINES + 1), 1):
        line = line[:_HEAD_CHARACTERS].replace("\0", "\ufffd")
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            if is_header(names):
                return number, delimiter, names
    return None


def _csv_rows(path: Path, text: IO[str], header_line: int, delimiter: str, header: list[str]) -> Rows:
    """Read the rows of a CSV file below its header."""
    _check_header(f"{path}:{header_line}", header)
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path}:{header_line + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                yield Unreadable(
                    place, f"has more cells than the header; put quotes around text that holds {delimiter!r}"
                )
            elif cells != ["```"] and (row := _named_cells(header, cells)):
                row.delimiter = delimiter
                yield place, row
            place = f"{path}:{header_line + reader.line_num + 1}"
    except csv.Error as error:
        yield Unreadable(place, f"not valid CSV ({error}); close each quote, and double those inside a cell")


def _workbook_rows(path: Path, is_header: IsHeader) -> Rows:
    """Read each sheet that has the header. The other sheets may be a cover or notes."""
    sheets = read_sheets(path)
    found_header = False
    for title, rows in sheets.items():
        header: list[str] = []
        for number, cells in enumerate(rows, 1):
            place = f"{path}, sheet {title!r}, row {number}"
            if not header:
                names = [cell.strip() for cell in cells]
                if is_header(names):
                    _check_header(place, names)
                    header = names
                    found_header = True
            elif row := _named_cells(header, cells):
                yield place, row
    if not found_header:
        raise NoHeader(_first_line(sheets)[:_QUOTED_CHARACTERS])


def _first_line(sheets: dict[str, list[list[str]]]) -> str:
    """Return the first row of a workbook that is not empty, with commas between its cells."""
    for rows in sheets.values():
        for cells in rows:
            if any(cells):
                return ",".join(cells)
    return ""


def _check_header(place: str, header: list[str]) -> None:
    """Refuse a header that names two columns alike."""
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{place}: two columns are named {twice[0]!r}; rename one")


def _named_cells(header: list[str], cells: list[str]) -> Cells | None:
    """Name a row's cells by the header. Return None for an empty row, or one that repeats the header."""
    padded = cells + [""] * len(header)
    row = Cells(zip(header, padded, strict=False))
    if not any(cell.strip() for cell in cells) or all(name == cell.strip() for name, cell in row.items()):
        return None
    return row


def _parquet_rows(path: Path) -> Rows:
    """Read a Parquet file a few rows at a time, as the values that JSON would have given."""
    require_extra("train", f"{path}: Parquet", "pyarrow")
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(batch_size=32))
            float32_columns = [field.name for field in file.schema_arrow if field.type == pyarrow.float32()]
            for number, row in enumerate(rows, 1):
                for name in float32_columns:
                    # The number goes through its shortest text, or 2.1 would become 2.0999999046.
                    text = pyarrow.scalar(row[name], pyarrow.float32()).cast(pyarrow.string()).as_py()
                    row[name] = None if text is None else float(text)
                yield f"{path}, row {number}", _without_nulls(row)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: damaged Parquet ({error}); fetch or write it again") from error


def _without_nulls(value: object) -> object:
    """Drop the keys whose value is null, at any depth.

    A Parquet struct has every key that any row has, so a call would gain the arguments of all other calls.
    """
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # A map comes as a list of pairs.
        value = dict(value)
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
