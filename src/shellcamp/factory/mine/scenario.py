"""Retell a failing test as a user would report it: the steps, what happens now, and what should happen.

A "helper" is a fixture, function, class or constant of the test's module that the test uses. Long helpers
would bury the report, so it only says in which file of the workspace they can be read.
"""

import ast
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from shellcamp.factory.mine.behaviour import observed, wanted
from shellcamp.factory.mine.markdown import code_span, fenced
from shellcamp.factory.mine.message import scrub
from shellcamp.factory.mine.records import PytestResult, Tree, file_of
from shellcamp.factory.mine.suite import module_of, name_in_module
from shellcamp.factory.mine.syntax import line_range, names_in, words_of

MAX_INLINE_HELPER_LINES = 10
"""Helpers that have more lines than this in all are not pasted into the instruction."""
_PLAIN_IMPORT = re.compile(r"import [\w.]+")
"""Matches an import that the code's own dotted names make plain."""
_IRRELEVANT_MARK = re.compile(r"(pytest\.mark|unittest)\.(?!parametrize|usefixtures)")
"""Matches the decorators that only label or skip a test."""


class Scenario:
    """One test function, taken apart for the instruction."""

    def __init__(self, solved: Tree, workspace: Tree, function: str) -> None:
        """`function` is the test's id in the tree `solved`. `workspace` has the files that the agent gets."""
        self._path = file_of(function)
        self._name = name_in_module(function)
        self._module = module_of(solved, function)
        self._workspace = workspace
        self._node = self._module.tests[self._name].node
        self._docstring = ast.get_docstring(self._node) or ""
        self._steps = self._node.body[1:] if ast.get_docstring(self._node) is not None else self._node.body[:]
        self._wanted: list[str] = []
        # A check in the middle stays among the steps, since it holds only at that point.
        while self._steps and (sentence := wanted(self._steps[-1])):
            self._wanted.insert(0, sentence)
            self._steps.pop()
        self._helpers = self._module.helpers_of([self._name], imports=False)

    @property
    def helper_file(self) -> str | None:
        """The file that has to be added to the workspace for this test's helpers, if any."""
        if not self._has_long_helpers or self._helpers_in_workspace():
            return None
        folder, name = posixpath.split(self._path)
        path = posixpath.join(folder, f"example_{name.removesuffix('.py')}_helpers.py")
        while path in self._workspace:
            path = path.removesuffix(".py") + "_.py"
        return path

    def text(self, cases: Mapping[str, PytestResult], solution: Collection[str]) -> str:
        """Return the report in Markdown.

        `cases` has each shown case's result on the unsolved files, by the values of its parameters. If the
        values cannot be shown, it has the single key "". `solution` has the lines that must not be quoted.
        """
        # A docstring's first paragraph names the behaviour. The rest tends to explain the fault and its fix.
        summary = self._docstring.partition("\n\n")[0]
        parts = [f"### {self._title()}", scrub(summary, solution), self._setting()]
        if decorators := self._decorators(with_cases="" in cases):
            parts += ["It runs under:", fenced(decorators, "python")]
        if code := self._code(decorators):
            parts.append(fenced(code, "python"))
        for values, result in cases.items():
            lead = f"**Now**, with {code_span(values)}:" if values else "**Now:**"
            parts.append(f"{lead} {observed(self._statement_at(result.at), result)}")
        parts.append(self._wanted_text(cases.values()))
        return "\n\n".join(part for part in parts if part)

    def _title(self) -> str:
        """Make a title of the test's name, after its class's if it has one."""
        *classes, function = self._name.split("::")
        subjects = [re.sub(r"^Test_?|Test(s|Case)?$", "", name) for name in classes]
        words = function.removeprefix("test").replace("_", " ").strip() or "example"
        title = ": ".join([*filter(None, subjects), words])
        return title[0].upper() + title[1:]

    @property
    def _has_long_helpers(self) -> bool:
        return len(self._helpers.splitlines()) > MAX_INLINE_HELPER_LINES

    def _helpers_in_workspace(self) -> bool:
        """Tell whether the workspace's version of the test's module has the same helpers already."""
        needed = self._module.dependencies(self._name)
        lacking = self._module.helper_sources() - module_of(self._workspace, self._path).helper_sources()
        calls_other_tests = re.search(r"\bdef test", self._helpers)
        return not calls_other_tests and needed.isdisjoint(name for name, _ in lacking)

    def _setting(self) -> str:
        """Say where the names come from that the steps use and do not define."""
        sentences = []
        not_fixtures = {"self"}
        for decorator in self._node.decorator_list:
            if isinstance(decorator, ast.Call) and _lists_cases(decorator) and decorator.args:
                not_fixtures |= words_of(ast.unparse(decorator.args[0]))
        if fixtures := [
            code_span(given.arg) for given in self._node.args.args if given.arg not in not_fixtures
        ]:
            noun = "fixture" if len(fixtures) == 1 else "fixtures"
            sentences.append(f"This uses the {noun} {', '.join(fixtures)}.")
        if self._has_long_helpers:
            sentences.append(f"Its helpers are in {code_span(self.helper_file or self._path)}.")
        return " ".join(sentences)

    def _decorators(self, *, with_cases: bool) -> str:
        """Return the decorators that affect the test. Those that list its cases come only `with_cases`."""
        lines = []
        for decorator in self._node.decorator_list:
            if not _IRRELEVANT_MARK.match(ast.unparse(decorator)) and (
                with_cases or not _lists_cases(decorator)
            ):
                lines.append(f"@{self._module.segment(decorator)}")
        return "\n".join(lines)

    def _code(self, decorators: str) -> str:
        """Return the steps, after the short helpers and the imports that a reader could not guess."""
        helpers = "" if self._has_long_helpers else self._helpers
        used = names_in(ast.Module(self._node.body, [])) | words_of(helpers) | words_of(decorators)
        imports = [line for line in self._module.imports(used) if not _PLAIN_IMPORT.fullmatch(line)]
        parts = ["\n".join(imports), helpers, self._module.dedented(self._steps)]
        return "\n\n".join(part for part in parts if part)

    def _statement_at(self, line: str) -> ast.stmt | None:
        """Return the innermost statement of the test that has a line with this text."""
        candidates = [
            node
            for node in ast.walk(self._node)
            if isinstance(node, ast.stmt)
            and node is not self._node
            and line in map(str.strip, self._module.segment(node).splitlines())
        ]
        return min(candidates, key=lambda node: len(line_range(node)), default=None) if line else None

    def _wanted_text(self, results: Iterable[PytestResult]) -> str:
        """Give the checks that fail among the steps, and then those that end the test."""
        failing = filter(None, (self._statement_at(result.at) for result in results))
        of_failing = dict.fromkeys(filter(None, map(wanted, failing)))
        sentences = [sentence for sentence in of_failing if sentence not in self._wanted] + self._wanted
        if not sentences:
            return "**Wanted:** this code should run to its end without an error."
        if len(sentences) == 1:
            return f"**Wanted:** {sentences[0]}"
        return "**Wanted:**\n\n" + "\n".join(f"- {sentence}" for sentence in sentences)


def _lists_cases(decorator: ast.expr) -> bool:
    return isinstance(decorator, ast.Call) and ast.unparse(decorator.func).endswith("parametrize")


def helper_files(solved: Tree, workspace: Tree, functions: Sequence[str]) -> dict[str, str]:
    """Return the files to add to the workspace, with these tests' long helpers but not the tests."""
    users: dict[str, list[str]] = {}
    for function in functions:
        if path := Scenario(solved, workspace, function).helper_file:
            users.setdefault(path, []).append(function)
    return {
        path: module_of(solved, tests[0]).helpers_of(map(name_in_module, tests)) + "\n"
        for path, tests in users.items()
    }
