"""Read a file of questions and answers: GAIA's, or plain JSONL, Parquet, CSV or a workbook."""

import ast
import hashlib
import json
import logging
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import check_nesting, hash_file
from shellcamp.core.row_files import Cells, NoHeader, Unreadable, cell_text, read_rows
from shellcamp.core.task import PYTHON_IMAGE, SESSION_CONTAINER, Question, Task
from shellcamp.core.workbooks import FaultyCell
from shellcamp.environments.question.choices import (
    Choices,
    are_offered,
    choices_of,
    loose_choices,
    readings_of,
    shown,
    true_letter,
)
from shellcamp.environments.question.files import attachment
from shellcamp.environments.question.gaia_matching import as_number, is_gradable
from shellcamp.environments.question.matching import DECIMAL_COMMA, THOUSANDS, with_decimal_point
from shellcamp.environments.question.rows import NotQuestions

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
_GAIA = {"taskid", "question", "level", "finalanswer"}
"""A file that has all these columns is GAIA's, or is made like it."""
_WORKED = re.compile(r".*\n####[ \t]*([^\n]+)", re.S)
_DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3}){1,2}")
_DECIMAL_POINT = re.compile(r"[-+]?[\d,]*\.\d+")


@dataclass(frozen=True)
class _Layout:
    """What only the whole file shows about how to read one of its rows."""

    is_gaia: bool
    decimal_mark: str | None
    """A comma or a point. It is None if the file could have either."""
    readings: Sequence[str]
    """How answers name their choices."""


def read_questions(file: Path) -> list[Task]:
    """Raises InputError for a broken file. A question that cannot be asked or graded gets a `refusal`."""
    file = file.parent.resolve() / file.name  # The file itself may be a link into a cache.
    tasks: dict[str, tuple[str, Task]] = {}
    hash_of = cache(hash_file)
    found = list(_read(file))
    rows = list(_keyed(file, found))
    layout = _layout(file, found, [row for _, row in rows])
    solutions = [str(row["solution"]) for _, row in rows if row.get("solution")]
    # In many data sets it is a worked solution in words, which SFT would run and the audit would fail.
    if not (any("final_answer" in text for text in solutions) or all(map(_is_python, solutions))):
        logger.warning("%s: its solutions are left out, since they are not Python", file)
        rows = [(place, row | {"solution": None}) for place, row in rows]
    for place, row in rows:
        task = _task(file, place, row, layout, hash_of)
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
    return [task for _, task in tasks.values()]


def as_row(task: Task, file_name: str) -> dict[str, Any]:
    """Write a question as a row that reads as the same task, given its attachment's new path."""
    assert task.question
    question = task.question
    text = task.instruction.removesuffix(_attached(question.file))
    row = task.metadata | {
        "task_id": task.name,
        "question": text.removesuffix(shown(question.choices, question.answer)),
        "file_name": file_name,
        "solution": question.solution,
    }
    if question.matching == "gaia":
        return {"level": ""} | row | {"final_answer": question.answer}
    return row | {"answer": question.answer} | ({"choices": question.choices} if question.choices else {})


def _is_python(text: str) -> bool:
    faults = SyntaxError, ValueError, RecursionError, MemoryError
    with warnings.catch_warnings(action="ignore"), suppress(*faults):
        return bool(ast.parse(text))
    return False


def _key(column: str) -> str:
    return re.sub(r"[\W_]+", "", column).lower()


_KEYS = {column: [_key(name) for name in names] for column, names in COLUMNS.items()}
_CONTENT_KEYS = {*_KEYS["question"], *_KEYS["answer"], *CONTEXT}
"""A table's row with none of these is a total, a line of units or a note."""


def _lacking(names: Iterable[str]) -> list[str]:
    keys = set(map(_key, names))
    return [column for column in ("question", "answer") if keys.isdisjoint(_KEYS[column])]


