"""What the steps of making a task from a repository hand to each other."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from shellcamp.core.task import Record

WORKSPACE, USER, UID = "/workspace", "agent", 4242


class TreeFile(NamedTuple):
    data: bytes
    executable: bool = False

    @property
    def text(self) -> str:
        return self.data.decode(errors="surrogateescape")


Tree = Mapping[str, TreeFile]
"""A commit's files, by path."""


def text_of(tree: Tree, path: str) -> str:
    return tree[path].text if path in tree else ""


def with_texts(tree: Tree, texts: Mapping[str, str | None]) -> Tree:
    """None removes a file."""
    changed = {
        path: TreeFile(text.encode(errors="surrogateescape"), path in tree and tree[path].executable)
        for path, text in texts.items()
        if text is not None
    }
    return {path: file for path, file in tree.items() if path not in texts} | changed


def differing(one: Tree, other: Tree) -> list[str]:
    return sorted(
        path
        for path in {*one, *other}
        if not (path in one and path in other and one[path][0] == other[path][0])
    )


class Rejected(Exception):
    """This change or mutant gives no task. docs/mining.md lists the reasons."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class ProjectOverrides(Record):
    """What the user says in place of, or on top of, the packaging files."""

    base: str = ""
    require: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    build: tuple[str, ...] = ()
    env: dict[str, str] = {}
    sources: tuple[str, ...] = ()
    tests: tuple[str, ...] = ()
    gpus: int = 0
    memory_mb: int = 2048
    test_seconds: float = 10


class PytestResult(Record):
    """Of one test."""

    outcome: Literal["passed", "failed", "skipped", "hung"]
    seconds: float = 0
    seen: str = ""
    """The exception, or why it was skipped."""
    at: str = ""
    """The test's line that failed."""
    values: dict[str, str] = {}
    """Its parameters. Only from a run that watches files, as are the lines that it ran in them."""
    lines: dict[str, list[int]] = {}


class PytestReport(Record):
    results: dict[str, PytestResult]
    broken: dict[str, str]
    """Why a file's tests could not be collected. The key "" stands for all files."""
    status: int | None

    @property
    def passing(self) -> list[str]:
        return [name for name, result in self.results.items() if result.outcome == "passed"]

    def of(self, name: str) -> PytestResult | None:
        """None for a test that was not reached."""
        error = self.broken.get(file_of(name)) or self.broken.get("")
        return self.results.get(name) or (PytestResult(outcome="failed", seen=error) if error else None)


def file_of(test: str) -> str:
    return test.partition("::")[0]


def function_of(test: str) -> str:
    """A test's id without its parameters."""
    return test.partition("[")[0]
