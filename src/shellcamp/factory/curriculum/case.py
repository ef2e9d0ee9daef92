"""What the families are written with: a source of random material, and the description of a terminal case.

A case lists the files that the workspace starts with and the changes that must have been made at the end.
`verifier.py` turns those two into the task's test script.
"""

import gzip
import io
import random
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

CaseT = TypeVar("CaseT")

_WORDS = """
acorn amber anchor apple arrow atlas autumn badge bamboo banner basket beacon berry birch blossom bottle
bridge bronze budget butter cabin cactus camera candle canyon carbon carpet castle cedar cherry circle
cliff cloud clover coast cobalt coffee comet copper coral cotton crystal delta desert diamond dolphin
dragon eagle earth ember engine falcon feather fern field flame forest fossil frost galaxy garden garlic
ginger glacier granite grape harbor hazel helmet honey horizon island ivory jacket jade jungle kettle
ladder lake lantern lemon lily lion lunar magnet mango maple marble meadow melon meteor mint mirror
monkey moss nectar nickel north oak ocean olive onion orange orbit otter palace panda pearl pebble pencil
pepper piano pilot pine planet plum pocket pond poppy prism puzzle quartz rabbit radar raven reef ribbon
river robin rocket ruby saddle salmon sand shadow silver snow solar spark spider spring stone storm sugar
summer sunset swan temple thunder tiger timber tomato tower tulip tunnel turtle valley velvet violet
walnut whale wheat willow window winter wolf zebra
"""
WORDS = tuple(_WORDS.split())
SUFFIXES = (".txt", ".md", ".log", ".csv", ".dat", ".cfg")


@dataclass(frozen=True)
class WorkspaceFile:
    """A file that is not text, or whose mode matters. Any other file is given as a plain string."""

    content: str | bytes
    mode: int | None = None
    """The file's permissions. With None, the verifier accepts any."""


@dataclass(frozen=True)
class Symlink:
    """A symbolic link that must lead to `target`."""

    target: str


@dataclass(frozen=True)
class EmptyFolder:
    """A folder with nothing in it. Other folders follow from the paths of their files."""


@dataclass(frozen=True)
class CustomChecked:
    """A path that must exist. Its content, and all below it, is left to the case's own `checks`."""


Entry = str | WorkspaceFile | Symlink | EmptyFolder | CustomChecked
"""What the verifier can expect at a path. A string is the content of a text file."""


@dataclass(frozen=True)
class TerminalCase:
    """One drawn terminal task: its instruction, its workspace, its solution and the expected result."""

    instruction: str
    files: Mapping[str, str | WorkspaceFile]
    """The workspace at the start, by path."""
    turns: Sequence[str]
    """The solution. A new turn starts where the next command depends on what was shown."""
    changes: Mapping[str, Entry | None]
    """How the workspace must differ at the end. None means that a path is gone. Other differences fail."""
    checks: Sequence[str] = ()
    """Bash conditions that must hold too."""
    env: Mapping[str, str] = field(default_factory=dict)
    """The environment variables of the task's sandbox."""


class Draw(random.Random):
    """A seeded source of random material for one case. No word comes twice, so names never clash."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._words = self.sample(WORDS, len(WORDS))

    def word(self) -> str:
        """Draw a word that this case has not used yet."""
        return self._words.pop()

    def words(self, low: int, high: int) -> list[str]:
        """Draw from `low` to `high` unused words, both ends included."""
        return [self.word() for _ in range(self.randint(low, high))]

    def name(self, suffix: str = "") -> str:
        """Draw a file name. Its suffix is drawn too, unless one is given."""
        return self.word() + (suffix or self.choice(SUFFIXES))

    def text(self) -> str:
        """Draw the content of a small file: two or three lines of one word each."""
        return lines(self.words(2, 3))

    def distractors(self, mode: int | None = None) -> dict[str, str | WorkspaceFile]:
        """Draw two or three files that the agent must leave alone."""
        return {self.name(): WorkspaceFile(self.text(), mode) for _ in range(self.randint(2, 3))}

    def phrase(self, *phrasings: str) -> str:
        """Choose one of several ways to say the same thing."""
        return self.choice(phrasings)


Family = Callable[[Draw], TerminalCase]
"""A family of terminal tasks, which is a function that draws one case."""


def families_of_tier(
    tier: int, functions: Sequence[Callable[[Draw], CaseT]]
) -> dict[str, tuple[int, Callable[[Draw], CaseT]]]:
    """Make a table of families with their tier. The function `copy_file` is the family `copy-file`."""
    return {function.__name__.replace("_", "-"): (tier, function) for function in functions}


def lines(items: Sequence[object]) -> str:
    """Return a text that has one line for each item."""
    return "".join(f"{item}\n" for item in items)


def script(*commands: str, mode: int = 0o755) -> WorkspaceFile:
    """Make a bash script that runs these commands."""
    return WorkspaceFile(lines(["#!/bin/bash", *commands]), mode)


def executable_check(path: str) -> str:
    """Return a bash condition that holds if a file's owner can run it, and the other digits are 5 at most."""
    return f"[[ $(stat -c %a {path}) == [57][0-5][0-5] ]]"


def tarball(files: Mapping[str, str]) -> WorkspaceFile:
    """Make a `.tar.gz` of these text files, whose bytes are the same on every machine."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    # Level 0 stores the data without compressing it, so the bytes do not depend on the zlib in use.
    packed = gzip.compress(buffer.getvalue(), compresslevel=0, mtime=1)
    return WorkspaceFile(packed)


def quote(text: str) -> str:
    """Quote a text for bash on one line, so that an editor's handling of line ends cannot change it."""
    return "$'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"