def _read(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Give each row with its place, or raise InputError for the first that cannot be read."""
    try:
        for found in read_rows(file, lambda header: not _lacking(header)):
            if isinstance(found, Unreadable):
                raise InputError(f"{found.place}: {found.problem}")
            place, row = found
            if not isinstance(row, dict):
                raise NotQuestions(f'{place}: is no object; write {{"question": ..., "answer": ...}}')
            check_nesting(row, place)
            yield place, row
    except NoHeader as error:
        raise NotQuestions(
            f"{file}: starts with {str(error)!r}, and is neither JSON nor a table with a question and an "
            "answer column; name two columns `question` and `answer`"
        ) from None


def _keyed(file: Path, rows: Sequence[tuple[str, dict[str, Any]]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Give the rows with their columns' names in one spelling, and without empty cells."""
    names = dict.fromkeys(name for _, row in rows for name in row)
    if rows and (lacking := _lacking(names)):
        raise (InputError if lacking == ["answer"] and "question" in map(_key, names) else NotQuestions)(
            f"{file}: has no {lacking[0]} among its columns ({', '.join(list(names)[:20])}); "
            f"name it one of {', '.join(COLUMNS[lacking[0]])}"
        )
    # An empty answer must not be filled from a column such as `output`, which may be a model's.
    keys = set(map(_key, names))
    passed_over = [key for key in _KEYS["answer"] if key in keys][1:]
    if "query" in keys and not keys.isdisjoint(("question", "problem", "prompt")):
        passed_over.append("query")  # Beside a question, it is often the SQL that answers it.
    for place, row in rows:
        keyed = {_key(name): value for name, value in row.items() if not _is_empty(value)}
        for name, value in row.items():
            if _key(name) and not _is_empty(value) and keyed[_key(name)] != value:
                raise InputError(f"{place}: two columns are named like {name!r}, and differ; rename one")
        if isinstance(row, Cells) and keyed.keys().isdisjoint(_CONTENT_KEYS):
            logger.warning("%s: has neither a question nor an answer, so it is left out", place)
        else:
            yield place, {key: value for key, value in keyed.items() if key not in passed_over}


def _layout(
    file: Path, found: Sequence[tuple[str, dict[str, Any]]], rows: Sequence[dict[str, Any]]
) -> _Layout:
    """`found` has the rows as the file does, and `rows` has them from `_keyed`."""
    answers = [cell_text(_pick(row, "answer")) for row in rows]
    is_gaia = {_key(name) for _, row in found for name in row} >= _GAIA
    # Spreadsheets choose another delimiter where the comma is the decimal mark.
    other_delimiter = any(isinstance(row, Cells) and row.delimiter != "," for _, row in found)
    return _Layout(
        is_gaia=is_gaia,
        decimal_mark=_decimal_mark(answers) if other_delimiter else ".",
        readings=readings_of(file, list(zip(map(choices_of, rows, answers), answers, strict=True))),
    )


def _decimal_mark(answers: Sequence[str]) -> str | None:
    """Go by the numbers that can be read in one way only, which `1,200` and `1.200` cannot."""
    if any(_DECIMAL_POINT.fullmatch(text) and not _DOTTED_THOUSANDS.fullmatch(text) for text in answers):
        return "."
    if any(DECIMAL_COMMA.fullmatch(text) and not THOUSANDS.fullmatch(text) for text in answers):
        return ","
    return None


def _is_empty(value: object) -> bool:
    """pandas writes NaN for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _pick(row: Mapping[str, Any], column: str) -> Any:
    return next((row[key] for key in _KEYS[column] if key in row), None)


def _label(value: object) -> str | int:
    number = as_number(text := cell_text(value))
    return int(number) if number is not None and number.is_integer() and abs(number) < 1e9 else text


def _shown_text(value: object) -> str:
    """Write a cell for the agent. A list of texts becomes paragraphs, and other structures JSON."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n\n".join(value)
    elif isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return cell_text(value)


def _asked(row: Mapping[str, Any]) -> str:
    """Join the context and the question columns. A column that another one quotes is not said twice."""
    asks = [cell_text(row[key]) for key in _KEYS["question"] if not isinstance(row.get(key, []), list | dict)]
    if not asks and "instruction" not in row:
        return ""
    texts = dict.fromkeys([*(_shown_text(row.get(key)) for key in CONTEXT), *asks])
    parts = [text for text in texts if not any(text != ask and _quotes(ask, text) for ask in asks)]
    loose = _shown_text(loose_choices(row))
    return "\n\n".join(filter(None, [*parts, loose and f"Choices: {loose}"]))


def _quotes(whole: str, part: str) -> bool:
    """A short input, such as a number, may occur in the question by chance."""
    return part in whole and " " in part


def _attached(file: Path | None) -> str:
    return f"\n\nAttached file: {file.name}" if file else ""


def _task(
    file: Path, place: str, row: Mapping[str, Any], layout: _Layout, hash_of: Callable[[Path], str]
) -> Task:
    text, attached = _asked(row), cell_text(_pick(row, "file"))
    written = cell_text(_pick(row, "answer"))
    if not are_offered(choices := choices_of(row, written), written, layout.readings):
        choices = Choices({})
    # Rows may ask the same of different choices.
    name = cell_text(_pick(row, "id")) or f"q-{_digest(text, attached, *choices.by_label.values())[:12]}"
    labels = {key: row[key] for key in LABELS if isinstance(row.get(key), str | int | float)}
    metadata = {key: _label(value) for key, value in labels.items() if not isinstance(value, FaultyCell)}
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
        _check_question(row, text, [written, *choices.by_label.values()])
        path = attachment(file, attached) if attached else None
        answer = _answer(row, layout)
        if choices.by_label:
            answer = true_letter(choices, answer, layout.readings) or answer
        question = Question(
            answer=answer,
            choices=choices.by_letter,
            matching="gaia" if layout.is_gaia and not choices.by_label else "careful",
            file=path,
            solution=_cells(_pick(row, "solution")),
        )
        contents = hash_of(path) if path else ""
    except (InputError, OSError) as error:
        return task.model_copy(update={"refusal": f"{place}: {name}: {error}"})
    text += shown(question.choices, answer) + _attached(path)
    number = as_number(question.answer)  # 42, 42.0 and 4.2e1 are one answer, as are TRUE and true.
    digest = _digest(text, question.answer.lower() if number is None else number, contents, question.solution)
    return task.model_copy(update={"instruction": text, "question": question, "digest": digest})


def _check_question(row: Mapping[str, Any], text: str, answers: Sequence[str]) -> None:
    for cell in row.values():
        if isinstance(cell, FaultyCell) and (cell in text or cell in answers):
            raise InputError(cell)
    if not text or isinstance(_pick(row, "question"), list | dict):
        raise InputError("the question is empty, or is not text; write it as one string")
    if "image" in row and _pick(row, "file") is None:
        raise InputError("it has an image, which the agent would not see; name it in the column `file`")


def _answer(row: Mapping[str, Any], layout: _Layout) -> str:
    value = _pick(row, "answer")
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise InputError('the answer has several values; give one, and write a list as one text: "a, b"')
    if not (answer := unicodedata.normalize("NFC", cell_text(value))):
        raise InputError("has no answer; add it, or remove the row")
    if worked := _WORKED.fullmatch(answer):  # GSM8K's layout: the working, then a line "#### 1,200".
        answer = worked[1].replace(",", "") if THOUSANDS.fullmatch(worked[1]) else worked[1]
    if answer == "?":
        raise InputError("the answer is hidden ('?'), as in GAIA's test split; use the validation split")
    if layout.is_gaia and not is_gradable(answer):
        raise InputError(f"the answer {answer[:40]!r} reads as a number that is not finite; reword it")
    if layout.decimal_mark == "," and (
        DECIMAL_COMMA.fullmatch(answer) or _DOTTED_THOUSANDS.fullmatch(answer)
    ):
        return with_decimal_point(answer)
    if layout.decimal_mark is None and DECIMAL_COMMA.fullmatch(answer):
        raise InputError(
            f"the comma in the answer {answer!r} may mark decimals or thousands; "
            "write it with a decimal point, or without the comma"
        )
    return answer


def _cells(solution: object) -> tuple[str, ...]:
    with suppress(ValueError, RecursionError):  # As CSV holds a list.
        if isinstance(solution, str) and solution.lstrip().startswith('["'):
            solution = json.loads(solution)
    cells = [] if solution is None else solution if isinstance(solution, list) else [solution]
    if any(isinstance(cell, list | dict) for cell in cells):
        raise InputError("the solution is neither Python text nor a list of such; mend or remove it")
    return tuple(filter(None, map(cell_text, cells)))


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
