"""A test module's tests, found without running it, and copies that hold only some of them."""

import ast
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from re import findall

from shellcamp.factory.mine.records import Tree, file_of, function_of, text_of, with_texts
from shellcamp.factory.mine.syntax import Function, lines_of, parse, source_of, span, words_of


def _is_test(node: ast.AST) -> bool:
    if not (isinstance(node, Function) and node.name.startswith("test")):
        return False
    return not any(
        ast.unparse(getattr(each, "func", each)).endswith("fixture") for each in node.decorator_list
    )


def _variables(code: str) -> set[str]:
    """Arguments too, since they name fixtures."""
    nodes = list(ast.walk(ast.parse(code)))
    return {n.id for n in nodes if isinstance(n, ast.Name)} | {n.arg for n in nodes if isinstance(n, ast.arg)}


@dataclass(frozen=True)
class _FoundTest:
    """A test function, with each class that it lies in or is inherited from."""

    node: Function
    classes: tuple[ast.ClassDef, ...] = ()


class PytestModule:
    """Its tests go by pytest's ids, without the file and the parameters."""

    def __init__(self, text: str) -> None:
        self._text, self._lines, self._body = text, lines_of(source_of(text)), parse(text).body
        self._bodies: dict[ast.stmt, list[ast.stmt]] = {}
        """Each class's, by its first statement."""
        self._classes = {node.name: node for node in self._body if isinstance(node, ast.ClassDef)}
        self.tests = dict(self._find(self._body, "", ()))

    def _find(
        self, body: Iterable[ast.stmt], prefix: str, classes: tuple[ast.ClassDef, ...]
    ) -> Iterator[tuple[str, _FoundTest]]:
        for node in body:
            if isinstance(node, Function) and _is_test(node):
                yield prefix + node.name, _FoundTest(node, classes)
            elif isinstance(node, ast.ClassDef):
                yield from self._members(node, f"{prefix}{node.name}::", classes)

    def _members(
        self, node: ast.ClassDef, prefix: str, classes: tuple[ast.ClassDef, ...]
    ) -> Iterator[tuple[str, _FoundTest]]:
        classes, self._bodies[node.body[0]] = (*classes, node), node.body
        for base in reversed(node.bases):
            if (parent := self._classes.get(getattr(base, "id", ""))) and parent not in classes:
                yield from self._members(parent, prefix, classes)
        yield from self._find(node.body, prefix, classes)

    def _cut(self, numbers: range) -> str:
        return "".join(self._lines[numbers.start - 1 : numbers.stop - 1])

    def source(self, name: str) -> str:
        return self._cut(span(self.tests[name].node))

    def helpers(self) -> set[tuple[str, str]]:
        """Each name at the top level, with its code apart from tests."""
        return {(name, self._part(node, ())) for name, nodes in self._helpers.items() for node in nodes}

    def reach(self, name: str) -> set[str]:
        """The top-level names that a test may depend on."""
        found = [node.name for node in self.tests[name].classes]
        found += words_of(self.source(name)) & self._helpers.keys()
        for each in found:
            for node in self._helpers.get(each, ()):
                found += (words_of(self._part(node, ())) & self._helpers.keys()).difference(found)
        return set(found)

    def _part(self, node: ast.stmt, kept: Collection[ast.stmt], marks: Collection[int] = ()) -> str:
        others = self._others(node.body, kept) if isinstance(node, ast.ClassDef) else ()
        return self._without(others, (number for number in span(node) if number not in marks))

    @cached_property
    def _uses(self) -> Counter[str]:
        return Counter(findall(r"\w+", self._text))

    @cached_property
    def _helpers(self) -> dict[str, list[ast.stmt]]:
        """What binds each name at the top level, apart from imports."""
        found: dict[str, list[ast.stmt]] = {}
        for node in self._body:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    for name in words_of(ast.unparse(target)):
                        found.setdefault(name, []).append(node)
            elif isinstance(node, Function | ast.ClassDef) and not _is_test(node):
                found.setdefault(node.name, []).append(node)
        return found

    def _without(self, nodes: Iterable[ast.stmt], within: Iterable[int]) -> str:
        """Each goes with the comments and blank lines above it. A class that loses all gets a `pass`."""
        gone: dict[int, str] = {}
        for node in (dropped := set(nodes)):
            first = span(node).start
            while first > 1 and self._lines[first - 2].strip()[:1] in ("", "#"):
                first -= 1
            gone |= dict.fromkeys(range(first, span(node).stop), "")
            if node in self._bodies and dropped.issuperset(self._bodies[node]):
                gone[node.lineno] = f"{self._lines[node.lineno - 1][: node.col_offset]}pass\n"
        return "".join(gone.get(number, self._lines[number - 1]) for number in within)

    def _others(self, body: list[ast.stmt], kept: Collection[ast.stmt]) -> Iterator[ast.stmt]:
        for node in body:
            if _is_test(node) and node not in kept:
                yield node
            elif isinstance(node, ast.ClassDef) and any(map(_is_test, node.body)):
                unused = node not in kept and self._uses[node.name] == 1
                yield from [node] if unused else self._others(node.body, kept)

    def _nodes(self, names: Iterable[str]) -> set[ast.stmt]:
        cases = [self.tests[name] for name in names if name in self.tests]
        kept: set[ast.stmt] = {node for case in cases for node in (case.node, *case.classes)}
        called = set(
            findall(r"(?<!def )\b(test\w*)\(", "".join(self._cut(span(case.node)) for case in cases))
        )
        return kept | {case.node for case in self.tests.values() if case.node.name in called}

    def only(self, names: Iterable[str]) -> str:
        """The module without its other tests. A large one takes seconds to collect."""
        return self._without(self._others(self._body, self._nodes(names)), range(1, len(self._lines) + 1))

    def excerpt(self, names: Iterable[str], *, imports: bool = True, decorators: bool = True) -> str:
        """For a reader: these tests, with the helpers and imports that they name."""
        kept = self._nodes(names)
        parts: dict[ast.stmt, str] = {}
        waiting = [node for node in self._body if node in kept]
        cases = [node for node in kept if isinstance(node, Function) and not decorators]
        marks = {n for node in cases for n in range(span(node).start, node.lineno)}
        while waiting:
            if (node := waiting.pop()) not in parts:
                parts[node] = self._part(node, kept, marks)
                used = _variables(parts[node])
                waiting += [each for word in used for each in self._helpers.get(word, ())]
        text = "\n\n".join(parts[node].rstrip() for node in sorted(parts, key=lambda node: node.lineno))
        head = "\n".join(self._imports(_variables(text))) if imports else ""
        return f"{head}\n\n{text}".strip()

    def _imports(self, used: Collection[str]) -> Iterator[str]:
        for node in self._body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [each for each in node.names if (each.asname or each.name.partition(".")[0]) in used]
                if names and isinstance(node, ast.Import):
                    yield ast.unparse(ast.Import(names))
                elif names and isinstance(node, ast.ImportFrom):
                    yield ast.unparse(ast.ImportFrom(node.module, names, node.level))


