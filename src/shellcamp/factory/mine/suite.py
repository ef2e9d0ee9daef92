"""Find a module's tests without running it, and cut the module down to some of them.

Cutting works on lines, so that what is left keeps its comments and its layout. A "helper" is whatever the
module defines or assigns at its top level, apart from test functions and imports.
"""

import ast
import functools
import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from shellcamp.factory.mine.records import Tree, file_of, function_of, text_of, with_texts
from shellcamp.factory.mine.syntax import (
    Function,
    assignment_targets,
    is_blank_or_comment,
    line_range,
    lines_of,
    parse,
    source_of,
    words_of,
)

_CALL_OF_TEST = re.compile(r"(?<!def )\b(test\w*)\(")


def _is_test(node: ast.AST) -> bool:
    """Tell whether a node is a function that is named like a test, and is no fixture."""
    if not (isinstance(node, Function) and node.name.startswith("test")):
        return False
    for decorator in node.decorator_list:
        name = decorator.func if isinstance(decorator, ast.Call) else decorator
        if ast.unparse(name).endswith("fixture"):
            return False
    return True


def _variables(code: str) -> set[str]:
    """Return the variables in some code. Arguments count too, since they name fixtures."""
    names = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return names


@dataclass(frozen=True)
class _FoundTest:
    """A test function, with each class that it lies in or is inherited from."""

    node: Function
    classes: tuple[ast.ClassDef, ...] = ()


