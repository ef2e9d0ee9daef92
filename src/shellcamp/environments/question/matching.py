"""Compare an answer with the true one.

GAIA's rules drop all punctuation, so `12` passes for `1/2`. They serve only GAIA's own files, whose
scores must agree with its leaderboard. Every other question gets the careful rule of this module, which
overlooks how an answer is typed and keeps every sign that can change its meaning.
"""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from fractions import Fraction
from typing import NamedTuple

from shellcamp.core.task import Question
from shellcamp.environments.question import gaia_matching

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2212", "''\"\"----")
_WRAPPED = re.compile(r"""(\*\*|["'`$])((?:(?!\1).)+)\1|\\boxed\{(.+)\}""")
_FULL_STOP = re.compile(r"""(?<=[\w)%*"'`$}])\.$""")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_INITIALS = re.compile(r"\b(?:[^\W\d]\.)+[^\W\d]\b(?!\.\w)")
# The dot of an abbreviation, and the hyphen in a compound word.
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d])\.(?=[ ,]|$)|(?<=[^\W\d])-(?=[^\W\d]{2})")
_TOKEN = re.compile(r"(?<!\S)(?P<option>-[A-Za-z]+)|\d+|[^\W\d_]+|\S")
_LETTER = re.compile(r"(?:(?:option|choice) )?\(?([a-z])(?:[.):]|[.):]? ?-? (.+))?", re.I)
_QUANTITY = re.compile(r"([-+]?)([$€£¥]?) ?([-+]?[\d.][-+\d.,' /eE]{0,999}?) ?([$€£¥%]?)")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"[-+]?\d+/[1-9]\d*")
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([, '])\d{3}(\1\d{3})*(\.\d+)?")
DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([.\s]\d{3})+),\d+")


class _Quantity(NamedTuple):
    value: Fraction
    unit: str
    """A currency's sign, a percent sign, or nothing."""


def is_right(answer: str, question: Question) -> bool:
    if question.matching == "gaia":
        return gaia_matching.matches(answer, question.answer)
    if len(answer) > 1000 + 2 * max(map(len, [question.answer, *question.choices.values()])):
        return False  # It cannot be right, and the patterns would be slow on it.
    if question.answer in question.choices:
        return _chosen(answer, question.choices) == question.answer
    return matches(answer, question.answer)


def is_close(answer: str, question: Question) -> bool:
    """Say whether it is right, or resembles the true text. No wrong number or choice is close."""
    if question.matching == "gaia":
        return gaia_matching.is_close(answer, question.answer)
    if is_right(answer, question):
        return True
    is_text = not question.choices and _quantity(_tidy(question.answer)) is None
    return is_text and gaia_matching.resembles(answer, question.answer)


def matches(answer: str, truth: str) -> bool:
    """Compare numbers and dates by their exact values, lists item by item, and other text sign by sign."""
    answer, truth = _tidy(answer), _tidy(truth)
    if _quantity(answer) and _quantity(truth):
        return _same_item(answer, truth)
    if (day := _date(truth)) and day == _date(answer):
        return True
    return any(
        len(given) == len(wanted) and all(map(_same_item, given, wanted))
        for given in _as_lists(answer)
        for wanted in _as_lists(truth)
    )


def with_decimal_point(number: str) -> str:
    """Respell a number such as `1.234,5` as `1234.5`."""
    return re.sub(r"[.\s]", "", number).replace(",", ".")


def _tidy(text: str) -> str:
    """Remove what only dresses an answer up: quotes or marks of emphasis around it, and a full stop."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY).split())
    text = _FULL_STOP.sub("", _LATEX_FRACTION.sub(r"\1/\2", text))
    for _ in range(3):
        if wrapped := _WRAPPED.fullmatch(text):
            text = (wrapped[2] or wrapped[3]).strip()
    return text


def _as_lists(text: str) -> list[list[str]]:
    """Split it in both ways, since a comma without a space after it may lie within a number."""
    return [[_tidy(item) for item in re.split(separator, text)] for separator in (";|, ", "[;,]")]


def _same_item(answer: str, truth: str) -> bool:
    given, wanted = _quantity(answer), _quantity(truth)
    if given is None or wanted is None:
        return _tokens(answer) == _tokens(truth)
    same_unit = given.unit == wanted.unit or not (given.unit and wanted.unit)
    return given.value == wanted.value and same_unit


def _quantity(text: str) -> _Quantity | None:
    if not (found := _QUANTITY.fullmatch(text)):
        return None
    sign, currency, digits, unit = found.groups()
    number = sign + digits
    if THOUSANDS.fullmatch(number):
        number = re.sub("[, ']", "", number)
    elif DECIMAL_COMMA.fullmatch(number):
        number = with_decimal_point(number)
    # A fraction that is not in its lowest terms may be a date or a score, so it stays text.
    is_fraction = _FRACTION.fullmatch(number) and str(Fraction(number)) == number.removeprefix("+")
    return _Quantity(Fraction(number), currency + unit) if _PLAIN.fullmatch(number) or is_fraction else None


def _date(text: str) -> date | None:
    """Read a date that can mean only one day, which `01/02/2024` cannot. Spreadsheets respell dates."""
    if not re.search(r"\d{4}", text):
        return None
    days = set()
    for pattern in _DATE_FORMATS:
        with suppress(ValueError):
            days.add(datetime.strptime(text, pattern).date())
    return days.pop() if len(days) == 1 else None


def _tokens(text: str) -> list[str]:
    """Split text into words, digits and signs. Only a command's options keep their case."""
    text = _BETWEEN_WORDS.sub(" ", _INITIALS.sub(lambda initials: initials[0].replace(".", ""), text))
    return [token["option"] or token[0].casefold() for token in _TOKEN.finditer(text)]


def _chosen(answer: str, choices: Mapping[str, str]) -> str | None:
    """Find the letter of the one choice that an answer names, by its letter, its text or both."""
    if named := _LETTER.fullmatch(_tidy(answer)):
        letter, text = named[1].upper(), named[2]
        if letter in choices and (text is None or matches(text, choices[letter])):
            return letter
    return find_choice(answer, choices)


def find_choice(text: str, choices: Mapping[str, str]) -> str | None:
    """Find the letter of the one choice that has this text. Choices may differ only in spelling."""
    letters = [letter for letter, choice in choices.items() if choice == text.strip()]
    letters = letters or [letter for letter, choice in choices.items() if matches(text, choice)]
    return letters[0] if len(letters) == 1 else None
