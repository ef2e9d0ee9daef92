"""Group the rollouts that ended in an error, and so have no reward, by the cause of that error.

`failures.py` does the same for all rollouts that did not pass, and uses the symptoms that are defined here.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shellcamp.core.logs import fatal_line
from shellcamp.core.task import Record
from shellcamp.store.index import Row

_HEADLINE_CHARACTERS = 300
_START_OF_LOG = re.compile(r"; its output:|: (?:Hit|Get|Ign|Err):\d|: Reading package lists|:?\n")
"""Matches where an error's own words end, and the output of a program such as apt begins."""
_INCIDENTAL = re.compile(r"\b(?=\w*\d)\w{8,}\b|\d{4,}|\d+\.\d+|(?<=line )\d+|(?<=process )\d+|\d+ m?s\b")
"""Matches ids, ports, line numbers and times, which differ within one cause. It spares exit codes."""
_LOST_FILES = ("damaged result", "missing result")
"""The kinds of error that name a lost file. They are not merged, so that the report names every file."""
_FOLDERS = re.compile(r"(?<![\w:/])/\S*/")
"""Matches the folders of an absolute path, and leaves the file's name."""


class Symptom(NamedTuple):
    """One line about what went wrong in a rollout."""

    text: str
    key: str
    """What is left of the text without its particulars. Symptoms with one key are counted together."""


class ErrorCause(Record):
    """Errors of one kind whose messages differ only in the task, ids and times."""

    kind: str
    """The kind of error, such as `missing result`. It is `unknown` if the rollout recorded none."""
    cause: str
    """What failed and the fatal or last line of its log, taken from the first rollout with this cause."""
    count: int
    tasks: tuple[str, ...]
    """The names of those rollouts' tasks. For a job of the Harbor framework, they are its trials' folders."""


def error_causes(rows: Iterable[Row]) -> tuple[ErrorCause, ...]:
    """Return the causes of the errors among `rows`, the most frequent first."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    shown: dict[tuple[str, str], str] = {}
    for row in rows:
        if row.reward is not None:
            continue
        kind = row.error_kind or "unknown"
        symptom = describe_error(kind, row.error or "", row.task)
        groups[kind, symptom.key].append(row)
        shown.setdefault((kind, symptom.key), symptom.text)
    causes = [
        ErrorCause(
            kind=key[0],
            cause=shown[key],
            count=len(members),
            tasks=tuple(dict.fromkeys(row.trial.name if row.trial else row.task for row in members)),
        )
        for key, members in groups.items()
    ]
    return tuple(sorted(causes, key=lambda cause: -cause.count))


def describe_error(kind: str, error: str, task: str) -> Symptom:
    """Put a rollout's error into one line: what failed, and the fatal or last line of its log."""
    headline, log = _split(error.removeprefix(f"{kind}: "))
    fatal = fatal_line(log)
    key = headline if kind in _LOST_FILES else general_form(f"{_FOLDERS.sub('', headline)} {fatal}", task)
    later_lines = log.split("\n")[1:]  # The first is the rest of the headline's own line.
    last_line = later_lines[-1] if later_lines else ""
    detail = fatal or last_line[:_HEADLINE_CHARACTERS]
    return Symptom(f"{headline}: {detail}" if detail else headline, key)


def _split(error: str) -> tuple[str, str]:
    """Split an error into what failed and the log that follows, if there is one."""
    lines = error.strip().replace(" | ", "\n")  # The error of a build has its log on one line.
    headline = _START_OF_LOG.split(lines, maxsplit=1)[0]
    return headline[:_HEADLINE_CHARACTERS], lines[len(headline) :]


def general_form(text: str, task: str) -> str:
    """Remove from a message the task's name, and all else that differs between errors of one cause."""
    for name in (task, task.rpartition("/")[2]):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "", text)
    return _INCIDENTAL.sub("", text)
