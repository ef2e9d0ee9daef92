"""Turn one merged change into a draft, which is all that a task is written from.

The change leads from the commit `base` to the commit `head`. The *unsolved* files are those of `head`, with
the source as it was in `base`. The tests that the change touches, and some related ones, run on both the
unsolved and the solved files. The patch is then cut down to the hunks that those tests need.
"""

import ast
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

from shellcamp.factory.mine import suite
from shellcamp.factory.mine.draft import TaskDraft, explain_failures, fail_to_pass, pass_to_pass
from shellcamp.factory.mine.history import MergedChange, Repository
from shellcamp.factory.mine.interface import private_state
from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.message import describe_change
from shellcamp.factory.mine.patch import Patch, minimize_patch
from shellcamp.factory.mine.pytest_sandbox import PytestSandbox, PytestSandboxes
from shellcamp.factory.mine.records import (
    ProjectOverrides,
    PytestResult,
    Rejected,
    Tree,
    differing_paths,
    file_of,
    function_of,
    functions_of,
    text_of,
)
from shellcamp.factory.mine.syntax import names_in, words_of

MAX_HUNKS = 24
"""A change with more hunks of code is rejected."""
MAX_LINES = 400
"""A change that adds more lines in its hunks of code is rejected."""
MAX_RELATED = 30
"""The most test functions that are run besides the changed ones."""
_MIN_RELATED = 5
_NEIGHBOURS = 5
_RESTARTS = 2


async def draft_change(repository: Repository, change: MergedChange, sandboxes: PytestSandboxes) -> TaskDraft:
    """Make the draft of a task from a change, or raise Rejected."""
    layout = _check_paths(repository, change, sandboxes.overrides)
    base = repository.tree(change.base)
    head = repository.tree(change.head)
    paths = differing_paths(base, head)
    unsolved = _with_files_from(head, base, [path for path in paths if layout.is_source(path)])
    # Type stubs stay as they were. They are not graded, and the head's would list the new private names.
    code_paths = [path for path in differing_paths(unsolved, head) if not path.endswith(".pyi")]
    whole = Patch(unsolved, _with_files_from(unsolved, head, code_paths))
    _check_size(whole)

    test_paths = [path for path in paths if layout.is_test(path)]
    modules = [path for path in test_paths if path in head and layout.is_test_module(path)]
    changed = [test for path in modules for test in suite.changed_tests(base, head, path)]
    related = _related_tests(whole, layout, modules, changed)
    image = await sandboxes.pinned_image(head, layout)
    async with sandboxes.open(image, unsolved) as sandbox:
        failing, passing, notes = await _choose_graded_tests(sandbox, whole, changed, related)
        patch, hunk_tests = await _minimize(sandbox, whole, [*failing, *passing])
        # Where a module cannot be imported all its tests fail, and only the changed ones show why.
        showable = [test for test in failing if function_of(test) in changed] or list(failing)
        # The tests' parameters are recorded only if `watch` is not empty, so "." stands in for no module.
        watched = patch.modules or ["."]
        traced = await sandbox.run(suite.with_only_tests(patch.after, showable), showable, watch=watched)
    if not traced.passing:
        raise Rejected("flaky", f"{showable[0]} passed with the solution once, and then did not")

    messages = repository.messages(change, code_paths)
    return TaskDraft(
        image=image,
        patch=patch,
        workspace=_with_files_from(unsolved, base, test_paths),
        failing=failing,
        passing=passing,
        traces={test: traced.results[test] for test in traced.passing},
        hunk_tests=hunk_tests,
        message=describe_change(messages, base, head, patch.added_code().values()),
        notes=notes,
    )


def _with_files_from(tree: Tree, other: Tree, paths: Collection[str]) -> Tree:
    """Return a copy of `tree` in which these paths are as in `other`. Those that it lacks are removed."""
    kept = {path: file for path, file in tree.items() if path not in paths}
    return kept | {path: other[path] for path in paths if path in other}


def _check_paths(repository: Repository, change: MergedChange, overrides: ProjectOverrides) -> SourceLayout:
    """Reject a change by its paths alone, as happens to most. Otherwise return the project's layout."""
    if not change.base:
        raise Rejected("no_parent", "it is the first commit, or the first of a shallow clone")
    old = repository.listing(change.base)
    new = repository.listing(change.head)
    layout = SourceLayout.of({*old, *new}, overrides)
    paths = [path for path in {*old, *new} if old.get(path) != new.get(path)]
    if not any(layout.is_source(path) and path.endswith(".py") for path in paths):
        raise Rejected("no_source_change", f"it changes no Python file in {', '.join(layout.sources)}")
    if not any(layout.is_test_module(path) and path in new for path in paths):
        raise Rejected("no_test_change", "it changes no test module")
    # If the change moves the source, the workspace would have it in neither place.
    sources = {*SourceLayout.of(old, overrides).sources, *SourceLayout.of(new, overrides).sources}
    if moved := [source for source in sources if not layout.is_submitted(source)]:
        raise Rejected("moves_package", f"it moves the source to or from {min(moved)}")
    return layout


