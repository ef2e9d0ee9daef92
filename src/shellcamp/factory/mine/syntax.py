"""Read Python source as lines and as a syntax tree. Line numbers count from 1, as they do in `ast`."""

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
    """Return a file's text without its byte order mark, which Python's parser refuses in a string."""
    return without_bom(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")


def lines_of(text: str) -> list[str]:
    """Split a text into lines with their ends. Unlike `splitlines`, it does not break at form feeds."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def words_of(text: str) -> set[str]:
    """Return all the words of a text, including those in strings and comments."""
    return set(re.findall(r"\w+", text))


def is_blank_or_comment(line: str) -> bool:
    """Tell whether a line holds nothing, or starts with `#` after its indentation."""
    stripped = line.strip()
    return not stripped or stripped.startswith("#")


@functools.lru_cache(maxsize=16)
def parse(text: str) -> ast.Module:
    """Parse a module, or raise Rejected. The result is cached, so callers must not change it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source_of(text))
    except (SyntaxError, ValueError, RecursionError) as error:
        raise Rejected("unreadable", f"a file is not Python that this host's can read: {error}") from error


def line_range(node: ast.stmt) -> range:
    """Return the numbers of a statement's lines, including those of its decorators."""
    decorators = getattr(node, "decorator_list", ())
    first = min([node.lineno, *(decorator.lineno for decorator in decorators)])
    return range(first, (node.end_lineno or node.lineno) + 1)


def assignment_targets(node: ast.stmt) -> list[ast.expr]:
    """Return what a plain or annotated assignment assigns to. Any other statement has no targets."""
    if isinstance(node, ast.Assign):
        return node.targets
    if isinstance(node, ast.AnnAssign):
        return [node.target]
    return []


def definitions(text: str) -> dict[str, Definition]:
    """Return a module's classes, functions and methods by their dotted names, without inner functions.

    Of several definitions with one name, such as overloads, the last counts.
    """
    return dict(_definitions_in(parse(text).body, ""))


def _definitions_in(body: Iterable[ast.AST], prefix: str) -> Iterator[tuple[str, Definition]]:
    for node in body:
        if isinstance(node, Definition):
            yield prefix + node.name, node
        if isinstance(node, ast.ClassDef):
            yield from _definitions_in(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
            yield from _definitions_in(ast.iter_child_nodes(node), prefix)


def enclosing_definition(defined: dict[str, Definition], line: int) -> str:
    """Return the name of the innermost definition that holds a line, or "" if none does."""
    return max((name for name, node in defined.items() if line in line_range(node)), key=len, default="")


def names_in(code: ast.AST) -> set[str]:
    """Return the names of the variables, attributes, arguments, definitions and imports in some code."""
    names = set()
    for node in ast.walk(code):
        for field in ("id", "attr", "arg", "name"):
            name = getattr(node, field, None)
            if isinstance(name, str):
                names.add(name)
    return names


@functools.lru_cache(maxsize=16)
def prose_lines(text: str) -> frozenset[int]:
    """Return the numbers of a module's lines that are blank, a comment or part of a docstring."""
    numbers = {number for number, line in enumerate(lines_of(text), 1) if is_blank_or_comment(line)}
    nodes: list[ast.Module | Definition] = [parse(text), *definitions(text).values()]
    for node in nodes:
        if ast.get_docstring(node) is None:
            continue
        docstring = node.body[0]
        # A docstring on the line of its `def` shares that line with code.
        if isinstance(node, ast.Module) or docstring.lineno != node.lineno:
            numbers.update(line_range(docstring))
    return frozenset(numbers)
