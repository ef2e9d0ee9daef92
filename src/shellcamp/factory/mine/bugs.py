"""Put bugs into a commit, and turn each that its tests catch into the draft of a task."""

import hashlib
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from shellcamp.core.seeds import derive_seed
from shellcamp.factory.mine import suite
from shellcamp.factory.mine.draft import TaskDraft, explain_failures, failures, still_passing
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
    text_of,
    with_texts,
)
from shellcamp.factory.mine.syntax import Function, definitions, parse

MAX_CATCHERS = 20
_QUICK_SECONDS, _HANG_SECONDS, _NEIGHBOURS, _RESTARTS = 0.25, 2, 4, 20


@dataclass(frozen=True)
class Bug:
    path: str
    function: str
    mutant: Mutant

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.path}\0{self.mutant.text}".encode(errors="replace")).hexdigest()[:8]


async def survey(tree: Tree, environment: ProjectImage, benches: PytestSandboxes) -> PytestReport:
    """All the tests once, with the lines that each runs."""
    layout = environment.layout
    if not (modules := list(filter(layout.is_test_module, tree))):
        raise Rejected("tests_cannot_pass", "it has no test module; name their folder with --tests")
    watched = [path for path in tree if layout.is_source(path) and path.endswith(".py")]
    async with benches.open(environment, tree) as bench:
        report = await bench.run(tree, modules, "--assert=plain", restarts=_RESTARTS, watch=watched)
    if not report.passing:
        why = explain_failures(report, list(map(function_of, report.results)))
        raise Rejected("tests_cannot_pass", "; ".join(["none of its tests passes", *why]))
    return report


class BugSeeder:
    def __init__(self, tree: Tree, environment: ProjectImage, baseline: PytestReport) -> None:
        self._tree, self._environment, self._baseline = tree, environment, baseline
        self._covering: dict[str, dict[int, list[str]]] = {}
        results = baseline.results
        # A test that runs few lines is about those, and so makes the better example.
        for name in sorted(baseline.passing, key=lambda name: sum(map(len, results[name].lines.values()))):
            if results[name].seconds <= _QUICK_SECONDS and self._is_found(name):
                for path, lines in results[name].lines.items():
                    for line in lines:
                        self._covering.setdefault(path, {}).setdefault(line, []).append(name)

    def _is_found(self, test: str) -> bool:
        """One that a hook or a loop makes could be neither shown nor hidden."""
        return self._parses(file_of(test)) and suite.local(test) in suite.module_of(self._tree, test).tests

    def _parses(self, path: str) -> bool:
        try:
            parse(text_of(self._tree, path))
        except Rejected:
            return False
        return True

    def draw(self, seed: int) -> Iterator[Bug]:
        """One from each function in turn, so that few share one."""
        turns = [
            self._of(path, name, node, derive_seed(seed, path, name))
            for path in sorted(filter(self._parses, self._covering))
            for name, node in definitions(self._tree[path].text).items()
            if isinstance(node, Function)
        ]
        random.Random(seed).shuffle(turns)
        waiting, seen = deque(turns), set()
        while waiting:
            if bug := next(turn := waiting.popleft(), None):
                waiting.append(turn)
                if bug.id not in seen and bug.mutant.text != self._tree[bug.path].text:
                    seen.add(bug.id)
                    yield bug

    def _of(self, path: str, name: str, node: Function, seed: int) -> Iterator[Bug]:
        return (
            Bug(path, name, each) for each in mutants(self._tree[path].text, node, self._covering[path], seed)
        )

    def _tests(self, bug: Bug) -> list[str]:
        """Functions that run the line, from two modules at most, and their neighbours."""
        covering = list(dict.fromkeys(map(function_of, self._covering[bug.path][bug.mutant.line])))
        modules = list(dict.fromkeys(map(file_of, covering)))[:2]
        covering = [name for name in covering if file_of(name) in modules][:MAX_CATCHERS]
        row = suite.tests_in(self._tree, modules[0])
        index = row.index(covering[0])
        return list(dict.fromkeys([*covering, *row[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1]]))

    async def draft(self, bug: Bug, benches: PytestSandboxes) -> TaskDraft:
        broken, functions = with_texts(self._tree, {bug.path: bug.mutant.text}), self._tests(bug)
        results = self._baseline.results
        tests = [name for name in self._baseline.passing if function_of(name) in functions]
        tests = [name for name in tests if results[name].seconds <= _QUICK_SECONDS]
        async with benches.open(self._environment, narrow := suite.with_only_tests(broken, tests)) as bench:
            report = await bench.run(narrow, tests, seconds=_HANG_SECONDS)
        if report.broken:
            raise Rejected("breaks_import", " ".join(next(iter(report.broken.values())).split())[-240:])
        if hung := [name for name, result in report.results.items() if result.outcome == "hung"]:
            raise Rejected("hangs", f"{hung[0]} does not end")
        if not (failing := failures(self._baseline, report)):
            raise Rejected("not_caught", f"the {len(tests)} tests that were run pass with it")
        if not (passing := still_passing(self._baseline, report, functions)):
            raise Rejected("breaks_all", f"all the {len(tests)} tests that were run fail with it")
        traces = {name: results[name] for name in failing}
        workspace = suite.without_tests(broken, failing)
        return TaskDraft(self._environment, Patch(broken, self._tree), workspace, failing, passing, traces)
