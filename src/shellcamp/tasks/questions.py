"""Read a file of questions and answers: GAIA's, or plain JSONL, Parquet or CSV."""

import ast
import hashlib
import json
import logging
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import hash_file
from shellcamp.core.row_files import Cells, NoHeader, Unreadable, read_rows
from shellcamp.core.task import PYTHON_IMAGE, SESSION_CONTAINER, Question, Task
from shellcamp.tasks.question_files import attachment
from shellcamp.tasks.question_matching import as_number, is_gradable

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
_UNSEEN = ("instruction", "context", "passage", "choices", "options", *COLUMNS["question"])
"""Columns that a question may not make sense without."""
_WORKED = re.compile(r".*\n####[ \t]*([^\n]+)", re.S)
_THOUSANDS = r"[-+]?\d{1,3}(,\d{3})+(\.\d+)?"
_COMMA_NUMBER = re.compile(rf"[-+]?\d[\d.]*,\d+|{_THOUSANDS}")


class NotQuestions(InputError):
    """The file is about something else."""


def read_questions(file: Path) -> list[Task]:
    """Raises InputError for a broken file. A question that cannot be asked or graded gets a `refusal`."""
    file = file.parent.resolve() / file.name  # The file itself may be a link into a cache.
    tasks: dict[str, tuple[str, Task]] = {}
    hash_of = cache(hash_file)
    rows = list(_rows(file))
    solutions = [str(row["solution"]) for _, row in rows if row.get("solution")]
    # In many data sets it is a worked solution in words, which SFT would run and the audit would fail.
    if not (any("final_answer" in text for text in solutions) or all(map(_is_python, solutions))):
        logger.warning("%s: its solutions are left out, since they are not Python", file)
        rows = [(place, row | {"solution": None}) for place, row in rows]
    for place, row in rows:
        task = _task(file, place, row, hash_of)
        first, twin = tasks.setdefault(task.name, (place, task))
        if twin.digest != task.digest:
            what = f"the id {task.name!r}" if _pick(row, "id") is not None else "the question"
            raise InputError(f"{place}: {what} is also at {first}; give each row an id of its own")
        if twin is not task and task.refusal:  # It counts as an error, like the first.
            tasks[place] = place, task.model_copy(update={"name": f"{task.name}-{len(tasks) + 1}"})
        elif twin is not task:
            logger.warning("%s: repeats %s, so it is left out", place, first)
    if not tasks:
        raise NotQuestions(f"{file}: holds no questions; add rows with a question and an answer")
    answers = [(place, task.question.answer) for place, task in tasks.values() if task.question]
    if grouped := [each for each in answers if _COMMA_NUMBER.fullmatch(each[1])]:
        message = "%s: the answer %r is graded as a list (%d such here); write a number without commas"
        logger.warning(message, *grouped[0], len(grouped))
    return [task for _, task in tasks.values()]


def _is_python(text: str) -> bool:
    faults = SyntaxError, ValueError, RecursionError, MemoryError
    with warnings.catch_warnings(action="ignore"), suppress(*faults):
        return bool(ast.parse(text))
    return False


def _key(column: str) -> str:
    return re.sub(r"[\W_]+", "", column).lower()


_KEYS = {column: [_key(name) for name in names] for column, names in COLUMNS.items()}


def _lacking(names: Iterable[str]) -> list[str]:
    keys = set(map(_key, names))
    return [column for column in ("question", "answer") if keys.isdisjoint(_KEYS[column])]


