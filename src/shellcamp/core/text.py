"""Shorten text for showing, and normalise it for comparing."""

import unicodedata
from collections.abc import Sequence

CUT_MARK = "\n[... output cut ...]\n"


def head_and_tail(text: str, limit: int, *, between: str = "") -> str:
    """Keep `limit` characters, half from each end, and mark where the rest was cut.

    `between` is a line to show at the cut, such as an error from the part that is dropped.
    """
    if len(text) <= limit:
        return text
    half = limit // 2
    middle = f"{CUT_MARK}{between}{CUT_MARK}" if between else CUT_MARK
    return f"{text[:half]}{middle}{text[len(text) - half :]}"


def cut_longest(texts: Sequence[str], room: int) -> list[str]:
    """Cut the longest texts to one length, so that all fit and one flood of output crowds nothing out."""
    remaining = len(texts)
    for size in sorted(map(len, texts)):
        if size * remaining > room:
            return [head_and_tail(text, room // remaining) for text in texts]
        room -= size
        remaining -= 1
    return list(texts)


def folded(text: str) -> str:
    """Normalise a text, so that texts which differ only in case, spacing or Unicode form become equal."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def one_line(text: str, limit: int = 300) -> str:
    """Collapse all white space to single spaces, and cut the text to `limit` characters."""
    words = " ".join(text.split())
    return words if len(words) <= limit else f"{words[: limit - 3]}..."
