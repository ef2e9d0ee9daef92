"""Compare an answer with the true one.

The rules of the benchmark GAIA drop all punctuation, so `12` passes for `1/2`. They serve only GAIA's own
files, whose scores must agree with its leaderboard. Every other question gets the careful rule of this
module, which overlooks how an answer is typed and keeps every sign that can change its meaning.
"""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from shellcamp.core.task import Question
from shellcamp.environments.question import gaia_matching

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2212", "''\"\"----")
"""Turns curly quotes, dashes and the minus sign into their ASCII forms."""
_WRAPPED = re.compile(r"""(\*\*|["'`$])((?:(?!\1).)+)\1|\\boxed\{(.+)\}""")
"""Matches text in quotes, bold marks or dollars (group 2), or in LaTeX's box (group 3)."""
_MAX_WRAPPINGS = 3
_FULL_STOP = re.compile(r"""(?<=[\w)%*"'`$}])\.$""")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_INITIALS = re.compile(r"\b(?:[^\W\d]\.)+[^\W\d]\b(?!\.\w)")
"""Matches letters with dots between them, as in `U.S.A`."""
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d])\.(?=[ ,]|$)|(?<=[^\W\d])-(?=[^\W\d]{2})")
"""Matches the dot of an abbreviation, and the hyphen in a compound word."""
_TOKEN = re.compile(r"(?<!\S)(?P<option>-[A-Za-z]+)|\d+|[^\W\d_]+|\S")
"""Matches a command's option, a run of digits, a word, or any other single sign."""
_CHOICE_LETTER = re.compile(r"(?:(?:option|choice) )?\(?([a-z])(?:[.):]|[.):]? ?-? (.+))?", re.I)
"""Matches `b`, `(b)`, `Option B` and `B. Paris`. The groups are the letter and the text."""
_QUANTITY = re.compile(r"([-+]?)([$€£¥]?) ?([-+]?[\d.][-+\d.,' /eE]{0,999}?) ?([$€£¥%]?)")
"""Matches what may be an amount. The groups are its sign, a currency, its digits and a unit."""
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"[-+]?\d+/[1-9]\d*")
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([, '])\d{3}(\1\d{3})*(\.\d+)?")
"""Matches a number with separators between its thousands, such as `1,234.5` or `1 234`."""
DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([.\s]\d{3})+),\d+")
"""Matches a number with a decimal comma, such as `3,5` or `1.234,5`."""


class _Quantity(NamedTuple):
    """An exact number, with the unit that was written beside it."""

    value: Fraction
    unit: str
    """A currency's sign, a percent sign, or nothing."""


def is_right(answer: str, question: Question) -> bool:
    """Tell whether an answer is right, by the rule that its question asks for."""
    if question.matching == "gaia":
        return gaia_matching.matches(answer, question.answer)
    longest_truth = max(map(len, [question.answer, *question.choices.values()]))
    if len(answer) > 1000 + 2 * longest_truth:
        return False  # It cannot be right, and the patterns would be slow on it.
    if question.answer in question.choices:
        return _chosen_letter(answer, question.choices) == question.answer
    return matches(answer, question.answer)


def is_close(answer: str, question: Question) -> bool:
    """Tell whether an answer is right, or resembles the true text. No wrong number or choice is close."""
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
    day = _date(truth)
    if day and day == _date(answer):
        return True
    for given, wanted in product(_as_lists(answer), _as_lists(truth)):
        if len(given) == len(wanted) and all(map(_same_item, given, wanted)):
            return True
    return False


def with_decimal_point(number: str) -> str:
    """Respell a number such as `1.234,5` as `1234.5`."""
    return re.sub(r"[.\s]", "", number).replace(",", ".")


def _tidy(text: str) -> str:
    """Remove what only dresses an answer up: quotes or marks of emphasis around it, and a full stop."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY).split())
    text = _FULL_STOP.sub("", _LATEX_FRACTION.sub(r"\1/\2", text))
    for _ in range(_MAX_WRAPPINGS):
        if wrapped := _WRAPPED.fullmatch(text):
            text = (wrapped[2] or wrapped[3]).strip()
    return text


def _as_lists(text: str) -> list[list[str]]:
    """Split a text into items in two ways, since a comma without a space after it may lie within a number."""
    splits = [re.split(";|, ", text), re.split("[;,]", text)]
    return [list(map(_tidy, items)) for items in splits]


def _same_item(answer: str, truth: str) -> bool:
    """Compare two items as quantities if both are, and otherwise as text. A unit may be left out."""
    given, wanted = _quantity(answer), _quantity(truth)
    if given is None or wanted is None:
        return _tokens(answer) == _tokens(truth)
    same_unit = given.unit == wanted.unit or not (given.unit and wanted.unit)
    return given.value == wanted.value and same_unit


def _quantity(text: str) -> _Quantity | None:
    """Read an amount such as `$1,200`, `3,5 %` or `2/3`. Return None for any other text."""
    found = _QUANTITY.fullmatch(text)
    if not found:
        return None
    sign, currency, digits, unit = found.groups()
    number = sign + digits
    if THOUSANDS.fullmatch(number):
        number = re.sub("[, ']", "", number)
    elif DECIMAL_COMMA.fullmatch(number):
        number = with_decimal_point(number)
    # A fraction that is not in its lowest terms may be a date or a score, so it stays text.
    is_fraction = _FRACTION.fullmatch(number) and str(Fraction(number)) == number.removeprefix("+")
    if _PLAIN_NUMBER.fullmatch(number) or is_fraction:
        return _Quantity(Fraction(number), currency + unit)
    return None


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
    text = _INITIALS.sub(lambda initials: initials[0].replace(".", ""), text)
    text = _BETWEEN_WORDS.sub(" ", text)
    return [token["option"] or token[0].casefold() for token in _TOKEN.finditer(text)]


def _chosen_letter(answer: str, choices: Mapping[str, str]) -> str | None:
    """Find the letter of the one choice that an answer names, by its letter, its text or both."""
    if named := _CHOICE_LETTER.fullmatch(_tidy(answer)):
        letter, text = named[1].upper(), named[2]
        if letter in choices and (text is None or matches(text, choices[letter])):
            return letter
    return find_choice(answer, choices)


def find_choice(text: str, choices: Mapping[str, str]) -> str | None:
    """Find the letter of the one choice that has this text. Choices may differ only in spelling."""
    letters = [letter for letter, choice in choices.items() if choice == text.strip()]
    if not letters:
        letters = [letter for letter, choice in choices.items() if matches(text, choice)]
    return letters[0] if len(letters) == 1 else None
