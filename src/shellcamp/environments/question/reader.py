"""Make a task of each row in a file of questions: GAIA's, or plain JSONL, Parquet, CSV or a workbook.

GAIA is a benchmark of questions, with its own rules for comparing answers. A *cell* is one value of a row,
except in a solution, where it is a block of Python. A row's *place* names its file and line in messages.

Some things show only in the file as a whole, such as its decimal mark and how its answers name their choices.
Those are found first, and then each row is read with them.
"""

import ast
import hashlib
import json
import logging
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import hash_file
from shellcamp.core.row_files import Cells, cell_text
from shellcamp.core.task import PYTHON_IMAGE, SESSION_CONTAINER, Question, Task
from shellcamp.core.workbooks import FaultyCell
from shellcamp.environments.question.choices import (
    Choices,
    are_offered,
    choices_of,
    choices_text,
    loose_choices,
    readings_of,
    true_letter,
)
from shellcamp.environments.question.files import attachment
from shellcamp.environments.question.gaia_matching import as_number, is_gradable
from shellcamp.environments.question.matching import DECIMAL_COMMA, THOUSANDS, with_decimal_point
from shellcamp.environments.question.rows import (
    CONTEXT,
    KEYS,
    LABELS,
    NotQuestions,
    PlacedRow,
    cell_of,
    has_gaia_columns,
    keyed_rows,
    read_raw_rows,
)

logger = logging.getLogger(__name__)

_WORKED_ANSWER = re.compile(r".*\n####[ \t]*([^\n]+)", re.S)
"""Matches an answer as the maths data set GSM8K writes it: the working, and then a line like `#### 1,200`."""
_DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3}){1,2}")
_DECIMAL_POINT = re.compile(r"[-+]?[\d,]*\.\d+")


@dataclass(frozen=True)
class _FileConventions:
    """What only the whole file shows about how to read one of its rows."""

    is_gaia: bool
    decimal_mark: str | None
    """A comma or a point. It is None if the file could have either."""
    readings: Sequence[str]
    """How answers name their choices, such as `["label"]` or `["from 0"]`. See `choices.py`."""


def read_questions(file: Path) -> list[Task]:
    """Read a file's questions, or raise InputError if the file is broken.

    A question that cannot be asked or graded gets a `refusal`. A row that repeats another is left out.
    """
    file = file.parent.resolve() / file.name  # The file itself may be a link into a cache.
    raw_rows = read_raw_rows(file)
    rows = keyed_rows(file, raw_rows)
    conventions = _find_conventions(file, raw_rows, [row for _, row in rows])
    hash_of = cache(hash_file)
    tasks: list[Task] = []
    first_by_name: dict[str, tuple[str, Task]] = {}
    for place, row in _without_prose_solutions(file, rows):
        task = _make_task(file, place, row, conventions, hash_of)
        if task.name not in first_by_name:
            first_by_name[task.name] = place, task
            tasks.append(task)
            continue
        first_place, first_task = first_by_name[task.name]
        if first_task.digest != task.digest:
            what = f"the id {task.name!r}" if cell_of(row, "id") is not None else "the question"
            raise InputError(f"{place}: {what} is also at {first_place}; give each row an id of its own")
        if task.refusal:  # It counts as an error, like the first, so it needs a name of its own.
            tasks.append(task.model_copy(update={"name": f"{task.name}-{len(tasks) + 1}"}))
        else:
            logger.warning("%s: repeats %s, so it is left out", place, first_place)
    if not tasks:
        raise NotQuestions(f"{file}: holds no questions; add rows with a question and an answer")
    return tasks


def as_row(task: Task, file_name: str) -> dict[str, Any]:
    """Write a question as a row that reads as the same task, given its attachment's new path."""
    assert task.question
    question = task.question
    text = task.instruction.removesuffix(_attachment_text(question.file))
    row = task.metadata | {
        "task_id": task.name,
        "question": text.removesuffix(choices_text(question.choices, question.answer)),
        "file_name": file_name,
        "solution": question.solution,
    }
    if question.matching == "gaia":  # GAIA's columns make the copy keep GAIA's rules.
        return {"level": ""} | row | {"final_answer": question.answer}
    row["answer"] = question.answer
    if question.choices:
        row["choices"] = question.choices
    return row


