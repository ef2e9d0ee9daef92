"""Read the rows of a file of questions, and find their columns under whatever names they have.

A column's *key* is its name in lower case and without punctuation, so `Final answer` and `final_answer` are
one column. A row's *place* is the text that names its file and line in a message. A *cell* is one value of a
row.
"""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import check_nesting
from shellcamp.core.row_files import Cells, NoHeader, Unreadable, read_rows

logger = logging.getLogger(__name__)

COLUMNS = {
    "question": ("question", "problem", "prompt", "query", "input"),
    "answer": (
        "final_answer",
        "answer",
        "true_answer",
        "ground_truth",
        "expected_answer",
        "target",
        "output",
        "correct_answer",
        "answer_key",
    ),
    "id": ("task_id", "id", "question_id", "uid"),
    "file": ("file_name", "file", "attachment", "file_path"),
    "solution": ("solution",),
}
"""The names that each column may have. Where a file has several, the first counts."""
LABELS = (
    *("level", "family", "tier", "turns", "difficulty", "category"),
    *("subject", "topic", "domain", "language", "source", "split"),
)
"""The columns that become metadata. Any other may be a note that gives the answer away."""
CONTEXT = (
    *("instruction", "instructions", "background", "context", "contexts", "passage", "paragraph"),
    *("article", "story", "document", "premise", "body", "table"),
)
"""The columns that are shown above the question, in this order."""

PlacedRow = tuple[str, dict[str, Any]]
"""A row's place, and its cells by column."""


class NotQuestions(InputError):
    """The file holds something else than questions."""


@lru_cache(4096)  # Every row has the same few names.
def column_key(name: str) -> str:
    """Return the key of a column with this name."""
    return re.sub(r"[\W_]+", "", name).lower()


KEYS = {column: list(map(column_key, names)) for column, names in COLUMNS.items()}
"""The keys that each column may have."""
_CONTENT_KEYS = {*KEYS["question"], *KEYS["answer"], *CONTEXT}
"""A table's row with none of these is a total, a line of units or a note."""
_GAIA_KEYS = {"taskid", "question", "level", "finalanswer"}


def read_raw_rows(file: Path) -> list[PlacedRow]:
    """Return the rows as the file has them. Raise InputError for the first that cannot be read."""
    rows = []
    try:
        for found in read_rows(file, lambda header: not _missing_columns(header)):
            if isinstance(found, Unreadable):
                raise InputError(f"{found.place}: {found.problem}")
            place, row = found
            if not isinstance(row, dict):
                raise NotQuestions(f'{place}: is no object; write {{"question": ..., "answer": ...}}')
            check_nesting(row, place)
            rows.append((place, row))
    except NoHeader as error:
        raise NotQuestions(
            f"{file}: starts with {str(error)!r}, and is neither JSON nor a table with a question and an "
            "answer column; name two columns `question` and `answer`"
        ) from None
    return rows


def has_gaia_columns(raw_rows: Sequence[PlacedRow]) -> bool:
    """Tell whether the file has the columns of the benchmark GAIA, whose rules then compare its answers."""
    return _GAIA_KEYS.issubset(map(column_key, _column_names(raw_rows)))


def keyed_rows(file: Path, raw_rows: Sequence[PlacedRow]) -> list[PlacedRow]:
    """Return the rows with keys in place of their columns' names, and without their empty cells."""
    if not raw_rows:
        return []
    names = _column_names(raw_rows)
    _check_columns(file, names)
    ignored = _ignored_keys(set(map(column_key, names)))
    rows = []
    for place, row in raw_rows:
        filled = {name: value for name, value in row.items() if not _is_empty(value)}
        keyed = {column_key(name): value for name, value in filled.items()}
        for name, value in filled.items():
            if column_key(name) and keyed[column_key(name)] != value:
                raise InputError(f"{place}: two columns are named like {name!r}, and differ; rename one")
        if isinstance(row, Cells) and keyed.keys().isdisjoint(_CONTENT_KEYS):
            logger.warning("%s: has neither a question nor an answer, so it is left out", place)
        else:
            rows.append((place, {key: value for key, value in keyed.items() if key not in ignored}))
    return rows


def cell_of(row: Mapping[str, Any], column: str) -> Any:
    """Return a keyed row's cell in one of the `COLUMNS`, or None if it is empty."""
    for key in KEYS[column]:
        if key in row:
            return row[key]
    return None


def _column_names(raw_rows: Sequence[PlacedRow]) -> list[str]:
    """List the names of the columns in the order in which they first appear."""
    names: dict[str, None] = {}
    for _, row in raw_rows:
        names |= dict.fromkeys(row)
    return list(names)


def _missing_columns(names: Iterable[str]) -> list[str]:
    keys = set(map(column_key, names))
    return [column for column in ("question", "answer") if keys.isdisjoint(KEYS[column])]


def _check_columns(file: Path, names: list[str]) -> None:
    """Raise an error unless the file has a column of questions and a column of answers."""
    missing = _missing_columns(names)
    if not missing:
        return
    message = (
        f"{file}: has no {missing[0]} among its columns ({', '.join(names[:20])}); "
        f"name it one of {', '.join(COLUMNS[missing[0]])}"
    )
    if "question" in map(column_key, names):  # The file is plainly meant to hold questions, so it is broken.
        raise InputError(message)
    raise NotQuestions(message)


def _ignored_keys(keys: set[str]) -> list[str]:
    """List the columns that have the name of a question or an answer, but are not read as one."""
    # An empty answer must not be filled from a later column such as `output`, which may be a model's.
    answer_keys = [key for key in KEYS["answer"] if key in keys]
    ignored = answer_keys[1:]
    if "query" in keys and not keys.isdisjoint(("question", "problem", "prompt")):
        ignored.append("query")  # Beside a question, it is often the SQL that answers it.
    return ignored


def _is_empty(value: object) -> bool:
    """Tell whether a cell is empty. pandas writes NaN for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))
