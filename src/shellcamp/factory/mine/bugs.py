"""Put bugs into a commit, and turn each bug that the tests catch into the draft of a task.

All tests first run once, traced. That run, the baseline, shows which tests cover each line. Bugs are put
only on covered lines, and only a few tests run for each bug.
"""

import hashlib
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from shellcamp.core.seeds import derive_seed
from shellcamp.factory.mine import suite
from shellcamp.factory.mine.draft import TaskDraft, explain_failures, fail_to_pass, pass_to_pass
from shellcamp.factory.mine.image import ProjectImage
from shellcamp.factory.mine.mutations import Mutant, mutants
from shellcamp.factory.mine.patch import Patch
from shellcamp.factory.mine.pytest_sandbox import PytestSandboxes
from shellcamp.factory.mine.records import (
    PytestReport,
    Rejected,
    Tree,
    file_of,
    function_of,
    functions_of,
    text_of,
    with_texts,
)
from shellcamp.factory.mine.syntax import Function, definitions, parse

MAX_COVERING_FUNCTIONS = 20
"""The most test functions that are run because they cover a bug's line."""
_MAX_MODULES = 2
_NEIGHBOURS = 4
_QUICK_SECONDS = 0.25  # A test that takes longer in the baseline is not used.
_HANG_SECONDS = 2
_BASELINE_RESTARTS = 20
_SHOWN_CHARACTERS = 240


@dataclass(frozen=True)
class Bug:
    """One wrong edit of one function of the source."""

    path: str
    function: str
    mutant: Mutant

    @property
    def id(self) -> str:
        """A short hash of the edited file, so that two edits with the same result are one bug."""
        return hashlib.sha256(f"{self.path}\0{self.mutant.text}".encode(errors="replace")).hexdigest()[:8]


async def run_baseline(tree: Tree, image: ProjectImage, sandboxes: PytestSandboxes) -> PytestReport:
    """Run all the tests once, and record the lines of the source that each of them runs."""
    layout = image.layout
    modules = [path for path in tree if layout.is_test_module(path)]
    if not modules:
        raise Rejected("tests_cannot_pass", "it has no test module; name their folder with --tests")
    watched = [path for path in tree if layout.is_source(path) and path.endswith(".py")]
    async with sandboxes.open(image, tree) as sandbox:
        report = await sandbox.run(
            tree, modules, "--assert=plain", restarts=_BASELINE_RESTARTS, watch=watched
        )
    if not report.passing:
        causes = explain_failures(report, functions_of(report.results))
        raise Rejected("tests_cannot_pass", "; ".join(["none of its tests passes", *causes]))
    return report


class BugSeeder:
    """Draws bugs for one commit, and tries the commit's tests on them."""

    def __init__(self, tree: Tree, image: ProjectImage, baseline: PytestReport) -> None:
        self._tree = tree
        self._image = image
        self._baseline = baseline
        self._coverage: dict[str, dict[int, list[str]]] = {}
        """The usable tests that run each line, by the line's file and number."""
        # A test that runs few lines comes first. It is about those lines, and so makes the better example.
        for test in sorted(baseline.passing, key=self._lines_run):
            if self._is_quick(test) and self._is_written_out(test):
                for path, lines in baseline.results[test].lines.items():
                    for line in lines:
                        self._coverage.setdefault(path, {}).setdefault(line, []).append(test)

    def _lines_run(self, test: str) -> int:
        return sum(len(lines) for lines in self._baseline.results[test].lines.values())

    def _is_quick(self, test: str) -> bool:
        return self._baseline.results[test].seconds <= _QUICK_SECONDS

    def _is_written_out(self, test: str) -> bool:
        """Tell whether a test stands in its file. A generated one could be neither shown nor hidden."""
        if not self._parses(file_of(test)):
            return False
        return suite.name_in_module(test) in suite.module_of(self._tree, test).tests

    def _parses(self, path: str) -> bool:
        try:
            parse(text_of(self._tree, path))
        except Rejected:
            return False
        return True

    def draw(self, seed: int) -> Iterator[Bug]:
        """Yield distinct bugs in a seeded order. The functions take turns, so that few bugs share one."""
        streams = []
        for path in sorted(filter(self._parses, self._coverage)):
            for name, node in definitions(self._tree[path].text).items():
                if isinstance(node, Function):
                    streams.append(self._bugs_of(path, name, node, derive_seed(seed, path, name)))
        random.Random(seed).shuffle(streams)
        waiting = deque(streams)
        seen = set()
        while waiting:
            stream = waiting.popleft()
            bug = next(stream, None)
            if bug is None:
                continue
            waiting.append(stream)
            if bug.id not in seen and bug.mutant.text != self._tree[bug.path].text:
                seen.add(bug.id)
                yield bug

    def _bugs_of(self, path: str, name: str, function: Function, seed: int) -> Iterator[Bug]:
        for mutant in mutants(self._tree[path].text, function, self._coverage[path], seed):
            yield Bug(path, name, mutant)

    def _functions_to_run(self, bug: Bug) -> list[str]:
        """Choose test functions that run the bug's line, from few modules, and the first one's neighbours."""
        covering = functions_of(self._coverage[bug.path][bug.mutant.line])
        modules = list(dict.fromkeys(map(file_of, covering)))[:_MAX_MODULES]
        covering = [test for test in covering if file_of(test) in modules][:MAX_COVERING_FUNCTIONS]
        file_tests = suite.tests_in(self._tree, modules[0])
        index = file_tests.index(covering[0])
        neighbours = file_tests[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1]
        return list(dict.fromkeys([*covering, *neighbours]))

    async def draft(self, bug: Bug, sandboxes: PytestSandboxes) -> TaskDraft:
        """Make the draft of a task from a bug. Raise Rejected unless some tests catch it and others pass.

        `sandboxes` runs the chosen tests on the code with the bug. A draft is all that a task is written
        from.
        """
        baseline = self._baseline
        buggy = with_texts(self._tree, {bug.path: bug.mutant.text})
        functions = self._functions_to_run(bug)
        tests = [test for test in baseline.passing if function_of(test) in functions and self._is_quick(test)]
        only_these_tests = suite.with_only_tests(buggy, tests)
        async with sandboxes.open(self._image, only_these_tests) as sandbox:
            report = await sandbox.run(only_these_tests, tests, seconds=_HANG_SECONDS)
        if errors := list(report.broken.values()):
            raise Rejected("breaks_import", " ".join(errors[0].split())[-_SHOWN_CHARACTERS:])
        if hung := [test for test, result in report.results.items() if result.outcome == "hung"]:
            raise Rejected("hangs", f"{hung[0]} does not end")
        failing = fail_to_pass(baseline, report)
        if not failing:
            raise Rejected("not_caught", f"the {len(tests)} tests that were run pass with it")
        passing = pass_to_pass(baseline, report, functions)
        if not passing:
            raise Rejected("breaks_all", f"all the {len(tests)} tests that were run fail with it")
        return TaskDraft(
            image=self._image,
            patch=Patch(buggy, self._tree),
            workspace=suite.without_tests(buggy, failing),
            failing=failing,
            passing=passing,
            traces={test: baseline.results[test] for test in failing},
        )
