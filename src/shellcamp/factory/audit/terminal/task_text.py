"""Read a terminal task as text: the paths that its instruction and tests name, and its files for a model.

Nothing here runs a task or understands it. Paths are recognised by how they look, so a list of them may hold
words that are no paths at all.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from shellcamp.core.files import decode
from shellcamp.core.task import Step
from shellcamp.core.text import head_and_tail

MAX_FILE_BYTES = 1 << 20
"""The size of the largest file whose content an audit reads."""

_MAX_TEST_FOLDERS = 6
_MAX_WORK_FOLDERS = 200

_NAME = r"[\w.+@-]*[\w+]"
_PATH_OR_WORD = re.compile(rf"(?<![\w:/.$}}~-])(?:/|\./)?{_NAME}(?:/{_NAME})*/?")
_LOOKS_LIKE_FILE = re.compile(r"/|\w\.[A-Za-z]\w{0,7}$|^\.\w")
"""Matches a word that has a slash, an extension or a leading dot."""
_INTRODUCED_NAME = re.compile(r"(?:[`'\"]|\b(?:file|named|called) )([\w-]+)(?![\w/-]|\.\w)")
"""Matches a single word after a quotation mark, or after "file", "named" or "called"."""
_QUOTED_PATH = re.compile(r"""([`"'])(/(?:[\w/.+@'-]|(?<!\.sh)(?<!\.py) (?![/-]))+?\.[A-Za-z]\w{0,7})\1""")
"""Matches a path in quotes, which may hold spaces. With an option or a second path it is a command."""
_SYSTEM_PATH = re.compile(
    r"/(proc|sys|dev|logs|tests|solution|bin|sbin|lib\w*|usr/(s?bin|lib\w*|include))(/|$)"
    r"|/(usr|usr/local|usr/local/bin|usr/share|etc|var|var/lib|var/log|run)?$"
)
"""Matches all that lies in the folders of the first line, and only the folders themselves of the second."""
_CODE_SUFFIX = re.compile(
    r"\.(py|sh|bash|[cm]?js|ts|tsx|jsx|c|h|cc|cpp|hpp|rs|go|java|kt|rb|pl|php|lua|r|jl|sql|awk)$", re.I
)


def is_code(path: str, data: bytes | None = None) -> bool:
    """Tell whether a file is source code, going by its extension or by a `#!` at the start of `data`."""
    return bool(_CODE_SUFFIX.search(path)) or (data or b"").startswith(b"#!")


def is_below(path: str, folders: Iterable[str]) -> bool:
    """Tell whether the path lies inside one of the folders, at any depth."""
    return any(path.startswith(folder.rstrip("/") + "/") for folder in folders)


def as_text(data: bytes | None) -> str | None:
    """Decode a file's content as UTF-8. Return None if there is no content, or if it is not text."""
    if data is None or b"\0" in data:
        return None
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def has_word(text: str, word: str) -> bool:
    """Tell whether the text holds the word or path on its own, and not as part of a longer name."""
    return bool(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-]|\.\w)", text))


@dataclass(frozen=True)
class TaskText:
    """The instruction, tests and solution of one step, and what can be told from their wording."""

    instruction: str
    tests: dict[str, str]
    """The text files of the tests, by relative path."""
    solution: dict[str, str]
    """The text files of the solution, by relative path."""
    workdir: str
    """The agent's working folder, in which relative paths are taken to lie."""

    @staticmethod
    def of(step: Step, workdir: str) -> "TaskText":
        """Read a step's files. A separate verifier may have its tests beside its Dockerfile."""
        test_folders: Iterable[Path] = step.tests
        if not step.tests and step.separate and step.separate.dockerfile:
            test_folders = [step.separate.dockerfile.parent]
        tests, solution = _read_text_files(test_folders), _read_text_files([step.solution])
        return TaskText(step.instruction, tests, solution, workdir)

    @property
    def solve_script(self) -> str:
        """The text of solve.sh, which is empty if there is none."""
        return self.solution.get("solve.sh", "")

    @property
    def whole_solution(self) -> str:
        """The text of all the solution's files."""
        return "\n".join(self.solution.values())

    @cached_property
    def test_code(self) -> str:
        """The code of all the tests, without their data files."""
        return "\n".join(text for name, text in self.tests.items() if is_code(name, text.encode()))

    @property
    def tests_use_python(self) -> bool:
        """Whether the tests' code mentions Python or pytest."""
        return bool(re.search(r"python|pytest", self.test_code))

    @property
    def is_about_git(self) -> bool:
        """Whether the instruction speaks of git."""
        return self.says("git|commits?|committed|branch(es)?|stash(ed)?|reflog|rebase|cherry-pick")

    @cached_property
    def instruction_paths(self) -> list[str]:
        """The absolute paths that the instruction may name."""
        return self._absolute(_possible_paths(self.instruction))

    @cached_property
    def test_paths(self) -> list[str]:
        """The absolute paths that the tests may name. A relative name may lie in any folder they name."""
        words = _possible_paths(self.test_code)
        absolute = [word for word in words if word.startswith("/")]
        folders = [path for path in absolute if "." not in path and not _is_system(path)]
        return self._absolute(words, folders[:_MAX_TEST_FOLDERS])

    @cached_property
    def work_folders(self) -> list[str]:
        """The outermost folders in which the agent's work may lie.

        Each path stands for its parent, or for itself if the parent is one of the system's folders.
        """
        words = _possible_paths(f"{self.instruction}\n{self.test_code}")
        absolute = self._absolute(word for word in words if word.startswith("/"))
        folders = set()
        for path in (self.workdir, *self.instruction_paths, *absolute):
            parent = posixpath.dirname(path)
            if not _is_system(parent):
                folders.add(parent)
            elif not _is_system(path):
                folders.add(path)
        return sorted(folder for folder in folders if not is_below(folder, folders))[:_MAX_WORK_FOLDERS]

    def names(self, path: str) -> bool:
        """Tell whether the instruction names a file, by its path or by its name.

        The name alone counts only if it has a dot, and is not the end of another absolute path.
        """
        if path in self.instruction_paths:
            return True
        name = posixpath.basename(path)
        if "." not in name:
            return False
        absolute_path_to_name = rf"(?<![\w$}}>~.*])/[\w./-]*/{re.escape(name)}"
        without_paths = re.sub(absolute_path_to_name, "", self.instruction)
        return has_word(self.instruction, path) or has_word(without_paths, name)

    def says(self, pattern: str) -> bool:
        """Tell whether a regular expression matches whole words of the instruction, in any letter case."""
        return bool(re.search(rf"\b(?:{pattern})\b", self.instruction, re.I))

    def _absolute(self, words: Iterable[str], folders: Iterable[str] = ()) -> list[str]:
        """Resolve each word in the working folder and in `folders`, and leave out the system's paths."""
        bases = list(dict.fromkeys([self.workdir, *folders]))
        paths = []
        for word in words:
            paths += [posixpath.normpath(posixpath.join(base, word)) for base in bases]
        return [path for path in dict.fromkeys(paths) if not _is_system(path)]


def _is_system(path: str) -> bool:
    """Tell whether the path belongs to the system or to the verifier, and so is no place for the work."""
    return bool(_SYSTEM_PATH.match(path))


def _possible_paths(text: str) -> list[str]:
    """List the words of a text that look like paths, and the single words that may name a file."""
    paths = [word for word in _PATH_OR_WORD.findall(text) if _LOOKS_LIKE_FILE.search(word)]
    paths += _INTRODUCED_NAME.findall(text)
    paths += [path for _, path in _QUOTED_PATH.findall(text)]
    return list(dict.fromkeys(paths))


def _read_text_files(folders: Iterable[Path]) -> dict[str, str]:
    """Read the text files below the folders, by relative path. Links, empty and large files are skipped."""
    texts = {}
    for folder in folders:
        for file in sorted(folder.rglob("*")):
            if not file.is_file() or file.is_symlink() or file.stat().st_size > MAX_FILE_BYTES:
                continue
            if text := as_text(file.read_bytes()):
                texts[str(file.relative_to(folder))] = decode(text.encode())
    return texts


# The rest of this module shows a task to a model.

_SHOWN_PARTS = ("instruction.md", "task.toml", "steps", "tests", "solution", "environment")
_SHOWN_FIRST = ("instruction.md", "task.toml", "test.sh", "solve.sh", "Dockerfile")
_TASK_CHARACTERS = 48_000
_FILE_CHARACTERS = 12_000
_QUOTING_CHARACTERS = 50  # The marks around each file take about this many.
_MAX_LISTED = 200


def files_for_model(task: Path) -> dict[str, str]:
    """Return the text of a task's files by relative path, cut to fit a prompt. The rest are only listed."""
    shown: dict[str, str] = {}
    listed = []
    room = _TASK_CHARACTERS
    for file in sorted(_files_of(task), key=lambda file: file.name not in _SHOWN_FIRST):
        name = str(file.relative_to(task))
        size = file.stat().st_size
        text = as_text(file.read_bytes()) if size <= MAX_FILE_BYTES and room > 0 else None
        if text is None:
            listed.append(f"{name} ({size} bytes)")
        else:
            shown[name] = head_and_tail(decode(text.encode()), _FILE_CHARACTERS)
            room -= len(shown[name]) + len(name) + _QUOTING_CHARACTERS
    if len(listed) > _MAX_LISTED:
        listed[_MAX_LISTED:] = [f"and {len(listed) - _MAX_LISTED} more"]
    if listed:
        shown["files that are not shown"] = "\n".join(listed)
    return shown


def _files_of(task: Path) -> Iterator[Path]:
    """Yield a task's files, without `.git`. Links inside a part may point to the host, and are skipped."""
    for part in _SHOWN_PARTS:
        if (task / part).is_file():
            yield task / part
        for parent, folders, names in os.walk(task / part):
            folders[:] = sorted(name for name in folders if name != ".git")
            for name in sorted(names):
                file = Path(parent, name)
                if file.is_file() and not file.is_symlink():
                    yield file
