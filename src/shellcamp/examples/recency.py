"""Which examples changed last."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from shellcamp.core.errors import ShellcampError
from shellcamp.examples.finding import Example
from shellcamp.tasks.git import run_git

logger = logging.getLogger(__name__)


def newest_first(examples: Sequence[Example], folder: Path) -> list[Example]:
    """What is not committed comes first, by file time. Files of one commit go by name."""
    try:
        ages = _ages(folder)
    except (ShellcampError, OSError) as error:
        if any(os.path.exists(each / ".git") for each in (folder, *folder.parents)):
            logger.warning("the history cannot be read (%s), so file times order the examples", error)
        ages = {}

    def order(example: Example) -> tuple[int, int, str]:
        age = ages.get(example.path, 0)
        return age, 0 if age else -example.path.stat().st_mtime_ns, example.name

    return sorted(examples, key=order)


def _ages(folder: Path) -> dict[Path, int]:
    """For each unchanged file, how many commits back it last changed. Commit times can tie, or lie."""

    def git(*arguments: str) -> str:
        return os.fsdecode(run_git(folder, "--no-optional-locks", "-c", "log.follow=false", *arguments))

    root = Path(git("rev-parse", "--show-toplevel").removesuffix("\n"))
    plain = ("-z", "--no-renames")
    # No path starts with a slash. With -c, a merge lists the files that it changed itself.
    listing = ("--format=tformat:/", "--name-only", "-c", "--root", "--no-relative", "--no-show-signature")
    ages: dict[Path, int] = {}
    age, first = 0, False
    commits = ("--date-order", "--ignore-missing", "HEAD")  # There may be none yet.
    for word in git("log", *listing, *plain, *commits, "--", ".").split("\0"):
        if word == "/":
            age += 1
        elif word:
            ages.setdefault(root / (word.removeprefix("\n") if first else word), age)
        first = word == "/"
    for word in git("status", "--porcelain", "--untracked-files=all", *plain, "--", ".").split("\0"):
        ages.pop(root / word[3:], None)
    return ages
