"""The draft of a task, and the choice of the tests that grade it.

A fail-to-pass test fails on the unsolved files and passes on the solved ones. A pass-to-pass test passes
on both, and so shows that a solution broke nothing.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shellcamp.factory.mine.image import ProjectImage
from shellcamp.factory.mine.patch import Patch
from shellcamp.factory.mine.records import PytestReport, PytestResult, Tree, function_of

MAX_PASS_TO_PASS = 40
MAX_CASES = 4
"""The most cases of one parametrized function among the pass-to-pass tests."""
_QUICK_SECONDS = 0.15
_MIN_PASS_TO_PASS = 3  # This many of the quickest tests are kept, even if they are slow.
_SHOWN_CHARACTERS = 240
_NEEDS = {
    "a GPU": r"\bCUDA\b|NVIDIA|\bGPU\b|accelerator",
    "the network": r"[Nn]ame resolution|Network is unreachable|ConnectError|ConnectionError|couldn't connect"
    r"|OfflineModeIsEnabled|Name or service not known",
    "a package": r"No module named|PackageNotFoundError|could not import|fixture '\w+' not found",
    "more time": r"takes more than",
}
"""What a test may lack in the sandbox, each with the errors that show it."""


@dataclass(frozen=True)
class TaskDraft:
    """All that a task is written from, whether it comes from a change or from a bug."""

    image: ProjectImage
    patch: Patch
    """The solution. Both of its trees hold the hidden tests."""
    workspace: Tree
    """The files that the agent starts with."""
    failing: Mapping[str, PytestResult]
    """The fail-to-pass tests, with their results on the unsolved files."""
    passing: Sequence[str]
    """The pass-to-pass tests."""
    traces: Mapping[str, PytestResult]
    """The fail-to-pass tests that can serve as examples, with the lines that they run on the solved files."""
    hunk_tests: Sequence[str] = ()
    """For each hunk of the solution, a test that fails without it, where one is known."""
    message: str = ""
    """The authors' description of the change. A bug has none."""
    notes: Sequence[str] = ()
    """Remarks for the user, such as why some tests were left out."""


def fail_to_pass(solved: PytestReport, unsolved: PytestReport) -> dict[str, PytestResult]:
    """Return the fail-to-pass tests, each with its result on the unsolved files.

    A test that hangs there is left out, since it would hold up the grading of every wrong answer.
    """
    failing = {}
    for test in solved.passing:
        result = unsolved.result_of(test)
        if result and result.outcome == "failed":
            failing[test] = result
    return failing


def pass_to_pass(solved: PytestReport, unsolved: PytestReport, functions: Sequence[str]) -> list[str]:
    """Choose quick pass-to-pass tests, a few cases of each function, in the order of `functions`."""
    rank = {function: index for index, function in enumerate(functions)}
    passing_unsolved = set(unsolved.passing)
    passing_both = [test for test in solved.passing if test in passing_unsolved]
    cases: Counter[str] = Counter()
    seconds = {}
    for test in sorted(passing_both, key=lambda test: rank.get(function_of(test), 0)):
        cases[function_of(test)] += 1
        if cases[function_of(test)] <= MAX_CASES:
            seconds[test] = unsolved.results[test].seconds
    quickest = sorted(seconds, key=lambda test: seconds[test])[:_MIN_PASS_TO_PASS]
    chosen = [test for test in seconds if test in quickest or seconds[test] < _QUICK_SECONDS]
    return chosen[:MAX_PASS_TO_PASS]


def explain_failures(solved: PytestReport, functions: Sequence[str]) -> list[str]:
    """Say why tests of these functions do not pass even on the solved files, in one line for each cause."""
    errors = list(solved.broken.values())
    errors += [result.seen for test, result in solved.results.items() if function_of(test) in functions]
    errors_by_cause: dict[str, list[str]] = {}
    for error in errors:
        if error:
            errors_by_cause.setdefault(_cause(error), []).append(error)
    lines = []
    for cause, similar in errors_by_cause.items():
        example = " ".join(similar[0].split())[:_SHOWN_CHARACTERS]
        lines.append(f"{len(similar)} failed or skipped on the solved files {cause}: {example}")
    return lines


def _cause(error: str) -> str:
    for need, pattern in _NEEDS.items():
        if re.search(pattern, error):
            return f"for want of {need}"
    return "for another reason"
