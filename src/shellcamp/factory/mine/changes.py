"""Turn one merged change into the draft of a task."""

import ast
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from shellcamp.factory.mine import suite
from shellcamp.factory.mine.draft import TaskDraft, explain_failures, failures, still_passing
from shellcamp.factory.mine.history import MergedChange, Repository
from shellcamp.factory.mine.interface import private_state
from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.message import describe_change
from shellcamp.factory.mine.patch import Patch, minimize_patch
from shellcamp.factory.mine.pytest_sandbox import PytestSandbox, PytestSandboxes
from shellcamp.factory.mine.records import (
    PytestResult,
    Rejected,
    Tree,
    differing,
    file_of,
    function_of,
    text_of,
)
from shellcamp.factory.mine.syntax import names_in, words_of

MAX_HUNKS, MAX_LINES, MAX_RELATED = 24, 400, 30
_FEW, _RESTARTS = 5, 2


async def draft_change(repository: Repository, change: MergedChange, benches: PytestSandboxes) -> TaskDraft:
    layout = _sift(repository, change, benches)
    base, head = repository.tree(change.base), repository.tree(change.head)
    # Stubs are not graded, and the head's would list the change's private names too.
    start = _taking(head, base, [path for path in differing(base, head) if layout.is_source(path)])
    code = [path for path in differing(start, head) if not path.endswith(".pyi")]
    whole = Patch(start, _taking(start, head, code))
    _check_size(whole)
    tested = [path for path in differing(base, head) if layout.is_test(path)]
    modules = [path for path in tested if path in head and layout.is_test_module(path)]
    changed = [test for path in modules for test in suite.changed_tests(base, head, path)]
    related = _related(whole, layout, modules, changed)
    environment = await benches.environment(head, layout)
    async with benches.open(environment, start) as bench:
        failing, passing, notes = await _contrast(bench, whole, changed, related)
        patch, witnesses = await _reduce(bench, whole, [*failing, *passing])
        # Where a module cannot be imported all its tests fail, and only the changed ones tell why.
        telling = [name for name in failing if function_of(name) in changed] or list(failing)
        traced = await bench.run(
            suite.with_only_tests(patch.after, telling), telling, watch=patch.modules or ["."]
        )
    if not (traces := {name: traced.results[name] for name in traced.passing}):
        raise Rejected("flaky", f"{telling[0]} passed with the solution once, and then did not")
    message = describe_change(repository.messages(change, code), base, head, patch.added_code().values())
    workspace = _taking(start, base, tested)
    return TaskDraft(environment, patch, workspace, failing, passing, traces, witnesses, message, notes)


def _taking(tree: Tree, other: Tree, paths: Collection[str]) -> Tree:
    kept = {path: file for path, file in tree.items() if path not in paths}
    return kept | {path: other[path] for path in paths if path in other}


def _sift(repository: Repository, change: MergedChange, benches: PytestSandboxes) -> SourceLayout:
    """Most commits are rejected here, by their paths alone."""
    if not change.base:
        raise Rejected("no_parent", "it is the first commit, or the first of a shallow clone")
    old, new = repository.listing(change.base), repository.listing(change.head)
    layout = SourceLayout.of({*old, *new}, benches.overrides)
    paths = [path for path in {*old, *new} if old.get(path) != new.get(path)]
    if not any(layout.is_source(path) and path.endswith(".py") for path in paths):
        raise Rejected("no_source_change", f"it changes no Python file in {', '.join(layout.sources)}")
    if not any(layout.is_test_module(path) and path in new for path in paths):
        raise Rejected("no_test_change", "it changes no test module")
    # The workspace would have the source in neither place.
    sources = {each for listed in (old, new) for each in SourceLayout.of(listed, benches.overrides).sources}
    if moved := [each for each in sources if not layout.is_submitted(each)]:
        raise Rejected("moves_package", f"it moves the source to or from {min(moved)}")
    return layout