class PytestModule:
    """A parsed test module. Its tests are named as in pytest's ids, without the file and the parameters."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._lines = lines_of(source_of(text))
        self._body = parse(text).body
        self._class_bodies: dict[ast.stmt, list[ast.stmt]] = {}
        """The statements of each class, by the first of them."""
        self._classes = {node.name: node for node in self._body if isinstance(node, ast.ClassDef)}
        self.tests = dict(self._find_tests(self._body, "", ()))

    def _find_tests(
        self, body: Iterable[ast.stmt], prefix: str, classes: tuple[ast.ClassDef, ...]
    ) -> Iterator[tuple[str, _FoundTest]]:
        for node in body:
            if isinstance(node, Function) and _is_test(node):
                yield prefix + node.name, _FoundTest(node, classes)
            elif isinstance(node, ast.ClassDef):
                yield from self._find_class_tests(node, f"{prefix}{node.name}::", classes)

    def _find_class_tests(
        self, node: ast.ClassDef, prefix: str, classes: tuple[ast.ClassDef, ...]
    ) -> Iterator[tuple[str, _FoundTest]]:
        """Yield the tests that a class inherits within this module, and then its own, which override them."""
        classes = (*classes, node)
        self._class_bodies[node.body[0]] = node.body
        for base in reversed(node.bases):
            parent = self._classes.get(base.id) if isinstance(base, ast.Name) else None
            if parent and parent not in classes:
                yield from self._find_class_tests(parent, prefix, classes)
        yield from self._find_tests(node.body, prefix, classes)

    def source(self, name: str) -> str:
        """Return the code of one test function, with its decorators."""
        numbers = line_range(self.tests[name].node)
        return "".join(self._lines[numbers.start - 1 : numbers.stop - 1])

    def helper_sources(self) -> set[tuple[str, str]]:
        """Return each helper's name with its code. A class's code comes without its tests."""
        sources: set[tuple[str, str]] = set()
        for name, nodes in self._helpers.items():
            sources.update((name, self._code_of(node, kept=())) for node in nodes)
        return sources

    def dependencies(self, name: str) -> set[str]:
        """Return the helpers that a test may depend on, directly or not. Any mention of a name counts."""
        waiting = [node.name for node in self.tests[name].classes]
        waiting += words_of(self.source(name)) & self._helpers.keys()
        found = set()
        while waiting:
            helper = waiting.pop()
            if helper not in found:
                found.add(helper)
                for node in self._helpers.get(helper, ()):
                    waiting += words_of(self._code_of(node, kept=())) & self._helpers.keys()
        return found

    def only(self, names: Iterable[str]) -> str:
        """Return the module's text without its other tests, since a large module takes seconds to collect."""
        others = self._other_tests(self._body, self._needed_nodes(names))
        return self._lines_without(others, range(1, len(self._lines) + 1))

    def excerpt(self, names: Iterable[str], *, imports: bool = True) -> str:
        """Return these tests for a reader, with only the helpers and the imports that they use.

        Without `imports` the import statements are left out.
        """
        return self._joined(self._needed_code(self._needed_nodes(names)), imports)

    def helpers_of(self, names: Iterable[str], *, imports: bool = True) -> str:
        """Return the `excerpt` of these tests without the tests. A class that has nothing else goes too."""
        names = list(names)
        needed = self._needed_nodes(names)
        kept = needed - {self.tests[name].node for name in names}
        code = {}
        for node in self._needed_code(needed):
            if _is_test(node) and node not in kept:
                continue
            text = self._code_of(node, kept)
            if node not in needed or not _is_bare_class(text):
                code[node] = text
        return self._joined(code, imports)

    def segment(self, node: ast.stmt | ast.expr) -> str:
        """Return the code of one of the module's statements or expressions, as it was written."""
        lines = [
            line.encode(errors="surrogateescape") for line in self._lines[node.lineno - 1 : node.end_lineno]
        ]
        lines[-1] = lines[-1][: node.end_col_offset]  # Columns count bytes.
        lines[0] = lines[0][node.col_offset :]
        return b"".join(lines).decode(errors="surrogateescape")

    def dedented(self, statements: Sequence[ast.stmt]) -> str:
        """Return consecutive statements of a function as code that stands at the left margin."""
        if not statements:
            return ""
        first, last = line_range(statements[0]).start, line_range(statements[-1])[-1]
        written = textwrap.dedent("".join(self._lines[first - 1 : last])).rstrip()
        regenerated = ast.unparse(ast.Module(list(statements), []))
        # Dedenting changes a string that spans lines. The code is then given up for its regenerated form.
        with suppress(SyntaxError):
            if ast.unparse(ast.parse(written)) == regenerated:
                return written
        return regenerated

    def _needed_code(self, kept: Collection[ast.stmt]) -> dict[ast.stmt, str]:
        """Return the code of each top-level statement that is kept, or that one of those uses."""
        code: dict[ast.stmt, str] = {}
        waiting = [node for node in self._body if node in kept]
        while waiting:
            node = waiting.pop()
            if node not in code:
                code[node] = self._code_of(node, kept)
                for variable in _variables(code[node]):
                    waiting += self._helpers.get(variable, ())
        return code

    def _joined(self, code: Mapping[ast.stmt, str], imports: bool) -> str:
        text = "\n\n".join(code[node].rstrip() for node in sorted(code, key=lambda node: node.lineno))
        head = "\n".join(self.imports(_variables(text))) if imports else ""
        return f"{head}\n\n{text}".strip()

    @cached_property
    def _word_counts(self) -> Counter[str]:
        return Counter(re.findall(r"\w+", self._text))

    @cached_property
    def _helpers(self) -> dict[str, list[ast.stmt]]:
        """The statements that bind each helper's name."""
        helpers: dict[str, list[ast.stmt]] = {}
        for node in self._body:
            if isinstance(node, Function | ast.ClassDef) and not _is_test(node):
                helpers.setdefault(node.name, []).append(node)
            for target in assignment_targets(node):
                for name in words_of(ast.unparse(target)):
                    helpers.setdefault(name, []).append(node)
        return helpers

    def _needed_nodes(self, names: Iterable[str]) -> set[ast.stmt]:
        """Return the functions and the classes of these tests, and the other tests that they call."""
        needed: set[ast.stmt] = set()
        called: set[str] = set()
        for name in names:
            if test := self.tests.get(name):
                needed.update([test.node, *test.classes])
                called.update(_CALL_OF_TEST.findall(self.source(name)))
        return needed | {test.node for test in self.tests.values() if test.node.name in called}

    def _other_tests(self, body: list[ast.stmt], kept: Collection[ast.stmt]) -> Iterator[ast.stmt]:
        """Yield the tests that are not kept. A class of such tests goes whole, unless other code names it."""
        for node in body:
            if _is_test(node) and node not in kept:
                yield node
            elif isinstance(node, ast.ClassDef) and any(map(_is_test, node.body)):
                if node not in kept and self._word_counts[node.name] == 1:
                    yield node
                else:
                    yield from self._other_tests(node.body, kept)

    def _code_of(self, node: ast.stmt, kept: Collection[ast.stmt]) -> str:
        """Return a statement's code. Of the tests in a class, only the `kept` ones stay."""
        others = self._other_tests(node.body, kept) if isinstance(node, ast.ClassDef) else ()
        return self._lines_without(others, line_range(node))

    def _lines_without(self, nodes: Iterable[ast.stmt], numbers: Iterable[int]) -> str:
        """Join the lines with these numbers, without the nodes and the comments and blank lines above each.

        A class that loses all its statements gets a `pass`.
        """
        dropped = set(nodes)
        replacements: dict[int, str] = {}
        for node in dropped:
            first = line_range(node).start
            while first > 1 and is_blank_or_comment(self._lines[first - 2]):
                first -= 1
            replacements |= dict.fromkeys(range(first, line_range(node).stop), "")
            if node in self._class_bodies and dropped.issuperset(self._class_bodies[node]):
                indent = self._lines[node.lineno - 1][: node.col_offset]
                replacements[node.lineno] = f"{indent}pass\n"
        return "".join(replacements.get(number, self._lines[number - 1]) for number in numbers)

    def imports(self, used: Collection[str]) -> Iterator[str]:
        """Yield the module's import statements, each cut down to the names that are used."""
        for node in self._body:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            aliases = [alias for alias in node.names if _bound_name(alias) in used]
            if not aliases:
                continue
            if isinstance(node, ast.Import):
                yield ast.unparse(ast.Import(aliases))
            else:
                yield ast.unparse(ast.ImportFrom(node.module, aliases, node.level))


