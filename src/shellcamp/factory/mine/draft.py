"""Which tests tell the solved files from the unsolved, and which must go on passing."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shellcamp.factory.mine.image import ProjectImage
from shellcamp.factory.mine.patch import Patch
from shellcamp.factory.mine.records import PytestReport, PytestResult, Tree, function_of

MAX_KEPT_TESTS, MAX_CASES = 40, 4
_LEAST_KEPT, _KEPT_SECONDS = 3, 0.15
_NEEDS = {
    "a GPU": r"\bCUDA\b|NVIDIA|\bGPU\b|accelerator",
    "the network": r"[Nn]ame resolution|Network is unreachable|ConnectError|ConnectionError|couldn't connect"
    r"|OfflineModeIsEnabled|Name or service not known",
    "a package": r"No module named|PackageNotFoundError|could not import|fixture '\w+' not found",
    "more time": r"takes more than",
}


@dataclass(frozen=True)
class TaskDraft:
    """All that a task is written from."""

    environment: ProjectImage
    patch: Patch
    """Both of its trees have the hidden tests."""
    workspace: Tree
    failing: Mapping[str, PytestResult]
    """The fail-to-pass tests, as they fail."""
    passing: Sequence[str]
    traces: Mapping[str, PytestResult]
    """The fail-to-pass tests that can serve as examples, as they pass."""
    witnesses: Sequence[str] = ()
    message: str = ""
    notes: Sequence[str] = ()


def failures(solved: PytestReport, unsolved: PytestReport) -> dict[str, PytestResult]:
    """A test that hangs is none: it would hold up every run of the verifier."""
    results = ((name, unsolved.of(name)) for name in solved.passing)
    return {name: result for name, result in results if result and result.outcome == "failed"}


def still_passing(solved: PytestReport, unsolved: PytestReport, order: Sequence[str]) -> list[str]:
    """The quick ones, a few cases of each, taken from the functions in `order`."""
    rank, cases = {name: index for index, name in enumerate(order)}, Counter[str]()
    both = set(unsolved.passing).intersection(solved.passing)
    kept: list[str] = []
    for name in sorted(filter(both.__contains__, solved.passing), key=lambda n: rank.get(function_of(n), 0)):
        cases[function_of(name)] += 1
        kept += [name] * (cases[function_of(name)] <= MAX_CASES)
    seconds = {name: unsolved.results[name].seconds for name in kept}
    quickest = sorted(kept, key=seconds.__getitem__)[:_LEAST_KEPT]
    return [name for name in kept if name in quickest or seconds[name] < _KEPT_SECONDS][:MAX_KEPT_TESTS]


def explain_failures(report: PytestReport, functions: Sequence[str]) -> Iterator[str]:
    """Why tests of these functions do not pass even on the solved files, with the need that shows."""
    why = [result.seen for name, result in report.results.items() if function_of(name) in functions]
    groups: dict[str, list[str]] = {}
    for seen in filter(None, [*report.broken.values(), *why]):
        need = next((need for need, pattern in _NEEDS.items() if re.search(pattern, seen)), "")
        groups.setdefault(need, []).append(" ".join(seen.split())[:240])
    for need, said in groups.items():
        what = f"for want of {need}" if need else "for another reason"
        yield f"{len(said)} failed or skipped on the solved files {what}: {said[0]}"
