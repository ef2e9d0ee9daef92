"""Write rows to a new JSONL or Parquet file, in such a way that `datasets` loads each row as it was written.

The `datasets` library infers one type for each column. Messages and tools differ in their keys, so a naive
file would be padded with nulls or would fail to load. Each of the two writers avoids that in its own way.
"""

import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from types import NoneType
from typing import IO, Any

from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.extras import require_extra
from shellcamp.export.drafts import draft_for
from shellcamp.export.source import RolloutSource
from shellcamp.models.wire import encodable

Row = dict[str, Any]
_Position = tuple[str | None, ...]
"""The keys that lead to a value inside a row. None stands for any item of a list."""
_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json", "")
_HEAD_BYTES = 4 << 20
"""Rows are written in their own order until a JSONL file has this size.

After that, a row of a new shape is put before the other later rows, since `datasets` infers the types from a
file's first 10 MiB.
"""
_PARQUET_ROW_GROUP = 128
_NUMBERS = {int, float}


def write_rows(rows: Iterator[Row], out: Path, source: RolloutSource, *, allow_parquet: bool = True) -> int:
    """Write the rows in the format that the suffix of `out` names, and return their number.

    Nothing is overwritten: a file that exists must be empty, or the same as the new one.

    `source` holds the rollouts that the rows come from. It serves to refuse an `out` among their own files,
    and to say why they were all dropped if there is no row.
    """
    _check_destination(out, source, allow_parquet)
    first = next(rows, None)
    if first is None:
        raise source.nothing_to_export()
    clean = map(_encodable, chain([first], rows))
    write = _write_parquet if out.suffix.lower() == ".parquet" else _write_jsonl
    target = out.resolve()
    with draft_for(target) as folder:
        draft = folder / "rows"
        with draft.open("wb") as file:
            count = write(clean, file)
            file.flush()
            os.fsync(file.fileno())
        if not target.exists() or (target.is_file() and target.stat().st_size == 0):
            draft.replace(target)
        elif not (target.is_file() and filecmp.cmp(draft, target, shallow=False)):
            raise InputError(f"--out {out}: exists, and differs from this export; move it, or pick another")
    return count


def _encodable(value: Any) -> Any:
    """Replace any half of a surrogate pair in all strings of a JSON value."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, dict):
        return {encodable(key): _encodable(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(value) if _NUMBERS.issuperset(map(type, value)) else list(map(_encodable, value))
    return value


def _check_destination(out: Path, source: RolloutSource, allow_parquet: bool) -> None:
    if out.is_dir():
        raise InputError(f"--out {out}: is a folder; name a file, such as {out / 'data.jsonl'}")
    suffixes = (*_JSONL_SUFFIXES, ".parquet") if allow_parquet else _JSONL_SUFFIXES
    if out.suffix.lower() not in suffixes:
        choices = ".jsonl or .parquet" if allow_parquet else ".jsonl"
        raise InputError(f"--out {out}: end the name in {choices}")
    if any(out.resolve().is_relative_to((folder / "rollouts").resolve()) for folder in source.folders):
        raise InputError(f"--out {out}: the rollouts themselves are kept there; pick another place")


def _write_jsonl(rows: Iterable[Row], file: IO[bytes]) -> int:
    """Write a line for each row. A late row of a new shape moves to the head, where `datasets` sees it."""
    shapes: dict[_Position, set[object]] = {}
    count = 0
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as tail:
        for row in rows:
            count += 1
            line = json.dumps(row).encode() + b"\n"
            if _note_shapes(row, (), shapes) or file.tell() < _HEAD_BYTES:
                file.write(line)
            else:
                tail.write(line)
        tail.seek(0)
        shutil.copyfileobj(tail, file)
    return count


def _note_shapes(value: object, position: _Position, shapes: dict[_Position, set[object]]) -> bool:
    """Add the shapes of a value and of its parts to `shapes`, and tell whether any of them was new.

    The shape of a dictionary is its set of keys, and the shape of any other value is its type.
    """
    seen = shapes.setdefault(position, set())
    if len(seen - {NoneType}) > 1:
        return False  # After two shapes at one position, `datasets` keeps whatever stands there as JSON.
    shape = frozenset(value) if isinstance(value, dict) else type(value)
    is_new = shape not in seen
    seen.add(shape)
    if isinstance(value, dict):
        for key, part in value.items():
            is_new |= _note_shapes(part, (*position, key), shapes)
    # A list of numbers, such as token ids, is long and uniform, so it is skipped.
    elif isinstance(value, list) and value and type(value[0]) not in _NUMBERS:
        for item in value:
            is_new |= _note_shapes(item, (*position, None), shapes)
    return is_new


def _write_parquet(rows: Iterator[Row], file: IO[bytes]) -> int:
    """Write each message and tool as a JSON value, since a struct would gain the keys of all the others."""
    require_extra("train", "Parquet, unlike .jsonl,", "pyarrow")
    import pyarrow
    from pyarrow import parquet

    if not hasattr(pyarrow, "json_"):
        raise ShellcampError("Parquet needs pyarrow 19 or later; upgrade it, or end --out in .jsonl")
    first = next(rows)

    def schema_with(item_type: Any) -> Any:
        types = {
            list: pyarrow.list_(item_type),
            str: pyarrow.string(),
            int: pyarrow.int64(),
            float: pyarrow.float64(),
        }
        return pyarrow.schema({name: types[type(value)] for name, value in first.items()})

    # A table is built with the items as strings, and is then cast to the JSON type.
    text_schema = schema_with(pyarrow.string())
    json_schema = schema_with(pyarrow.json_())
    encoded = map(_with_items_as_json, chain([first], rows))
    count = 0
    with parquet.ParquetWriter(file, json_schema) as writer:
        while batch := list(islice(encoded, _PARQUET_ROW_GROUP)):
            writer.write_table(pyarrow.Table.from_pylist(batch, text_schema).cast(json_schema))
            count += len(batch)
    return count


def _with_items_as_json(row: Row) -> Row:
    """Turn the items of each list in a row into JSON text."""
    return {
        name: [json.dumps(item) for item in value] if isinstance(value, list) else value
        for name, value in row.items()
    }
