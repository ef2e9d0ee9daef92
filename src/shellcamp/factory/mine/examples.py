"""Choose the failing tests that an instruction shows, as examples of the wrong and the wanted behaviour."""

import ast
import re
from collections.abc import Iterator, Sequence

from shellcamp.factory.mine.behaviour import SHOWN_CHARACTERS
from shellcamp.factory.mine.draft import TaskDraft
from shellcamp.factory.mine.records import Rejected, file_of, function_of, functions_of
from shellcamp.factory.mine.scenario import Scenario
from shellcamp.factory.mine.suite import changed_tests, excerpt

MAX_EXAMPLES = 8
"""A candidate is rejected if its instruction would have to show more test functions."""
_OBJECT_REPR = re.compile(r"<\w[^<>]*>")


def choose_examples(draft: TaskDraft) -> list[str]:
    """Return the ids of the failing tests that the instruction is to show.

    Together they run every line of the solution that any failing test runs, so the hidden tests check no code
    that the examples leave out. Raises Rejected if no failing test stays hidden, since an answer that fits
    only the examples would then pass.
    """
    chosen = _cover_solution(draft)
    # The cases of one function may differ in their data alone, so its last case is shown too.
    cases_by_function = _by_function(list(draft.traces))
    for function in functions_of(chosen):
        cases = cases_by_function[function]
        if len(cases) > 2 and cases[-1] not in chosen:
            chosen.append(cases[-1])
    count = len(functions_of(chosen))
    if count > MAX_EXAMPLES:
        raise Rejected("undescribable", f"it takes {count} examples to show what its tests check")
    if not _hidden_tests(draft, chosen):
        raise Rejected("all_shown", "the agent would see every failing test, so hard-coding them would pass")
    return chosen


def _cover_solution(draft: TaskDraft) -> list[str]:
    """Choose at least one test, and then greedily more, until no other test runs a further added line.

    The tests that are known to need a hunk of the solution are always chosen.
    """
    added = draft.patch.added_code().keys()
    covered = {}
    for test, result in draft.traces.items():
        lines_run = {(path, line) for path, lines in result.lines.items() for line in lines}
        covered[test] = lines_run & added
    length = {function: len(excerpt(draft.patch.after, function)) for function in functions_of(covered)}
    chosen = list(dict.fromkeys(test for test in draft.hunk_tests if test in covered))
    uncovered: set[tuple[str, int]] = set().union(*covered.values())
    for test in chosen:
        uncovered -= covered[test]

    def merit(test: str) -> tuple[int, bool, int]:
        """Prefer more new lines, then a function that is shown anyway, and then shorter code."""
        function = function_of(test)
        return len(covered[test] & uncovered), function in functions_of(chosen), -length[function]

    while uncovered or not chosen:
        best = max(covered, key=merit)
        chosen.append(best)
        uncovered -= covered[best]
    return chosen


def _hidden_tests(draft: TaskDraft, chosen: Sequence[str]) -> list[str]:
    """Return the failing tests that neither the instruction nor the workspace shows, even by another name."""
    shown = {_identity(draft, test) for test in chosen}
    hidden_functions: set[str] = set()
    for path in set(map(file_of, draft.traces)):
        hidden_functions.update(changed_tests(draft.workspace, draft.patch.after, path))
    for function, cases in _by_function(chosen).items():
        if not _parameter_texts(draft, cases):  # The example then shows all of the function's cases.
            hidden_functions.discard(function)
    return [
        test
        for test in draft.traces
        if function_of(test) in hidden_functions and _identity(draft, test) not in shown
    ]


def _identity(draft: TaskDraft, test: str) -> tuple[str, str]:
    """Return a test's code without its name, and the values of its parameters."""
    own_name = function_of(test).rpartition("::")[2]
    code = ast.unparse(ast.parse(excerpt(draft.patch.after, function_of(test))))
    return code.replace(f"def {own_name}(", "def test("), str(draft.traces[test].values)


def _by_function(tests: Sequence[str]) -> dict[str, list[str]]:
    cases: dict[str, list[str]] = {}
    for test in tests:
        cases.setdefault(function_of(test), []).append(test)
    return cases


def _parameter_texts(draft: TaskDraft, cases: Sequence[str]) -> list[str]:
    """Return each case's parameters as text, or nothing if the function must be shown with its decorators.

    That is so if a case has no parameters, very long ones, or an object, whose repr does not say how to
    make it.
    """
    texts = []
    for case in cases:
        text = ", ".join(f"{name}={value}" for name, value in draft.traces[case].values.items())
        if not text or len(text) >= SHOWN_CHARACTERS or _OBJECT_REPR.search(text):
            return []
        texts.append(text)
    return texts


def format_examples(draft: TaskDraft, chosen: Sequence[str]) -> Iterator[str]:
    """Yield Markdown for each function of the chosen tests, with the wrong and the wanted behaviour."""
    for function, cases in _by_function(chosen).items():
        labels = _parameter_texts(draft, cases) or [""]
        results = {label: draft.failing[case] for label, case in zip(labels, cases, strict=False)}
        scenario = Scenario(draft.patch.after, draft.workspace, function)
        yield scenario.text(results, draft.patch.added_code().values())
