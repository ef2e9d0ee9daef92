"""The values that the steps of mining hand to each other: files, the user's overrides and test results.

A test is named by its pytest id throughout, such as `tests/test_a.py::TestB::test_c[case]`.
"""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from shellcamp.core.task import Record

WORKSPACE = "/workspace"
"""Where the project lies in a task's sandbox."""
USER = "agent"
"""The ordinary user as whom both the agent and the tests run."""
UID = 4242


class TreeFile(NamedTuple):
    """One file of a commit."""

    data: bytes
    executable: bool = False

    @property
    def text(self) -> str:
        """The content as text. Bytes that are not UTF-8 survive when `with_texts` encodes it again."""
        return self.data.decode(errors="surrogateescape")

    @property
    def mode(self) -> int:
        """The permissions that the file gets when it is written."""
        return 0o755 if self.executable else 0o644


Tree = Mapping[str, TreeFile]
"""A commit's files, by path."""


def text_of(tree: Tree, path: str) -> str:
    """Return the text of a file, or an empty text if the tree lacks the file."""
    return tree[path].text if path in tree else ""


def with_texts(tree: Tree, texts: Mapping[str, str | None]) -> Tree:
    """Return a copy of a tree in which these files have new texts. A text of None removes the file."""
    changed = {path: file for path, file in tree.items() if path not in texts}
    for path, text in texts.items():
        if text is not None:
            executable = path in tree and tree[path].executable
            changed[path] = TreeFile(text.encode(errors="surrogateescape"), executable)
    return changed


def differing_paths(one: Tree, other: Tree) -> list[str]:
    """Return the paths that only one tree has, or whose content differs. File modes are not compared."""
    return sorted(
        path
        for path in {*one, *other}
        if path not in one or path not in other or one[path].data != other[path].data
    )


class Rejected(Exception):
    """This change or seeded bug gives no task.

    `reason` is a short name such as `too_large`, from the list in docs/mining.md. `detail` is the message.
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class ProjectOverrides(Record):
    """What the user's options say about a project, in place of its packaging files or on top of them."""

    base: str = ""
    """The image to build on. By default it is a slim Python of a version that the project allows."""
    require: tuple[str, ...] = ()
    """Requirements to install, each in place of any declared one of the same name."""
    without: tuple[str, ...] = ()
    """The names of requirements to leave out."""
    extras: tuple[str, ...] = ()
    """Further extras or dependency groups to install."""
    setup: tuple[str, ...] = ()
    """Commands that run in the image before pip does."""
    build: tuple[str, ...] = ()
    """Commands that run in the workspace, once the project's files are there."""
    env: dict[str, str] = {}
    """Environment variables for the agent and the tests."""
    sources: tuple[str, ...] = ()
    """The paths of the project's packages and modules. By default they are looked for."""
    tests: tuple[str, ...] = ()
    """The folders of the tests. By default, tests are recognised by their names."""
    gpus: int = 0
    memory_mb: int = 2048
    test_seconds: float = 10
    """A test that takes longer than this counts as hung."""


class PytestResult(Record):
    """What became of one test, as inside/grade.py reports it."""

    outcome: Literal["passed", "failed", "skipped", "hung"]
    seconds: float = 0
    seen: str = ""
    """The exception that the test raised, or the reason why it was skipped."""
    at: str = ""
    """The line of the test's code at which it failed."""
    values: dict[str, str] = {}
    """The repr of each of the test's parameters. Only a run that watches files records them."""
    lines: dict[str, list[int]] = {}
    """The numbers of the lines that the test ran, for each watched file."""


class PytestReport(Record):
    """What became of all the tests of one run."""

    results: dict[str, PytestResult]
    broken: dict[str, str]
    """Why a file's tests could not be collected. The key "" stands for all files."""
    status: int | None
    """pytest's exit status, or None if pytest did not get to its end."""

    @property
    def passing(self) -> list[str]:
        """The tests that passed, in the order in which they ran."""
        return [test for test, result in self.results.items() if result.outcome == "passed"]

    def result_of(self, test: str) -> PytestResult | None:
        """Return a test's result, or None if it was not reached. The tests of a broken file have failed."""
        if test in self.results:
            return self.results[test]
        error = self.broken.get(file_of(test)) or self.broken.get("")
        if error:
            return PytestResult(outcome="failed", seen=error)
        return None


def file_of(test: str) -> str:
    """Return the path of the file that holds a test."""
    return test.partition("::")[0]


def function_of(test: str) -> str:
    """Return a test's id without its parameters, which is the id of its function."""
    return test.partition("[")[0]


def functions_of(tests: Iterable[str]) -> list[str]:
    """Return the functions of these tests, once each and in the tests' order."""
    return list(dict.fromkeys(map(function_of, tests)))
