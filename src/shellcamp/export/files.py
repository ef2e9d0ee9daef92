"""Write rows to a new JSONL or Parquet file, so that `datasets` loads each as it was written."""

import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.extras import require_extra
from shellcamp.export.drafts import draft_for
from shellcamp.export.source import Source
from shellcamp.models.wire import encodable

Row = dict[str, Any]
_LINES = (".jsonl", ".ndjson", ".json", "")
_HEAD_BYTES = 4 << 20
"""`datasets` fixes the types of a JSONL file's columns by its first 10 MiB."""
_ROW_GROUP = 128


def write_rows(rows: Iterator[Row], out: Path, source: Source, *, parquet: bool = True) -> int:
    """How many there were. A file that is in the way must be empty, or the very same."""
    endings = (*_LINES, ".parquet") if parquet else _LINES
    if out.is_dir():
        raise InputError(f"--out {out}: is a folder; name a file, such as {out / 'data.jsonl'}")
    if out.suffix.lower() not in endings:
        raise InputError(f"--out {out}: end the name in .jsonl{' or .parquet' * parquet}")
    if any(out.resolve().is_relative_to((folder / "rollouts").resolve()) for folder in source.folders):
        raise InputError(f"--out {out}: the rollouts themselves are kept there; pick another place")
    if (first := next(rows, None)) is None:
        raise source.nothing()
    clean = (json.loads(encodable(json.dumps(row, ensure_ascii=False))) for row in chain([first], rows))
    target = out.resolve()
    with draft_for(target) as folder:
        with (draft := folder / "rows").open("wb") as file:
            count = (_write_parquet if out.suffix.lower() == ".parquet" else _lines)(clean, file)
            file.flush()
            os.fsync(file.fileno())
        if not target.exists() or (target.is_file() and not target.stat().st_size):
            draft.replace(target)
        elif not (target.is_file() and filecmp.cmp(draft, target, shallow=False)):
            raise InputError(f"--out {out}: exists, and differs from this export; move it, or pick another")
    return count


def _lines(rows: Iterable[Row], file: IO[bytes]) -> int:
    """A late row of a new shape moves up to the head, or `datasets` would pad it with nulls or fail."""
    shapes: dict[tuple[str | None, ...], set[object]] = {}
    count = 0
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as tail:
        for row in rows:
            count += 1
            leads = _adds_a_shape(row, (), shapes) or file.tell() < _HEAD_BYTES
            (file if leads else tail).write(json.dumps(row).encode() + b"\n")
        tail.seek(0)
        shutil.copyfileobj(tail, file)
    return count


def _adds_a_shape(
    value: object, path: tuple[str | None, ...], shapes: dict[tuple[str | None, ...], set[object]]
) -> bool:
    """Two shapes in one place are enough: `datasets` then keeps whatever stands there as JSON."""
    seen = shapes.setdefault(path, set())
    if len(seen - {type(None)}) > 1:
        return False
    new = (shape := frozenset(value) if isinstance(value, dict) else type(value)) not in seen
    seen.add(shape)
    parts: Iterable[tuple[str | None, object]] = value.items() if isinstance(value, dict) else ()
    if isinstance(value, list) and not (value and type(value[0]) in (int, float)):  # Token ids are many.
        parts = ((None, each) for each in value)
    for key, each in parts:
        new |= _adds_a_shape(each, (*path, key), shapes)
    return new


def _write_parquet(rows: Iterator[Row], file: IO[bytes]) -> int:
    """Each message and tool is a JSON value, since a struct would gain the keys of all the others."""
    require_extra("train", "Parquet, unlike .jsonl,", "pyarrow")
    import pyarrow
    from pyarrow import parquet

    if not hasattr(pyarrow, "json_"):
        raise ShellcampError("Parquet needs pyarrow 19 or later; upgrade it, or end --out in .jsonl")
    first, count = next(rows), 0
    types = {
        list: pyarrow.list_(pyarrow.json_()),
        str: pyarrow.string(),
        int: pyarrow.int64(),
        float: pyarrow.float64(),
    }
    schema = pyarrow.schema({name: types[type(value)] for name, value in first.items()})
    texts = (
        {name: list(map(json.dumps, each)) if isinstance(each, list) else each for name, each in row.items()}
        for row in chain([first], rows)
    )
    plain = pyarrow.schema(
        {f.name: pyarrow.list_(pyarrow.string()) if f.type.num_fields else f.type for f in schema}
    )
    with parquet.ParquetWriter(file, schema) as writer:
        while some := list(islice(texts, _ROW_GROUP)):
            writer.write_table(pyarrow.Table.from_pylist(some, plain).cast(schema))
            count += len(some)
    return count