@functools.lru_cache(maxsize=32)
def _module(text: str) -> PytestModule:
    return PytestModule(text)


def module_of(tree: Tree, test: str) -> PytestModule:
    """`test` is a path, or an id that begins with one."""
    return _module(text_of(tree, file_of(test)))


def local(test: str) -> str:
    return function_of(test).partition("::")[2]


def tests_in(tree: Tree, path: str) -> list[str]:
    return [f"{path}::{name}" for name in module_of(tree, path).tests]


def excerpt(tree: Tree, test: str, *, imports: bool = True, decorators: bool = True) -> str:
    return module_of(tree, test).excerpt([local(test)], imports=imports, decorators=decorators)


def with_only_tests(tree: Tree, tests: Collection[str]) -> Tree:
    """The files of these tests hold no others."""
    return with_texts(
        tree,
        {
            path: module_of(tree, path).only(local(test) for test in tests if file_of(test) == path)
            for path in set(map(file_of, tests))
        },
    )


def without_tests(tree: Tree, tests: Collection[str]) -> Tree:
    """Without these tests."""
    texts = {}
    for path in set(map(file_of, tests)):
        module = module_of(tree, path)
        gone = {module.tests[local(test)].node for test in tests if file_of(test) == path}
        texts[path] = module.only(name for name, case in module.tests.items() if case.node not in gone)
    return with_texts(tree, texts)


def changed_tests(before: Tree, after: Tree, path: str) -> list[str]:
    """Those that are new, or whose code or helpers differ in more than layout."""
    old, new = module_of(before, path), module_of(after, path)

    def differs(name: str) -> bool:
        one, other = (module.excerpt([name], imports=False) for module in (old, new))
        return one.split() != other.split() and ast.dump(ast.parse(one)) != ast.dump(ast.parse(other))

    # Most of a large module is as it was, and needs no closer look.
    names = old.tests.keys() & new.tests.keys()
    same = {name for name in names if old.source(name) == new.source(name)}
    if moved := {name for name, text in new.helpers() - old.helpers()}:
        same = {name for name in same if not moved & new.reach(name)}
    changed = (name for name in new.tests if name not in names or (name not in same and differs(name)))
    return [f"{path}::{name}" for name in changed]