def _without_prose_solutions(file: Path, rows: list[PlacedRow]) -> list[PlacedRow]:
    """Drop the column `solution` unless it holds Python.

    In many data sets it is a worked solution in words. SFT would try to run that as code, and an audit would
    report the task's solution as failing.
    """
    texts = [str(part) for _, row in rows for part in _solution_parts(row.get("solution")) if part]
    if any("final_answer" in text for text in texts) or all(map(_is_python, texts)):
        return rows
    logger.warning("%s: its solutions are left out, since they are not Python", file)
    return [(place, row | {"solution": None}) for place, row in rows]


def _is_python(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _find_conventions(
    file: Path, raw_rows: Sequence[PlacedRow], rows: Sequence[dict[str, Any]]
) -> _FileConventions:
    answers = [cell_text(cell_of(row, "answer")) for row in rows]
    choices_and_answers = [
        (choices_of(row, answer), answer) for row, answer in zip(rows, answers, strict=True)
    ]
    # Spreadsheets choose another delimiter where the comma is the decimal mark.
    has_other_delimiter = any(isinstance(row, Cells) and row.delimiter != "," for _, row in raw_rows)
    return _FileConventions(
        is_gaia=has_gaia_columns(raw_rows),
        decimal_mark=_decimal_mark(answers) if has_other_delimiter else ".",
        readings=readings_of(file, choices_and_answers),
    )


def _decimal_mark(answers: Sequence[str]) -> str | None:
    """Find the decimal mark from the numbers that can be read in one way only, unlike `1,200` or `1.200`."""
    if any(_DECIMAL_POINT.fullmatch(text) and not _DOTTED_THOUSANDS.fullmatch(text) for text in answers):
        return "."
    if any(DECIMAL_COMMA.fullmatch(text) and not THOUSANDS.fullmatch(text) for text in answers):
        return ","
    return None


def _make_task(
    file: Path,
    place: str,
    row: Mapping[str, Any],
    conventions: _FileConventions,
    hash_of: Callable[[Path], str],
) -> Task:
    """Make the task for one keyed row. It has a `refusal` if the row cannot be asked or graded.

    `hash_of` returns a file's hash and remembers it, since many rows may have the same attachment.
    """
    text = _question_text(row)
    attachment_name = cell_text(cell_of(row, "file"))
    written_answer = cell_text(cell_of(row, "answer"))
    choices = choices_of(row, written_answer)
    if not are_offered(choices, written_answer, conventions.readings):
        choices = Choices({})
    name = cell_text(cell_of(row, "id"))
    if not name:  # The choices count too, since rows may ask the same question about different choices.
        name = "q-" + _digest(text, attachment_name, *choices.by_label.values())[:12]
    metadata = _metadata(row)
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
        _check_question(row, text, [written_answer, *choices.by_label.values()])
        path = attachment(file, attachment_name) if attachment_name else None
        answer = _true_answer(row, conventions)
        if choices.by_label:
            answer = true_letter(choices, answer, conventions.readings) or answer
        question = Question(
            answer=answer,
            choices=choices.by_letter,
            matching="gaia" if conventions.is_gaia and not choices.by_label else "careful",
            file=path,
            solution=_solution_cells(cell_of(row, "solution")),
        )
        attachment_hash = hash_of(path) if path else ""
    except (InputError, OSError) as error:
        return task.model_copy(update={"refusal": f"{place}: {name}: {error}"})
    text += choices_text(question.choices, answer) + _attachment_text(path)
    number = as_number(question.answer)  # 42, 42.0 and 4.2e1 are one answer, as are TRUE and true.
    canonical_answer = question.answer.lower() if number is None else number
    digest = _digest(text, canonical_answer, attachment_hash, question.solution)
    return task.model_copy(update={"instruction": text, "question": question, "digest": digest})


def _metadata(row: Mapping[str, Any]) -> dict[str, str | int]:
    """Read a row's labels, such as its level and its category.

    A whole number below a billion becomes an int, even in a format such as CSV, which has only text.
    """
    metadata: dict[str, str | int] = {}
    for key in LABELS:
        value = row.get(key)
        if value is None or not isinstance(value, str | int | float) or isinstance(value, FaultyCell):
            continue
        text = cell_text(value)
        number = as_number(text)
        if number is not None and number.is_integer() and abs(number) < 1e9:
            metadata[key] = int(number)
        else:
            metadata[key] = text
    return metadata


def _question_text(row: Mapping[str, Any]) -> str:
    """Join the context and the question columns. A column that a question quotes is not said twice."""
    cells = [row[key] for key in KEYS["question"] if key in row]
    questions = [cell_text(cell) for cell in cells if not isinstance(cell, list | dict)]
    if not questions and "instruction" not in row:
        return ""
    contexts = [_text_for_agent(row[key]) for key in CONTEXT if key in row]
    parts = []
    for text in dict.fromkeys([*contexts, *questions]):
        if text and not any(_quotes(question, text) for question in questions):
            parts.append(text)
    if loose := _text_for_agent(loose_choices(row)):
        parts.append(f"Choices: {loose}")
    return "\n\n".join(parts)


def _text_for_agent(value: object) -> str:
    """Write a cell for the agent. A list of texts becomes paragraphs, and other structures JSON."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n\n".join(value)
    elif isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return cell_text(value)


def _quotes(question: str, text: str) -> bool:
    """Tell whether a longer question contains this text. A single word or number may occur by chance."""
    return text != question and text in question and " " in text


def _attachment_text(file: Path | None) -> str:
    return f"\n\nAttached file: {file.name}" if file else ""


def _check_question(row: Mapping[str, Any], text: str, answers: Sequence[str]) -> None:
    """Raise InputError if the agent would not see the whole question, or a cell that it needs is faulty."""
    for cell in row.values():
        if isinstance(cell, FaultyCell) and (cell in text or cell in answers):
            raise InputError(cell)
    if not text or isinstance(cell_of(row, "question"), list | dict):
        raise InputError("the question is empty, or is not text; write it as one string")
    if "image" in row and cell_of(row, "file") is None:
        raise InputError("it has an image, which the agent would not see; name it in the column `file`")


def _true_answer(row: Mapping[str, Any], conventions: _FileConventions) -> str:
    """Return a row's answer as text, with a decimal point. Raise InputError if it cannot be graded."""
    value = cell_of(row, "answer")
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise InputError('the answer has several values; give one, and write a list as one text: "a, b"')
    answer = unicodedata.normalize("NFC", cell_text(value))
    if not answer:
        raise InputError("has no answer; add it, or remove the row")
    if worked := _WORKED_ANSWER.fullmatch(answer):
        answer = worked[1].replace(",", "") if THOUSANDS.fullmatch(worked[1]) else worked[1]
    if answer == "?":
        raise InputError("the answer is hidden ('?'), as in GAIA's test split; use the validation split")
    if conventions.is_gaia and not is_gradable(answer):
        raise InputError(f"the answer {answer[:40]!r} reads as a number that is not finite; reword it")
    if conventions.decimal_mark == "," and (
        DECIMAL_COMMA.fullmatch(answer) or _DOTTED_THOUSANDS.fullmatch(answer)
    ):
        return with_decimal_point(answer)
    if conventions.decimal_mark is None and DECIMAL_COMMA.fullmatch(answer):
        raise InputError(
            f"the comma in the answer {answer!r} may mark decimals or thousands; "
            "write it with a decimal point, or without the comma"
        )
    return answer


def _solution_parts(solution: object) -> list[object]:
    """Return the parts of a row's solution, which is one text or a list of texts."""
    if isinstance(solution, str) and solution.lstrip().startswith('["'):  # CSV holds a list as JSON.
        with suppress(ValueError, RecursionError):
            solution = json.loads(solution)
    if solution is None:
        return []
    return solution if isinstance(solution, list) else [solution]


def _solution_cells(solution: object) -> tuple[str, ...]:
    """Read a row's solution as blocks of Python, one for each turn of a demonstration."""
    cells = _solution_parts(solution)
    if any(isinstance(cell, list | dict) for cell in cells):
        raise InputError("the solution is neither Python text nor a list of such; mend or remove it")
    return tuple(text for text in map(cell_text, cells) if text)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
