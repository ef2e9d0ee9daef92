"""What a task's instruction and tests speak of, read from their text."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from shellcamp.core.files import decode
from shellcamp.core.task import Step

MAX_FILE_BYTES = 1 << 20
_NAME = r"[\w.+@-]*[\w+]"
_PATH = re.compile(
    rf"(?<![\w:/.$}}~-])(?:/|\./)?{_NAME}(?:/{_NAME})*/?",
)
# With spaces or apostrophes. A word that starts another path or an option makes it a command.
_QUOTED_PATH = re.compile(r"""([`"'])(/(?:[\w/.+@'-]|(?<!\.sh)(?<!\.py) (?![/-]))+?\.[A-Za-z]\w{0,7})\1""")
_FILE = re.compile(r"/|\w\.[A-Za-z]\w{0,7}$|^\.\w")
_SYSTEM = re.compile(
    r"/(proc|sys|dev|logs|tests|solution|bin|sbin|lib\w*|usr/(s?bin|lib\w*|include))(/|$)"
    r"|/(usr|usr/local|usr/local/bin|usr/share|etc|var|var/lib|var/log|run)?$"
)
_CODE = re.compile(
    r"\.(py|sh|bash|[cm]?js|ts|tsx|jsx|c|h|cc|cpp|hpp|rs|go|java|kt|rb|pl|php|lua|r|jl|sql|awk)$", re.I
)


def is_system(path: str) -> bool:
    return bool(_SYSTEM.match(path))


def is_code(path: str, data: bytes | None = None) -> bool:
    return bool(_CODE.search(path)) or (data or b"").startswith(b"#!")


def below(path: str, folders: Iterable[str]) -> bool:
    return any(path.startswith(folder.rstrip("/") + "/") for folder in folders)


def as_text(data: bytes | None) -> str | None:
    try:
        return None if data is None or b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def read_folders(folders: Iterable[Path]) -> dict[str, str]:
    """Their text files, by relative path."""
    found = {}
    for folder in folders:
        for file in sorted(folder.rglob("*")):
            small = file.is_file() and not file.is_symlink() and file.stat().st_size <= MAX_FILE_BYTES
            if small and (text := as_text(file.read_bytes())):
                found[str(file.relative_to(folder))] = decode(text.encode())
    return found


def has_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-]|\.\w)", text))


def _paths(text: str) -> list[str]:
    """Words that look like paths, and single words in quotes."""
    quoted = re.findall(r"(?:[`'\"]|\b(?:file|named|called) )([\w-]+)(?![\w/-]|\.\w)", text)
    odd = [hit[2] for hit in _QUOTED_PATH.finditer(text)]
    return list(dict.fromkeys([*filter(_FILE.search, _PATH.findall(text)), *quoted, *odd]))


@dataclass(frozen=True)
class Mentions:
    instruction: str
    tests: dict[str, str]
    solution: dict[str, str]
    workdir: str

    @staticmethod
    def of(step: Step, workdir: str) -> "Mentions":
        bundled = step.separate and step.separate.dockerfile
        tests = step.tests or ([bundled.parent] if bundled else [])
        return Mentions(step.instruction, read_folders(tests), read_folders([step.solution]), workdir)

    @cached_property
    def checks(self) -> str:
        """The tests' code, without their data."""
        return "\n".join(text for name, text in self.tests.items() if is_code(name, text.encode()))

    def _resolved(self, words: Iterable[str], folders: Iterable[str]) -> list[str]:
        places = list(dict.fromkeys([self.workdir, *folders]))
        paths = (posixpath.normpath(posixpath.join(place, word)) for word in words for place in places)
        return [path for path in dict.fromkeys(paths) if not is_system(path)]

    @cached_property
    def named(self) -> list[str]:
        """By the instruction."""
        return self._resolved(_paths(self.instruction), ())

    @cached_property
    def tested(self) -> list[str]:
        """By the tests. A relative name may lie in any folder that they change to or join with."""
        words = _paths(self.checks)
        folders = [word for word in words if word.startswith("/") and "." not in word and not is_system(word)]
        return self._resolved(words, folders[:6])

    @cached_property
    def roots(self) -> list[str]:
        """Where the work may be."""
        words = [word for word in _paths(f"{self.instruction}\n{self.checks}") if word.startswith("/")]
        paths = [self.workdir, *self.named, *self._resolved(words, ())]
        wide = {path if is_system(parent := posixpath.dirname(path)) else parent for path in paths}
        wide = {path for path in wide if not is_system(path)}
        return sorted(path for path in wide if not below(path, wide))[:200]

    def names(self, path: str) -> bool:
        """By its path, or by its name if that has an extension and is not the end of another path."""
        name = posixpath.basename(path)
        elsewhere = re.sub(rf"(?<![\w$}}>~.*])/[\w./-]*/{re.escape(name)}", "", self.instruction)
        whole = path in self.named or ("." in name and has_word(self.instruction, path))
        return whole or ("." in name and has_word(elsewhere, name))

    def says(self, pattern: str) -> bool:
        return bool(re.search(rf"\b(?:{pattern})\b", self.instruction, re.I))

    @property
    def about_git(self) -> bool:
        return self.says("git|commits?|committed|branch(es)?|stash(ed)?|reflog|rebase|cherry-pick")
