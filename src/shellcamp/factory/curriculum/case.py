"""What a family draws: a workspace, an instruction, a solution, and the workspace as it should end."""

import gzip
import io
import random
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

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
    """A file whose mode matters, or that is not text."""

    content: str | bytes
    mode: int | None = None


@dataclass(frozen=True)
class Symlink:
    target: str


@dataclass(frozen=True)
class EmptyFolder:
    """Only needed for an empty one."""


@dataclass(frozen=True)
class CustomChecked:
    """A path, with all below it, that the case's own checks look after."""


Entry = str | WorkspaceFile | Symlink | EmptyFolder | CustomChecked


@dataclass(frozen=True)
class TerminalCase:
    instruction: str
    files: Mapping[str, str | WorkspaceFile]
    turns: Sequence[str]
    """The solution. A new turn starts where the next command depends on what was shown."""
    changes: Mapping[str, Entry | None]
    """How the workspace must differ at the end. None: gone. Any other difference fails."""
    checks: Sequence[str] = ()
    """Bash conditions that must hold too."""
    env: Mapping[str, str] = field(default_factory=dict)


class Draw(random.Random):
    """Random material for one case. No word comes twice, so names never clash."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._words = self.sample(WORDS, len(WORDS))

    def word(self) -> str:
        return self._words.pop()

    def words(self, low: int, high: int) -> list[str]:
        return [self.word() for _ in range(self.randint(low, high))]

    def name(self, suffix: str = "") -> str:
        return self.word() + (suffix or self.choice(SUFFIXES))

    def text(self) -> str:
        return lines(self.words(2, 3))

    def distractors(self, mode: int | None = None) -> dict[str, str | WorkspaceFile]:
        """Files that the agent must leave alone."""
        return {self.name(): WorkspaceFile(self.text(), mode) for _ in range(self.randint(2, 3))}

    def phrase(self, *phrasings: str) -> str:
        return self.choice(phrasings)


Family = Callable[[Draw], TerminalCase]


def lines(items: Sequence[object]) -> str:
    return "".join(f"{item}\n" for item in items)


def script(*commands: str, mode: int = 0o755) -> WorkspaceFile:
    return WorkspaceFile(lines(["#!/bin/bash", *commands]), mode)


def tarball(files: Mapping[str, str]) -> WorkspaceFile:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    # Stored, not compressed, so that the bytes do not depend on the zlib in use.
    packed = gzip.compress(buffer.getvalue(), compresslevel=0, mtime=1)
    return WorkspaceFile(packed)


def quote(text: str) -> str:
    """For bash, on one line, so that an editor's handling of line ends cannot change it."""
    return "$'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"
