"""The choices of multiple-choice questions: where a row has them, and which of them its answer means.

An answer may be a choice's label, its text, or its position counted from 0 or from 1. These four ways are
called *readings*. One row often fits several, so the reading that fits most rows of the file is used. A cell
is one value of the file's table.
"""

import ast
import json
import logging
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.row_files import cell_text
from shellcamp.environments.question.matching import find_choice

logger = logging.getLogger(__name__)

_LIST_COLUMNS = ("choices", "options", "answerchoices", "answeroptions")
_CHOICE_COLUMN = re.compile(r"(?:option|choice|answer|op|)([a-z])|(?:option|choice)(\d{1,2})")
"""Matches a column with one choice, such as `b`, `optionb` or `choice2`. One group has its label."""
_WRONG_CHOICE_COLUMN = re.compile(r"(?:distractor|incorrectanswer|wronganswer)\d{0,2}")
_LABEL_AND_TEXT = re.compile(r"\(?([A-Za-z]) ?[.):]\s*(.+)", re.S)
"""Matches a choice that starts with its letter, such as `B. Paris` or `(b) Paris`."""
_LETTER_LIST = re.compile(r"[A-Z]([,; ]*[A-Z])*")
_READINGS = ("label", "text", "from 0", "from 1")
"""The ways in which an answer can name a choice, in order of preference."""


@dataclass(frozen=True)
class Choices:
    """The choices of one question. A question that is not multiple-choice has none."""

    by_label: dict[str, str]
    """Each choice's text by the file's own label. Where the file has none, the labels are letters."""
    from_list: bool = False
    """Whether they came from one cell that lists them, which leaves no doubt that they are choices."""

    @property
    def by_letter(self) -> dict[str, str]:
        """The choices as the agent sees them. A file's own letters stay, since a choice may cite another."""
        if all(len(label) == 1 and label in LETTERS for label in self.by_label):
            return self.by_label
        return dict(zip(LETTERS, self.by_label.values(), strict=False))

    def letter_of(self, answer: str, reading: str) -> str | None:
        """Return the letter of the choice that an answer names under one of the `_READINGS`, if any."""
        letters = list(self.by_letter)
        if reading == "text":
            return find_choice(answer, self.by_letter)
        if reading == "label":
            label = re.sub(r"^(?:OPTION|CHOICE) ?", "", answer.upper()).strip("().: ")
            both = _LABEL_AND_TEXT.fullmatch(answer)
            if both and self.by_label.get(both[1].upper()) == both[2]:
                label = both[1].upper()
            return dict(zip(self.by_label, letters, strict=False)).get(label)
        first = 0 if reading == "from 0" else 1
        return {str(position): letter for position, letter in enumerate(letters, first)}.get(answer)


def choices_of(row: Mapping[str, Any], answer: str) -> Choices:
    """Find the choices in a row whose keys are in lower case and without punctuation."""
    if listed := _list_cell(row):
        return Choices(_from_cell(listed), from_list=True)
    if wrong := [cell_text(value) for key, value in row.items() if _WRONG_CHOICE_COLUMN.fullmatch(key)]:
        return Choices(_lettered(sorted({answer, *wrong})))  # Sorting hides which one is right.
    return Choices(_from_columns(row))


def _from_columns(row: Mapping[str, Any]) -> dict[str, str]:
    """Read choices that each have a column, such as `a`, `b` and `c`, and return them by their labels."""
    texts = {}
    for key, value in row.items():
        if column := _CHOICE_COLUMN.fullmatch(key):
            texts[(column[1] or column[2]).upper()] = cell_text(value)
    # A column such as `n` or `y` lies too far from A to be a choice.
    near_letters = LETTERS[: len(texts) + 2]
    labels = [label for label in texts if label.isdigit() or label in near_letters]
    if len(labels) < 2 or not ("A" in labels or "1" in labels):
        return {}
    labels.sort(key=lambda label: label.zfill(2))  # This puts 2 before 10.
    return {label: texts[label] for label in labels}


def _list_cell(row: Mapping[str, Any]) -> Any:
    """Return the cell that lists a row's choices, or None if it has no such cell."""
    for key in _LIST_COLUMNS:
        if key in row:
            return row[key]
    return None