def _check_size(patch: Patch) -> None:
    """Reject a patch that is binary, that changes no code, or that is too large."""
    for path in patch.paths:
        if any("\0" in text for text in patch.texts(path)):
            raise Rejected("unreadable", f"it changes {path}, which is not text")
    if not patch.code_hunks:
        raise Rejected("no_source_change", "it changes only docstrings and comments")
    hunks = len(patch.code_hunks)
    lines = sum(len(hunk.added) for hunk in patch.code_hunks)
    if hunks > MAX_HUNKS or lines > MAX_LINES:
        raise Rejected("too_large", f"it has {hunks} hunks of code, which add {lines} lines")


def _related_tests(
    patch: Patch, layout: SourceLayout, modules: Sequence[str], changed: Sequence[str]
) -> list[str]:
    """Choose unchanged tests that a wrong solution is likely to break.

    Tests that mention what the patch touches come first, and then the neighbours of the changed tests.
    """
    tree = patch.after
    names = _touched_names(patch)
    tests = []
    for path in modules:
        tests += [test for test in suite.tests_in(tree, path) if test not in changed]
    other_modules = [path for path in tree if layout.is_test_module(path) and path not in modules]
    if len(tests) < _MIN_RELATED and other_modules and names:
        any_name = re.compile("|".join(names))
        most_related = max(other_modules, key=lambda path: len(any_name.findall(text_of(tree, path))))
        tests += suite.tests_in(tree, most_related)

    words = {test: words_of(suite.module_of(tree, test).source(suite.name_in_module(test))) for test in tests}
    tests_by_name = [[test for test in tests if name in words[test]] for name in names]
    related = []
    # The names take turns, so that each has a test before any has two.
    for turn in itertools.zip_longest(*tests_by_name):
        related += [test for test in turn if test]
    related += _neighbours(tree, changed)
    related += tests[:_MIN_RELATED]
    return list(dict.fromkeys(related))[:MAX_RELATED]


def _touched_names(patch: Patch) -> list[str]:
    """Return the plain names of what a patch touches, each method before its class, without dunder names."""
    names = []
    for dotted_name in patch.touched_definitions():
        for name in reversed(dotted_name.split(".")):
            if name not in names and not name.endswith("__"):
                names.append(name)
    return names


def _neighbours(tree: Tree, changed: Sequence[str]) -> Iterator[str]:
    """Yield the unchanged tests that stand near a changed test in its file."""
    for test in changed:
        file_tests = suite.tests_in(tree, file_of(test))
        index = file_tests.index(test)
        for neighbour in file_tests[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS]:
            if neighbour not in changed:
                yield neighbour


async def _choose_graded_tests(
    sandbox: PytestSandbox, patch: Patch, changed: list[str], related: list[str]
) -> tuple[dict[str, PytestResult], list[str], list[str]]:
    """Return the fail-to-pass tests, the pass-to-pass tests, and notes on the tests that were left out.

    A fail-to-pass test passes only with the patch, and comes with its failure. A pass-to-pass test passes
    with and without it.
    """
    tests = [*changed, *related]
    if not tests:
        raise Rejected("no_test_change", "the modules that it changes hold no tests")
    solved = await sandbox.run(suite.with_only_tests(patch.after, tests), tests, restarts=_RESTARTS)
    notes = explain_failures(solved, changed)
    failing = {}
    if solved.passing:
        unsolved_tree = suite.with_only_tests(patch.before, tests)
        unsolved = await sandbox.run(unsolved_tree, solved.passing, restarts=_RESTARTS)
        failing = fail_to_pass(solved, unsolved)
    if not failing:
        if notes:
            raise Rejected("tests_cannot_pass", "; ".join(notes))
        raise Rejected("no_failing_test", f"the {len(solved.passing)} tests that were run pass without it")
    if private := private_state(patch, sandbox.image.layout):
        for function in functions_of(failing):
            if used := private & names_in(ast.parse(suite.excerpt(patch.after, function))):
                failing = {test: result for test, result in failing.items() if function_of(test) != function}
                notes.append(f"{function} was left out, since it uses the private name {min(used)}")
    if not failing:
        raise Rejected("private_tests", notes[-1])
    return failing, pass_to_pass(solved, unsolved, tests), notes


async def _minimize(sandbox: PytestSandbox, whole: Patch, tests: list[str]) -> tuple[Patch, list[str]]:
    """Cut a patch down to what these tests need. The result is that of `minimize_patch`."""
    only_these_tests = suite.with_only_tests(whole.after, tests)
    modules = set(map(file_of, tests))

    async def failing_test(tree: Tree) -> str | None:
        tree = _with_files_from(tree, only_these_tests, modules)
        report = await sandbox.run(tree, tests, "--maxfail=1", "--assert=plain")
        if set(report.passing) == set(tests):
            return None
        for test, result in report.results.items():
            if result.outcome != "passed":
                return test
        return ""  # No single test is to blame, as when a module cannot be imported.

    return await minimize_patch(whole, failing_test)