def _is_bare_class(code: str) -> bool:
    """Tell whether some code is a class with only a docstring or `pass`, and no base but unittest's."""
    match ast.parse(code).body:
        case [ast.ClassDef(bases=bases, body=body, decorator_list=[])]:
            is_plain = all(ast.unparse(base) in ("TestCase", "unittest.TestCase") for base in bases)
            return is_plain and all(isinstance(node, ast.Pass | ast.Expr) for node in body)
    return False


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


@functools.lru_cache(maxsize=32)
def _parse_module(text: str) -> PytestModule:
    return PytestModule(text)


def module_of(tree: Tree, test: str) -> PytestModule:
    """Return the module that holds a test. A file's path may stand in for the test's id."""
    return _parse_module(text_of(tree, file_of(test)))


def name_in_module(test: str) -> str:
    """Return a test's id without its file and its parameters, as `PytestModule` names it."""
    return function_of(test).partition("::")[2]


def tests_in(tree: Tree, path: str) -> list[str]:
    """Return the ids of a file's test functions, from top to bottom."""
    return [f"{path}::{name}" for name in module_of(tree, path).tests]


def excerpt(tree: Tree, test: str) -> str:
    """Return one test's code for a reader, with the helpers and the imports that it uses."""
    return module_of(tree, test).excerpt([name_in_module(test)])


def with_only_tests(tree: Tree, tests: Collection[str]) -> Tree:
    """Return a copy of a tree in which the files of these tests hold no other tests."""
    texts = {}
    for path in set(map(file_of, tests)):
        names = [name_in_module(test) for test in tests if file_of(test) == path]
        texts[path] = module_of(tree, path).only(names)
    return with_texts(tree, texts)


def without_tests(tree: Tree, tests: Collection[str]) -> Tree:
    """Return a copy of a tree from which the functions of these tests are removed."""
    texts = {}
    for path in set(map(file_of, tests)):
        module = module_of(tree, path)
        gone = {module.tests[name_in_module(test)].node for test in tests if file_of(test) == path}
        texts[path] = module.only(name for name, test in module.tests.items() if test.node not in gone)
    return with_texts(tree, texts)


def changed_tests(before: Tree, after: Tree, path: str) -> list[str]:
    """Return a file's tests that are new, or whose code or helpers differ in more than their layout."""
    old = module_of(before, path)
    new = module_of(after, path)
    changed_helpers = {name for name, _ in new.helper_sources() - old.helper_sources()}

    def has_changed(name: str) -> bool:
        if name not in old.tests:
            return True
        # Most of a large module is as it was, and needs no closer look.
        same_helpers = not changed_helpers or changed_helpers.isdisjoint(new.dependencies(name))
        if same_helpers and old.source(name) == new.source(name):
            return False
        old_code = old.excerpt([name], imports=False)
        new_code = new.excerpt([name], imports=False)
        if old_code.split() == new_code.split():
            return False
        return ast.dump(ast.parse(old_code)) != ast.dump(ast.parse(new_code))

    return [f"{path}::{name}" for name in new.tests if has_changed(name)]
