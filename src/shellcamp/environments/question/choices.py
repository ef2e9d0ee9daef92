"""The choices of multiple-choice questions: where a row has them, and which of them its answer means.

An answer may be a choice's label, its text, or its position counted from 0 or from 1. One row often
cannot tell which, so the whole file decides.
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
_ONE_CHOICE = re.compile(r"(?:option|choice|answer|op|)([a-z])|(?:option|choice)(\d{1,2})")
_WRONG_CHOICE = re.compile(r"(?:distractor|incorrectanswer|wronganswer)\d{0,2}")
_LABELLED = re.compile(r"\(?([A-Za-z]) ?[.):]\s*(.+)", re.S)
_LETTER_LIST = re.compile(r"[A-Z]([,; ]*[A-Z])*")
_READINGS = ("label", "text", "from 0", "from 1")
"""The ways in which an answer can name a choice, in order of preference."""


@dataclass(frozen=True)
class Choices:
    by_label: dict[str, str]
    """Each choice's text by the file's own label. Where the file has none, the labels are letters."""
    from_list: bool = False

    @property
    def by_letter(self) -> dict[str, str]:
        """Give them as the agent sees them. The file's own letters stay, since a choice may cite another."""
        if all(len(label) == 1 and label in LETTERS for label in self.by_label):
            return self.by_label
        return dict(zip(LETTERS, self.by_label.values(), strict=False))

    def letter_of(self, answer: str, reading: str) -> str | None:
        letters = list(self.by_letter)
        if reading == "text":
            return find_choice(answer, self.by_letter)
        if reading == "label":
            label = re.sub(r"^(?:OPTION|CHOICE) ?", "", answer.upper()).strip("().: ")
            if (both := _LABELLED.fullmatch(answer)) and self.by_label.get(both[1].upper()) == both[2]:
                label = both[1].upper()
            return dict(zip(self.by_label, letters, strict=False)).get(label)
        first = 0 if reading == "from 0" else 1
        return {str(position): letter for position, letter in enumerate(letters, first)}.get(answer)


def choices_of(row: Mapping[str, Any], answer: str) -> Choices:
    """Read a row whose keys are in lower case and without punctuation. It may have no choices."""
    if listed := next((row[key] for key in _LIST_COLUMNS if key in row), None):
        return Choices(_from_cell(listed), from_list=True)
    if wrong := [cell_text(value) for key, value in row.items() if _WRONG_CHOICE.fullmatch(key)]:
        return Choices(_lettered(sorted({answer, *wrong})))  # Sorted, so the position gives nothing away.
    columns = {
        (found[1] or found[2]).upper(): cell_text(value)
        for key, value in row.items()
        if (found := _ONE_CHOICE.fullmatch(key))
    }
    # A column such as `n` or `y` lies too far from A to be a choice.
    columns = {
        key: text for key, text in columns.items() if key.isdigit() or key in LETTERS[: len(columns) + 2]
    }
    if len(columns) < 2 or columns.keys().isdisjoint(("A", "1")):
        return Choices({})
    return Choices({label: columns[label] for label in sorted(columns, key=lambda label: label.zfill(2))})


def loose_choices(row: Mapping[str, Any]) -> object:
    """Give a cell of choices that `choices_of` cannot take apart, such as "x or y", to be shown as it is."""
    listed = next((row[key] for key in _LIST_COLUMNS if key in row), None)
    return None if listed is None or _from_cell(listed) else listed


def _from_cell(value: object) -> dict[str, str]:
    if isinstance(value, str):
        value = _parsed(value.strip())
    if isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("label", "text")):
        value = dict(zip(map(cell_text, value["label"]), value["text"], strict=False))
    if isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        labels = [cell_text(item.get("label")) for item in value]
        texts = [item["text"] for item in value]
        value = dict(zip(labels, texts, strict=True)) if all(labels) else texts
    if isinstance(value, dict):
        return {cell_text(label).upper(): cell_text(text) for label, text in value.items() if cell_text(text)}
    return _lettered([cell_text(item) for item in value]) if isinstance(value, list) else {}


def _parsed(text: str) -> object:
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
    """Give each a letter, and remove the letters that they may all begin with."""
    if len(texts) > len(LETTERS):
        return {}
    found = [_LABELLED.fullmatch(text) for text in texts]
    if [match and match[1].upper() for match in found] == list(LETTERS[: len(texts)]):
        texts = [match[2] for match in found if match]
    return {letter: text for letter, text in zip(LETTERS, texts, strict=False) if text}


def readings_of(file: Path, rows: Sequence[tuple[Choices, str]]) -> list[str]:
    """Find how a file's answers name their choices. Two readings are left if it does not show which."""
    rows = [(choices, answer) for choices, answer in rows if choices.by_label]
    fits = {
        reading: sum(choices.letter_of(answer, reading) is not None for choices, answer in rows)
        for reading in _READINGS
    }
    best = max(_READINGS, key=fits.__getitem__)
    if not rows or 2 * fits[best] < len(rows):
        return []
    if best == "from 0" and fits["from 1"] == fits[best]:
        if not all(choices.from_list for choices, _ in rows):
            return ["from 0", "from 1"]
        logger.warning("%s: its answers are read as positions from 0, as in MMLU; if not, give letters", file)
    return [best]


def are_offered(choices: Choices, answer: str, readings: Sequence[str]) -> bool:
    """Columns `a` and `b` may be the operands of a sum. They are choices only if answers name them."""
    return choices.from_list or bool(readings) or bool(_LETTER_LIST.fullmatch(answer))


def true_letter(choices: Choices, answer: str, readings: Sequence[str]) -> str | None:
    """Give the letter that a true answer means, or None if it is no single choice."""
    letters = {choices.letter_of(answer, reading) for reading in readings} - {None}
    if len(letters) > 1:
        raise InputError(f"the answer {answer!r} may count the choices from 0 or from 1; give its letter")
    letter = (
        next(iter(letters), None) or choices.letter_of(answer, "label") or choices.letter_of(answer, "text")
    )
    if letter is None and len(answer) == 1:
        raise InputError(f"the answer {answer!r} is none of the choices; give one of their letters")
    return letter


def shown(choices: Mapping[str, str], answer: str) -> str:
    """Write the end of an instruction, which lists the choices by their letters."""
    if not choices:
        return ""
    lines = "\n".join(f"{letter}. {text}" for letter, text in choices.items())
    return (
        f"\n\n{lines}\n\nAnswer with the letter of the right choice." if answer in choices else f"\n\n{lines}"
    )
