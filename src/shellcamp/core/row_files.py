"""The rows of a JSON, JSONL, Parquet or CSV file, one at a time."""

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO

from shellcamp.core.errors import InputError
from shellcamp.core.extras import require_extra

MAX_LINE = 64 << 20
MAX_DOCUMENT = 512 << 20
MAX_TITLE_LINES = 20
_GAP = re.compile(r"[\s,]*")
_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"', re.I)
# A bracket alone on the first line, or a first line that an indented one continues.
_WRAPPED = re.compile(r"[\[{]([ \t]*\n|.*[,:\[{][ \t]*\n[ \t]+\S)")


@dataclass(frozen=True)
class Unreadable:
    place: str
    problem: str


class NoHeader(Exception):
    """A text file is neither JSON nor a table with the header wanted. Holds its first line."""


class Cells(dict[str, str]):
    """A row of a CSV file, where a number cannot be told from text."""

    delimiter = ","


Rows = Iterator[tuple[str, object] | Unreadable]
"""Each with its place."""


def read_rows(path: Path, is_header: Callable[[list[str]], bool] | None = None) -> Rows:
    """What the file holds decides, not its name. CSV is read only with `is_header`."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            yield from _parquet(path)
            return
        if magic.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd")):
            raise InputError(f"{path}: is compressed; unpack it")
        encoding = "utf-16" if magic.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        with path.open(encoding=encoding, errors="surrogateescape") as text:
            if is_header and not _head(text).startswith(("{", "[")):
                yield from _table(path, text, is_header)
            else:
                yield from _document(path, text) if _spans_lines(text) else _lines(path, text)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read ({getattr(error, 'strerror', error)})") from error


def _head(text: IO[str]) -> str:
    head = text.read(4096).lstrip()
    text.seek(0)
    return head


def _spans_lines(text: IO[str]) -> bool:
    """Is it indented JSON, or one array of rows?"""
    head = _head(text)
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
        elif line := line.replace("\ufeff", "", line.startswith("\ufeff")).strip().removesuffix(","):
            try:
                yield place, json.loads(line.encode(), strict=False)
            except (ValueError, RecursionError) as error:
                yield Unreadable(place, _problem(error))


def _document(path: Path, text: IO[str]) -> Rows:
    if len(whole := text.read(MAX_DOCUMENT + 1)) > MAX_DOCUMENT:
        raise InputError(f"{path}: larger than {MAX_DOCUMENT >> 20} MiB; save it with one row on each line")
    decoder, number, counted = json.JSONDecoder(strict=False), 1, 0
    end = whole.index("[") + 1 if whole[:4096].lstrip().startswith("[") and not _MESSAGES.match(whole) else 0
    while (gap := _GAP.match(whole, end)) and (start := gap.end()) < len(whole):
        number, counted = number + whole.count("\n", counted, start), start
        if whole[start] == "]" and not whole[start + 1 :].strip():
            return
        try:
            value, end = decoder.raw_decode(whole, start)
            whole[start:end].encode()
            yield f"{path}:{number}", value
        except UnicodeError as error:
            yield Unreadable(f"{path}:{number}", _problem(error))
        except (ValueError, RecursionError) as error:
            yield Unreadable(f"{path}:{number}", f"{_problem(error)}; the rest of the file is left out too")
            return


def _table(path: Path, text: IO[str], is_header: Callable[[list[str]], bool]) -> Rows:
    if not (found := _find_header(text, is_header)):
        text.seek(0)
        raise NoHeader(_head(text).partition("\n")[0][:200])
    above, delimiter, header = found
    if twice := [name for name in header if name and header.count(name) > 1]:
        yield Unreadable(f"{path}:{above}", f"two columns are named {twice[0]!r}; rename one")
        return
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path}:{above + 1}"
    try:
        for cells in reader:
            "".join(cells).encode()
            if any(cell.strip() for cell in cells[len(header) :]):
                yield Unreadable(
                    place, f"has more cells than the header; put quotes around text that holds {delimiter!r}"
                )
            elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                row = Cells(zip(header, cells + [""] * len(header), strict=False))
                row.delimiter = delimiter
                yield place, row
            place = f"{path}:{above + reader.line_num + 1}"
    except UnicodeError as error:
        yield Unreadable(place, _problem(error))
    except csv.Error as error:
        yield Unreadable(place, f"not valid CSV ({error}); close each quote, and double those inside a cell")


def _find_header(text: IO[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]] | None:
    """Its line, the delimiter and the names, with `text` left just below."""
    for number in range(1, MAX_TITLE_LINES + 2):
        line = text.readline(1 << 16).replace("\0", "\ufffd")
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(names := [cell.strip() for cell in cells]):
                return number, delimiter, names
    return None


def _problem(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "not UTF-8; save the file as UTF-8"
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
