"""Compare instructions by their runs of words, whatever the letter case, spacing and punctuation."""

import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text
from shellcamp.core.task import Task
from shellcamp.core.text import folded
from shellcamp.environments.kind import kind_of

NGrams = NDArray[np.uint64]
_UNSPACED = re.compile(r"([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")
_WORD = re.compile(r"\w+")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def words(text: str) -> list[str]:
    if not text.isascii():  # In scripts without spaces, a character stands for a word.
        text = _UNSPACED.sub(r" \1 ", unicodedata.normalize("NFKC", text))
    return _WORD.findall(text.casefold())


def ngrams(text: str, size: int) -> NGrams:
    """A hash of each run of `size` words, in order."""
    ids = np.fromiter(map(zlib.crc32, map(str.encode, words(text))), np.uint64)
    count = max(0, len(ids) - size + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in range(size if count else 0):
        hashes = (hashes + ids[offset : offset + count]) * _MULTIPLIER
    return hashes


def word_pairs(text: str) -> NGrams:
    """Sorted, and each once."""
    pairs = np.sort(ngrams(text, 2))
    return np.append(pairs[:1], pairs[1:][pairs[1:] != pairs[:-1]])


def similarity(one: NGrams, other: NGrams) -> float:
    """Dice's: the share of their grams that two sets have in common."""
    return 2 * len(np.intersect1d(one, other, assume_unique=True)) / (len(one) + len(other) or 1)


def rare_in_common(sets: Sequence[NGrams], most: int) -> Iterator[tuple[int, int, int, float]]:
    """Each two sets with grams in common that at most `most` sets hold.

    Gives both indices, the number of those grams, and the similarity by them alone. No gram makes more
    than a few pairs, so the work grows with the grams and not with the square of the sets.
    """
    if len(sets) < 2:
        return
    every = np.concatenate(sets)
    order = np.argsort(every, kind="stable")
    every = every[order]
    holders = np.repeat(np.arange(len(sets)), [len(each) for each in sets])[order]
    counts = np.unique(every, return_counts=True)[1]
    rare = np.repeat(counts <= most, counts)
    every, holders = every[rare], holders[rare]
    sizes = np.bincount(holders, minlength=len(sets)).tolist()
    pairs = [
        (holders[:-gap] * len(sets) + holders[gap:])[every[:-gap] == every[gap:]] for gap in range(1, most)
    ]
    codes, shared = np.unique(np.concatenate(pairs), return_counts=True)
    for code, count in zip(codes.tolist(), shared.tolist(), strict=True):
        one, other = divmod(code, len(sets))
        yield one, other, count, 2 * count / (sizes[one] + sizes[other])


TEMPLATE_THRESHOLD = 5
"""Wording that more tasks than this share is a template's, and says nothing of any one of them."""


LEAST_OWN_PAIRS = 10
"""Fewer word pairs than this may be shared by chance."""


def instructions(task: Task) -> str:
    """Of all its steps. A task that cannot run has none, but its file may still be readable."""
    if task.instruction and not task.steps:
        return task.instruction
    with suppress(InputError):
        return "\n".join(step.instruction for step in task.steps) or read_text(task.path / "instruction.md")
    return ""


def wording(task: Task) -> str:
    return folded(instructions(task))


def start_digest(task: Task) -> str:
    """Digest all that the agent finds, apart from the instruction."""
    return kind_of(task).start_digest(task)


def tests_digest(task: Task) -> str:
    """Digest what grades the task."""
    return kind_of(task).tests_digest(task)