def _check_size(patch: Patch) -> None:
    if binary := [path for path in patch.paths if any("\0" in text for text in patch.texts(path))]:
        raise Rejected("unreadable", f"it changes {binary[0]}, which is not text")
    if not patch.code_hunks:
        raise Rejected("no_source_change", "it changes only docstrings and comments")
    hunks, lines = len(patch.code_hunks), sum(len(hunk.added) for hunk in patch.code_hunks)
    if hunks > MAX_HUNKS or lines > MAX_LINES:
        raise Rejected("too_large", f"it has {hunks} hunks of code, which add {lines} lines")


def _related(patch: Patch, layout: SourceLayout, modules: Sequence[str], changed: Sequence[str]) -> list[str]:
    """Tests that name what the patch touches, each name in turn, and then the changed tests' neighbours."""
    tree = patch.after
    names = list(dict.fromkeys(part for name in patch.touched() for part in reversed(name.split("."))))
    names = [name for name in names if not name.endswith("__")]
    tests = [test for path in modules for test in suite.tests_in(tree, path) if test not in changed]
    others = [path for path in tree if layout.is_test_module(path) and path not in modules]
    if len(tests) < _FEW and others and names:
        pattern = re.compile("|".join(names))
        tests += suite.tests_in(tree, max(others, key=lambda path: len(pattern.findall(text_of(tree, path)))))
    words = {test: words_of(suite.module_of(tree, test).source(suite.local(test))) for test in tests}
    naming = [[test for test in tests if name in words[test]] for name in names]
    found = [test for row in itertools.zip_longest(*naming) for test in row if test]
    return list(dict.fromkeys([*found, *_neighbours(tree, changed), *tests[:_FEW]]))[:MAX_RELATED]


def _neighbours(tree: Tree, changed: Sequence[str]) -> Iterator[str]:
    for test in changed:
        row = suite.tests_in(tree, file_of(test))
        index = row.index(test)
        yield from (each for each in row[max(0, index - _FEW) : index + _FEW] if each not in changed)


async def _contrast(
    bench: PytestSandbox, patch: Patch, changed: list[str], related: list[str]
) -> tuple[dict[str, PytestResult], list[str], list[str]]:
    """The fail-to-pass tests, the pass-to-pass tests, and notes on those that were left out."""
    if not (tests := [*changed, *related]):
        raise Rejected("no_test_change", "the modules that it changes hold no tests")
    solved = await bench.run(suite.with_only_tests(patch.after, tests), tests, restarts=_RESTARTS)
    notes, failing = list(explain_failures(solved, changed)), {}
    if solved.passing:
        unsolved = await bench.run(
            suite.with_only_tests(patch.before, tests), solved.passing, restarts=_RESTARTS
        )
        failing = failures(solved, unsolved)
    if not failing:
        if notes:
            raise Rejected("tests_cannot_pass", "; ".join(notes))
        raise Rejected("no_failing_test", f"the {len(solved.passing)} tests that were run pass without it")
    private = private_state(patch, bench.environment.layout)
    for function in dict.fromkeys(map(function_of, failing)) if private else ():
        if used := private & names_in(ast.parse(suite.excerpt(patch.after, function))):
            failing = {name: result for name, result in failing.items() if function_of(name) != function}
            notes.append(f"{function} was left out, since it uses the private name {min(used)}")
    if not failing:
        raise Rejected("private_tests", notes[-1])
    return failing, still_passing(solved, unsolved, tests), notes


async def _reduce(bench: PytestSandbox, whole: Patch, tests: list[str]) -> tuple[Patch, list[str]]:
    narrow, modules = suite.with_only_tests(whole.after, tests), set(map(file_of, tests))

    async def failure(tree: Tree) -> str | None:
        report = await bench.run(_taking(tree, narrow, modules), tests, "--maxfail=1", "--assert=plain")
        if set(report.passing) == set(tests):
            return None
        return next((name for name, result in report.results.items() if result.outcome != "passed"), "")

    return await minimize_patch(whole, failure)