def loose_choices(row: Mapping[str, Any]) -> object:
    """Return a cell of choices that cannot be taken apart, such as "x or y", to be shown as it is."""
    listed = _list_cell(row)
    return None if listed is None or _from_cell(listed) else listed


def _from_cell(value: object) -> dict[str, str]:
    """Read the choices in one cell, and return them by their labels.

    The cell holds a list of texts, a table of texts by label, a list of tables with `label` and `text`, or a
    table with those two lists. Any of these may itself be written as text.
    """
    if isinstance(value, str):
        value = _parse_list(value.strip())
    if isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("label", "text")):
        value = dict(zip(map(cell_text, value["label"]), value["text"], strict=False))
    if isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        labels = [cell_text(item.get("label")) for item in value]
        texts = [item["text"] for item in value]
        value = dict(zip(labels, texts, strict=True)) if all(labels) else texts
    if isinstance(value, dict):
        return {cell_text(label).upper(): cell_text(text) for label, text in value.items() if cell_text(text)}
    return _lettered([cell_text(item) for item in value]) if isinstance(value, list) else {}


def _parse_list(text: str) -> object:
    """Read a list from a cell: as JSON, as Python prints it, or with a line or a bar for each item."""
    if not text.startswith(("[", "{")):
        items = re.split(r"\n|\|", text)
        return items if len(items) > 1 else None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with warnings.catch_warnings(action="ignore"), suppress(ValueError, SyntaxError, TypeError, MemoryError):
        # NumPy prints no commas, and Python would join such items into one.
        value = ast.literal_eval(text)
        return value if len(value) > 1 else None
    return None


def _lettered(texts: Sequence[str]) -> dict[str, str]:
    """Give each text a letter. If all texts begin with their letters already, remove those."""
    if len(texts) > len(LETTERS):
        return {}
    labelled = [match for match in map(_LABEL_AND_TEXT.fullmatch, texts) if match]
    if [match[1].upper() for match in labelled] == list(LETTERS[: len(texts)]):
        texts = [match[2] for match in labelled]
    return {letter: text for letter, text in zip(LETTERS, texts, strict=False) if text}


def readings_of(file: Path, rows: Sequence[tuple[Choices, str]]) -> list[str]:
    """Find how a file's answers name their choices, given each row's choices and answer.

    Return the reading that fits most rows, or none if it fits fewer than half. Return two if the file does
    not show whether positions count from 0 or from 1.
    """
    rows = [(choices, answer) for choices, answer in rows if choices.by_label]
    fits = {
        reading: sum(choices.letter_of(answer, reading) is not None for choices, answer in rows)
        for reading in _READINGS
    }
    best = max(_READINGS, key=lambda reading: fits[reading])
    if not rows or 2 * fits[best] < len(rows):
        return []
    if best == "from 0" and fits["from 1"] == fits[best]:
        if not all(choices.from_list for choices, _ in rows):
            return ["from 0", "from 1"]
        logger.warning("%s: its answers are read as positions from 0, as in MMLU; if not, give letters", file)
    return [best]


def are_offered(choices: Choices, answer: str, readings: Sequence[str]) -> bool:
    """Tell whether these really are choices. Columns `a` and `b` may be the operands of a sum instead.

    `readings` comes from `readings_of`. It is empty if the file's answers do not name choices.
    """
    return choices.from_list or bool(readings) or bool(_LETTER_LIST.fullmatch(answer))


def true_letter(choices: Choices, answer: str, readings: Sequence[str]) -> str | None:
    """Return the letter that a true answer means, or None if it is no single choice."""
    letters = {choices.letter_of(answer, reading) for reading in readings} - {None}
    if len(letters) > 1:
        raise InputError(f"the answer {answer!r} may count the choices from 0 or from 1; give its letter")
    if letters:
        return letters.pop()
    letter = choices.letter_of(answer, "label") or choices.letter_of(answer, "text")
    if letter is None and len(answer) == 1:
        raise InputError(f"the answer {answer!r} is none of the choices; give one of their letters")
    return letter


def choices_text(choices: Mapping[str, str], answer: str) -> str:
    """Write the end of an instruction, which lists the choices by their letters."""
    if not choices:
        return ""
    listing = "\n\n" + "\n".join(f"{letter}. {text}" for letter, text in choices.items())
    if answer in choices:
        listing += "\n\nAnswer with the letter of the right choice."
    return listing
