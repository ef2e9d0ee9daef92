"""GAIA's rules for comparing an answer with the true one. The true answer decides which rule applies."""

import math
import re
import string

_SEPARATOR = re.compile("[,;]")
_UNITS = str.maketrans("", "", "$%,")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def matches(answer: str, truth: str) -> bool:
    if as_number(truth) is not None:
        return _same_item(answer, truth)
    given, wanted = _SEPARATOR.split(answer), _SEPARATOR.split(truth)
    if len(wanted) > 1:
        return len(given) == len(wanted) and all(map(_same_item, given, wanted))
    return _squeezed(answer).translate(_PUNCTUATION) == _squeezed(truth).translate(_PUNCTUATION)


def is_close(answer: str, truth: str) -> bool:
    return matches(answer, truth) or (as_number(truth) is None and resembles(answer, truth))


def resembles(answer: str, truth: str) -> bool:
    """Say whether the answer has about the right length, and the true answer's characters in order."""
    if not len(truth) <= 2 * len(answer) <= 4 * len(truth):
        return False
    answer, truth, position = answer.lower(), truth.lower(), 0
    # The search resumes at the last hit, not after it, so one letter stands for a doubled one.
    found = all((position := answer.find(character, position)) >= 0 for character in truth)
    return found and len(answer) <= 3 * len(truth)  # Lowering can lengthen a text.


def is_gradable(truth: str) -> bool:
    """Under these rules nothing equals "NaN", and every word equals "Infinity"."""
    numbers = map(as_number, _SEPARATOR.split(truth))
    return all(math.isfinite(number) for number in numbers if number is not None)


def _same_item(answer: str, truth: str) -> bool:
    if (wanted := as_number(truth)) is None:
        return _squeezed(answer) == _squeezed(truth)
    given = as_number(answer.translate(_UNITS))
    return wanted == (math.inf if given is None else given)


def _squeezed(text: str) -> str:
    return "".join(text.split()).lower()
