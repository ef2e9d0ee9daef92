"""Python source as lines and as a syntax tree."""

import ast
import functools
import re
import warnings
from collections.abc import Iterable, Iterator

from shellcamp.core.files import without_bom
from shellcamp.factory.mine.records import Rejected

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef


def source_of(text: str) -> str:
    """Give a file's text as Python's parser wants it. The tree keeps a byte order mark, which it refuses."""
    return without_bom(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")


def lines_of(text: str) -> list[str]:
    """`splitlines` would also break at form feeds, which Python does not count."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def words_of(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


@functools.lru_cache(maxsize=16)
def parse(text: str) -> ast.Module:
    """Callers share the result, and must not change it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source_of(text))
    except (SyntaxError, ValueError, RecursionError) as error:
        raise Rejected("unreadable", f"a file is not Python that this host's can read: {error}") from error


def span(node: ast.stmt) -> range:
    """Its line numbers, with its decorators'."""
    first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
    return range(first, (node.end_lineno or node.lineno) + 1)


def _definitions(body: Iterable[ast.AST], prefix: str) -> Iterator[tuple[str, Definition]]:
    for node in body:
        if isinstance(node, Definition):
            yield prefix + node.name, node
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
            yield from _definitions(ast.iter_child_nodes(node), prefix)


def definitions(text: str) -> dict[str, Definition]:
    """Classes, functions and methods by dotted name, without inner functions. The last overload wins."""
    return dict(_definitions(parse(text).body, ""))


def owner(found: dict[str, Definition], line: int) -> str:
    """The innermost of them that holds a line, or ""."""
    return max((name for name, node in found.items() if line in span(node)), key=len, default="")


def names_in(node: ast.AST) -> set[str]:
    """Variables, attributes, arguments and imports."""
    fields = ("id", "attr", "arg", "name")
    return {
        name for each in ast.walk(node) for key in fields if isinstance(name := getattr(each, key, 0), str)
    }


@functools.lru_cache(maxsize=16)
def prose_lines(text: str) -> frozenset[int]:
    """Those of docstrings, and those that are blank or a comment."""
    found = {number for number, line in enumerate(lines_of(text), 1) if line.strip()[:1] in ("", "#")}
    holders: list[ast.Module | Definition] = [parse(text), *definitions(text).values()]
    for node in holders:
        if ast.get_docstring(node) is not None and node.body[0].lineno != getattr(node, "lineno", 0):
            found.update(span(node.body[0]))
    return frozenset(found)
