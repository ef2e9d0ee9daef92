"""Find the line of a log that says why a command failed, and shorten logs without losing that line."""

import re

from shellcamp.core.text import head_and_tail

_LINE_CHARACTERS = 300
_TOOL_ERROR = re.compile(
    r"^(?:#\d+ [\d.]+ )?\s*(?:E: |(?:ERROR|[Ee]rror|[Ff]atal|FATAL)\b[^\s:]*:|\u00d7 |npm (?:ERR!|error) code"
    r"|[\w.]*(?:Error|Exception): |wget: )"
    r"|curl: \(\d+\)|: (?:fatal )?error:|Fatal Python error|Segmentation fault|\bKilled\b"
)
"""How apt, pip, uv, npm, curl, compilers and Python report an error, perhaps after BuildKit's prefix."""
_SHELL_ERROR = re.compile(
    r": (?:command )?not found|No such file or directory|Permission denied|No space left|No module named"
)
"""How the shell and the system report that something is missing or not allowed."""
_BUILDER_SUMMARY = re.compile(r"Error: building at STEP|ERROR: (?:process |failed to (?:solve|build))")
"""An image builder ends with one of these, which says only that a step failed."""


def fatal_line(log: str) -> str:
    """Return the last error that a tool printed, else the shell's last error, else an empty string.

    The shell's errors rank lower because they tend to follow from a tool's, as `uvx: command not found`
    follows from a failed download.
    """
    lines = [line[:_LINE_CHARACTERS] for line in reversed(log.splitlines())]
    for pattern in (_TOOL_ERROR, _SHELL_ERROR):
        for line in lines:
            if pattern.search(line) and not _BUILDER_SUMMARY.search(line):
                return line.strip()
    return ""


def shorten_log(log: str, limit: int) -> str:
    """Keep about `limit` characters from the two ends of a log, and its fatal line wherever that stands."""
    if len(log) <= limit:
        return log
    shortened = head_and_tail(log, limit)
    fatal = fatal_line(log)
    if fatal_line(shortened) == fatal:
        return shortened
    return head_and_tail(log, limit, between=fatal)
