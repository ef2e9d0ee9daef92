"""GAIA's rules for comparing an answer with the true one. The true answer decides which rule applies.

GAIA is a benchmark of questions for AI assistants. Its quirks are kept, so that scores agree with its
leaderboard.
"""

import math
import re
import string

_SEPARATOR = re.compile("[,;]")
_UNITS = str.maketrans("", "", "$%,")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def as_number(text: str) -> float | None:
    """Return the number that Python reads in a text, or None if it reads none."""
    try:
        return float(text)
    except ValueError:
        return None


def matches(answer: str, truth: str) -> bool:
    """Tell whether GAIA counts an answer as right.

    Numbers are compared by value, lists item by item, and other text without spaces, case or punctuation.
    """
    if as_number(truth) is not None:
        return _same_item(answer, truth)
    given, wanted = _SEPARATOR.split(answer), _SEPARATOR.split(truth)
    if len(wanted) > 1:
        return len(given) == len(wanted) and all(map(_same_item, given, wanted))
    return _bare(answer) == _bare(truth)


def is_close(answer: str, truth: str) -> bool:
    """Tell whether an answer is right or a near miss. A wrong number is never a near miss."""
    return matches(answer, truth) or (as_number(truth) is None and resembles(answer, truth))


def resembles(answer: str, truth: str) -> bool:
    """Tell whether an answer has the true answer's characters in order, and half to twice its length."""
    if not len(truth) <= 2 * len(answer) <= 4 * len(truth):
        return False
    answer, truth = answer.lower(), truth.lower()
    position = 0
    for character in truth:
        # The search resumes at the last hit, not after it, so one letter stands for a doubled one.
        position = answer.find(character, position)
        if position < 0:
            return False
    return len(answer) <= 3 * len(truth)  # The length is checked again, since `lower` can lengthen a text.


def is_gradable(truth: str) -> bool:
    """Tell whether the rules suit a true answer. Nothing equals "NaN", and any word equals "Infinity"."""
    numbers = map(as_number, _SEPARATOR.split(truth))
    return all(math.isfinite(number) for number in numbers if number is not None)


def _same_item(answer: str, truth: str) -> bool:
    """Compare a number, or one item of a list. An answer that is no number counts as infinity."""
    wanted = as_number(truth)
    if wanted is None:
        return _without_spaces_or_case(answer) == _without_spaces_or_case(truth)
    given = as_number(answer.translate(_UNITS))
    return wanted == (math.inf if given is None else given)


def _without_spaces_or_case(text: str) -> str:
    return "".join(text.split()).lower()


def _bare(text: str) -> str:
    """Remove a text's spaces, case and punctuation."""
    return _without_spaces_or_case(text).translate(_PUNCTUATION)
