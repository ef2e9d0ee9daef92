"""Show a file's expected content beside its actual one, where a verifier's log gives both.

The log has a line for each line of either text, after the name of its side:

    expected| first
    expected| second
    actual| first
    notes.txt has the wrong content
"""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from shellcamp.viewer.markup import Node, h, quiet

_CONTENT_LINE = re.compile(r"^(expected|actual)\| (.*)\n?", re.M)
_MAX_LINES = 500
"""A log with more such lines is shown as it is, since comparing them would be slow."""


def split_contents(log: str) -> tuple[str, Node]:
    """Return the log without the two texts, and those side by side. A log that lacks one stays whole."""
    lines: dict[str, list[str]] = {"expected": [], "actual": []}
    for side, line in _CONTENT_LINE.findall(log):
        lines[side].append(line)
    expected, actual = lines["expected"], lines["actual"]
    if not (expected and actual) or len(expected) + len(actual) > _MAX_LINES:
        return log, None
    sides = _side("Expected", expected, actual), _side("Actual", actual, expected)
    return _CONTENT_LINE.sub("", log), h("div.texts", sides)


def _side(title: str, lines: Sequence[str], others: Sequence[str]) -> Node:
    text = quiet("empty") if lines == [""] else _marked(lines, others)
    return h("div", h("div.who", title), h("pre.log", text))


def _marked(lines: Sequence[str], others: Sequence[str]) -> Iterator[Node]:
    """Yield the lines, and highlight those that the other side lacks. An empty one shows as a space."""
    shared: set[int] = set()
    for start, _, size in SequenceMatcher(None, lines, others, autojunk=False).get_matching_blocks():
        shared.update(range(start, start + size))
    for index, line in enumerate(lines):
        yield line if index in shared else h("mark", line or " ")
        yield "\n"
