"""The failing behaviour: which tests to show, and each as its code with what happens now."""

import ast
import re
from collections.abc import Iterator, Sequence

from shellcamp.core.text import head_and_tail
from shellcamp.factory.mine.draft import TaskDraft
from shellcamp.factory.mine.records import Rejected, file_of, function_of
from shellcamp.factory.mine.suite import changed_tests, excerpt

MAX_EXAMPLES = 8


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def choose(draft: TaskDraft) -> list[str]:
    """Enough tests that the others run no line of the solution that these do not.

    So nothing is checked that was never shown. Raises Rejected if no failing test stays hidden, since an
    answer that fits only the examples would then pass.
    """
    added, tree = draft.patch.added_code(), draft.patch.after
    reach = {
        name: {(path, line) for path, lines in result.lines.items() for line in lines} & added.keys()
        for name, result in draft.traces.items()
    }
    size = {name: len(excerpt(tree, name)) for name in dict.fromkeys(map(function_of, reach))}
    chosen = list(dict.fromkeys(name for name in draft.witnesses if name in reach))
    left = set().union(*reach.values()).difference(*(reach[name] for name in chosen))
    while left or not chosen:
        shown = set(map(function_of, chosen))
        best = max(
            reach, key=lambda n: (len(reach[n] & left), function_of(n) in shown, -size[function_of(n)])
        )
        chosen.append(best)
        left -= reach[best]
    # Cases of one test may differ in data alone, so one from the other end is shown too.
    for function in dict.fromkeys(map(function_of, chosen)):
        cases = [name for name in reach if function_of(name) == function]
        chosen += [cases[-1]] * (len(cases) > 2 and cases[-1] not in chosen)
    if (count := len(set(map(function_of, chosen)))) > MAX_EXAMPLES:
        raise Rejected("undescribable", f"it takes {count} examples to show what its tests check")
    if not _hidden(draft, chosen):
        raise Rejected("all_shown", "the agent would see every failing test, so hard-coding them would pass")
    return chosen


def _hidden(draft: TaskDraft, chosen: Sequence[str]) -> list[str]:
    """Return the failing tests that neither the instruction nor the workspace shows, even by another name."""
    tree = draft.patch.after
    seen = {_identity(draft, name) for name in chosen}
    listed = {function for function, cases in _by_function(chosen).items() if not _values(draft, cases)}
    modules = set(map(file_of, draft.traces))
    absent = {function for path in modules for function in changed_tests(draft.workspace, tree, path)}
    return [
        name
        for name in draft.traces
        if function_of(name) in absent - listed and _identity(draft, name) not in seen
    ]


def _identity(draft: TaskDraft, name: str) -> tuple[str, str]:
    """Return a test's code without its name, and the values of its parameters."""
    own_name = function_of(name).rpartition("::")[2]
    code = ast.unparse(ast.parse(excerpt(draft.patch.after, function_of(name))))
    return code.replace(f"def {own_name}(", "def test("), str(draft.traces[name].values)


def _by_function(tests: Sequence[str]) -> dict[str, list[str]]:
    cases: dict[str, list[str]] = {}
    for name in tests:
        cases.setdefault(function_of(name), []).append(name)
    return cases


def _values(draft: TaskDraft, cases: Sequence[str]) -> list[str]:
    """Return each case's parameters as text, or nothing if they must be shown as the test lists them all.

    That is so where one of them is an object, whose repr does not say how to make it.
    """
    values = [", ".join(f"{key}={value}" for key, value in draft.traces[n].values.items()) for n in cases]
    if all(text and len(text) < 600 and not re.search(r"<\w[^<>]*>", text) for text in values):
        return values
    return []


def _seen(draft: TaskDraft, name: str) -> str:
    result = draft.failing[name]
    lines = [line for line in result.seen.splitlines() if not re.match(r"\s*(Use -v|Full diff|\?|$)", line)]
    text = re.sub(r" at 0x[0-9a-f]+", "", head_and_tail("\n".join(lines), 600))
    place = f"at: {result.at}\n" if result.at and not result.at.endswith(("(", "[", ",")) else ""
    return place + text


def shown(draft: TaskDraft, chosen: Sequence[str]) -> Iterator[str]:
    for function, cases in _by_function(chosen).items():
        values = _values(draft, cases)
        parts = [fenced(excerpt(draft.patch.after, function, decorators=not values), "python")]
        if values:
            for name, given in zip(cases, values, strict=True):
                parts += ["With these values, it now fails so:", fenced(f"{given}\n{_seen(draft, name)}")]
        else:
            parts += ["It now fails so:", fenced(_seen(draft, cases[0]))]
        yield "\n\n".join(parts)