def _rows(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """With the columns' names in one spelling."""
    rows, names = [], dict[str, None]()
    try:
        for found in read_rows(file, lambda header: not _lacking(header)):
            if isinstance(found, Unreadable):
                raise InputError(f"{found.place}: {found.problem}")
            place, row = found
            if not isinstance(row, dict):
                raise NotQuestions(f'{place}: is no object; write {{"question": ..., "answer": ...}}')
            rows.append((place, row))
            names |= dict.fromkeys(row)
    except NoHeader as error:
        raise NotQuestions(
            f"{file}: starts with {str(error)!r}, and is neither JSON nor CSV with a question and an answer "
            "column; name two columns `question` and `answer`"
        ) from None
    if rows and (lacking := _lacking(names)):
        raise (InputError if lacking == ["answer"] and "question" in map(_key, names) else NotQuestions)(
            f"{file}: has no {lacking[0]} among its columns ({', '.join(list(names)[:20])}); "
            f"name it one of {', '.join(COLUMNS[lacking[0]])}"
        )
    # An empty answer must not be filled from a column such as `output`, which may be a model's.
    keys = set(map(_key, names))
    asks, *passed_over = [key for key in _KEYS["question"] if key in keys] or [""]
    passed_over += [key for key in _KEYS["answer"] if key in keys][1:]
    filled = {_key(name): name for _, row in rows for name, value in row.items() if not _is_empty(value)}
    if unseen := [filled[key] for key in _UNSEEN if key in filled and key != asks]:
        message = "%s: the agent is shown only the column %r; copy into it what it needs of %s"
        logger.warning(message, file, asks, ", ".join(map(repr, unseen)))
    for place, row in rows:
        keyed = {_key(name): value for name, value in row.items() if not _is_empty(value)}
        for name, value in row.items():
            if _key(name) and not _is_empty(value) and keyed[_key(name)] != value:
                raise InputError(f"{place}: two columns are named like {name!r}, and differ; rename one")
        keyed = {key: value for key, value in keyed.items() if key not in passed_over}
        # Spreadsheets choose another delimiter where the comma is the decimal mark.
        yield place, keyed | {"_decimal_comma": isinstance(row, Cells) and row.delimiter != ","}


def _is_empty(value: object) -> bool:
    """pandas writes NaN for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _pick(row: Mapping[str, Any], column: str) -> Any:
    return next((row[key] for key in _KEYS[column] if key in row), None)


def _text(value: object) -> str:
    """The same for a value from JSON, from Parquet and from CSV."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    text = "" if value is None else str(value).encode(errors="replace").decode()
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0").strip()


def _label(value: object) -> str | int:
    number = as_number(text := _text(value))
    return int(number) if number is not None and number.is_integer() and abs(number) < 1e9 else text


def _task(file: Path, place: str, row: Mapping[str, Any], hash_of: Callable[[Path], str]) -> Task:
    text, attached = _text(_pick(row, "question")), _text(_pick(row, "file"))
    name = _text(_pick(row, "id")) or f"q-{_digest(text, attached)[:12]}"
    metadata = {key: _label(row[key]) for key in LABELS if isinstance(row.get(key), str | int | float)}
    task = Task(
        name=name,
        family=str(metadata.get("family", name)),
        digest="",
        instruction=text,
        path=file,
        kind="question",
        limits=SESSION_CONTAINER.limits,
        image=PYTHON_IMAGE,
        workdir="/work",
        metadata=metadata,
        container=SESSION_CONTAINER,
    )
    try:
        if not text or isinstance(_pick(row, "question"), list | dict):
            raise InputError("the question is empty, or is not text; write it as one string")
        path = attachment(file, attached) if attached else None
        question = Question(answer=_answer(row), file=path, solution=_cells(_pick(row, "solution")))
        contents = hash_of(path) if path else ""
    except (InputError, OSError) as error:
        return task.model_copy(update={"refusal": f"{place}: {name}: {error}"})
    text += f"\n\nAttached file: {path.name}" if path else ""
    number = as_number(question.answer)  # 42, 42.0 and 4.2e1 are one answer, as are TRUE and true.
    digest = _digest(text, question.answer.lower() if number is None else number, contents, question.solution)
    return task.model_copy(update={"instruction": text, "question": question, "digest": digest})


def _answer(row: Mapping[str, Any]) -> str:
    value = _pick(row, "answer")
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise InputError('the answer has several values; give one, and write a list as one text: "a, b"')
    if not (answer := unicodedata.normalize("NFC", _text(value))):
        raise InputError("has no answer; add it, or remove the row")
    if worked := _WORKED.fullmatch(answer):  # GSM8K's layout: the working, then a line "#### 1,200".
        answer = worked[1].replace(",", "") if re.fullmatch(_THOUSANDS, worked[1]) else worked[1]
    if answer == "?":
        raise InputError("the answer is hidden ('?'), as in GAIA's test split; use the validation split")
    if not is_gradable(answer):
        raise InputError(f"the answer {answer[:40]!r} reads as a number that is not finite; reword it")
    if row["_decimal_comma"] and _COMMA_NUMBER.fullmatch(answer):
        raise InputError(
            f"the answer {answer!r} may be a number with a comma in it, or a list; "
            "write a number as 1234.5, and a list with a space after each comma"
        )
    return answer


def _cells(solution: object) -> tuple[str, ...]:
    with suppress(ValueError, RecursionError):  # As CSV holds a list.
        if isinstance(solution, str) and solution.lstrip().startswith('["'):
            solution = json.loads(solution)
    cells = [] if solution is None else solution if isinstance(solution, list) else [solution]
    if any(isinstance(cell, list | dict) for cell in cells):
        raise InputError("the solution is neither Python text nor a list of such; mend or remove it")
    return tuple(filter(None, map(_text, cells)))


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
