"""Compare tasks by what they hold, in forms that a new name or another editor does not change.

Files are compared by digests. Instructions are compared by their n-grams, which are hashes of runs of words
and ignore letter case, spacing and punctuation.

A template is a pattern from which many tasks were made, so that they share wording without being copies.
"""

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
"""Hashes of runs of words."""
TEMPLATE_THRESHOLD = 5
"""Wording that more tasks than this share is a template's, and says nothing of any one of them."""
LEAST_OWN_PAIRS = 10
"""Fewer word pairs than this may be shared by chance."""

_UNSPACED = re.compile(r"([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])")
"""Matches a character of Thai, Japanese or Chinese, which are written without spaces."""
_WORD = re.compile(r"\w+")
_ASCII_GAPS = {code: " " for code in range(128) if not _WORD.match(chr(code))}
"""A table for `str.translate` that turns each ASCII character between words into a space."""
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""A large odd number, which mixes the hashes of a run's words into one."""


def instructions(task: Task) -> str:
    """Return the instructions of all the task's steps as one text.

    A task that cannot run has no instruction, so its file is read if possible.
    """
    if task.instruction and not task.steps:
        return task.instruction
    with suppress(InputError):
        return "\n".join(step.instruction for step in task.steps) or read_text(task.path / "instruction.md")
    return ""


def wording(task: Task) -> str:
    """Return the task's instructions in a normal form, in which letter case and spacing do not count."""
    return folded(instructions(task))


def start_digest(task: Task) -> str:
    """Digest all that the agent finds, apart from the instruction."""
    return kind_of(task).start_digest(task)


def tests_digest(task: Task) -> str:
    """Digest what grades the task."""
    return kind_of(task).tests_digest(task)


def words(text: str) -> list[str]:
    """Split a text into words in lower case. In a script without spaces, each character is a word."""
    if text.isascii():  # This gives the same words as the lines below, five times as quickly.
        return text.lower().translate(_ASCII_GAPS).split()
    text = _UNSPACED.sub(r" \1 ", unicodedata.normalize("NFKC", text))
    return _WORD.findall(text.casefold())


def ngrams(text: str, size: int) -> NGrams:
    """Return a hash of each run of `size` words, in the order of the text."""
    word_hashes = np.fromiter(map(zlib.crc32, map(str.encode, words(text))), np.uint64)
    count = max(0, len(word_hashes) - size + 1)
    hashes = np.zeros(count, np.uint64)
    if count:
        for offset in range(size):
            hashes = (hashes + word_hashes[offset : offset + count]) * _MULTIPLIER
    return hashes


def word_pairs(text: str) -> NGrams:
    """Return the hashes of a text's pairs of neighbouring words, sorted and without repeats."""
    pairs = np.sort(ngrams(text, 2))
    is_new = pairs[1:] != pairs[:-1]
    return np.append(pairs[:1], pairs[1:][is_new])


def similarity(one: NGrams, other: NGrams) -> float:
    """Return the Dice coefficient of two sets of n-grams: the share of them that the sets have in common."""
    shared = len(np.intersect1d(one, other, assume_unique=True))
    return 2 * shared / max(1, len(one) + len(other))


def rare_in_common(sets: Sequence[NGrams], most: int) -> Iterator[tuple[int, int, int, float]]:
    """Yield each pair of sets that share rare n-grams, which are those that at most `most` sets hold.

    A pair comes as both indices, the number of rare n-grams shared, and the similarity by rare ones alone.
    No n-gram makes more than a few pairs, so the work grows with the n-grams and not with all pairs of sets.
    """
    if len(sets) < 2:
        return
    # All n-grams are sorted into one array, beside the index of the set that each came from.
    hashes = np.concatenate(sets)
    order = np.argsort(hashes, kind="stable")
    hashes = hashes[order]
    holders = np.repeat(np.arange(len(sets)), [len(members) for members in sets])[order]
    counts = np.unique(hashes, return_counts=True)[1]
    is_rare = np.repeat(counts <= most, counts)
    hashes, holders = hashes[is_rare], holders[is_rare]
    sizes = np.bincount(holders, minlength=len(sets)).tolist()
    # Equal n-grams now lie fewer than `most` places apart. A pair of holders is coded as one number.
    pairs = []
    for gap in range(1, most):
        is_equal = hashes[:-gap] == hashes[gap:]
        pairs.append((holders[:-gap] * len(sets) + holders[gap:])[is_equal])
    codes, shared = np.unique(np.concatenate(pairs), return_counts=True)
    for code, count in zip(codes.tolist(), shared.tolist(), strict=True):
        one, other = divmod(code, len(sets))
        yield one, other, count, 2 * count / (sizes[one] + sizes[other])
