"""Find what the hidden tests rely on and nobody could guess: new names, signatures, docstrings and wording.

The instruction has to tell these, or only the original solution could pass.

Throughout, `patch` is the task's solution, and `told` is the text that the instruction has so far.
"""

import ast
import copy
import functools
import re
from collections.abc import Collection, Iterable, Iterator

from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.patch import Patch
from shellcamp.factory.mine.records import text_of
from shellcamp.factory.mine.syntax import (
    Definition,
    Function,
    assignment_targets,
    definitions,
    line_range,
    names_in,
    parse,
    words_of,
)

_MIN_STRING_CHARACTERS = 4
_MIN_SHARED_WORDS = 3
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n|\n(?=:(?:param|return|raise))")
"""A blank line, or the start of one of Sphinx's fields."""


# Signatures and docstrings.


def stubs(patch: Patch, used: Collection[str]) -> Iterator[str]:
    """Yield, without its body, each public definition that is new or has a new signature or docstring.

    `used` has the names in the tests. A private definition that the tests use counts as public.
    """
    for path in patch.modules:
        old, new = map(definitions, patch.texts(path))
        for name, node in new.items():
            parent = name.rpartition(".")[0]
            in_new_class = bool(parent) and parent not in old  # The class's own stub shows its members.
            if in_new_class or not _is_public(name, used):
                continue
            where = f"{path}, in class {parent}" if parent else path
            if name not in old:
                yield f"# {where}: new\n{ast.unparse(_stub_with_members(node, used))}"
            elif additions := _docstring_additions(old[name], node):
                stub = ast.unparse(_stub(node, additions))
                yield f"# {where}: changed, with what its docstring gains\n{stub}"
            elif _signature(old[name]) != _signature(node):
                yield f"# {where}: changed\n{ast.unparse(_stub(node, None))}"


def _is_public(dotted_name: str, used: Collection[str]) -> bool:
    """Tell whether each part of a name is public, is a dunder name, or is among the `used` names."""
    parts = dotted_name.split(".")
    return all(part in used or not part.startswith("_") or part.endswith("__") for part in parts)


def _stub(node: Definition, docstring: str | None, members: Iterable[ast.stmt] = ()) -> Definition:
    """Return a copy of a definition whose body is only this docstring and these members, or else `...`."""
    body: list[ast.stmt] = []
    if docstring:
        body.append(ast.Expr(ast.Constant(docstring)))
    body += members
    stub = copy.copy(node)
    stub.body = body or [ast.Expr(ast.Constant(...))]
    return stub


def _stub_with_members(node: Definition, used: Collection[str]) -> Definition:
    """Return a stub with the whole docstring. A class's has its public methods and fields too."""
    members: list[ast.stmt] = []
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            if isinstance(member, Definition) and _is_public(member.name, used):
                members.append(_stub_with_members(member, used))
            elif isinstance(member, ast.AnnAssign) and _is_public(ast.unparse(member.target), used):
                members.append(member)
    return _stub(node, ast.get_docstring(node, clean=False), members)


def _signature(node: Definition) -> tuple[list[str], list[str]] | None:
    """Return the names of a function's parameters and their defaults. A class has no signature."""
    if not isinstance(node, Function):
        return None
    names = [child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg)]
    defaults = [ast.unparse(value) for value in (*node.args.defaults, *node.args.kw_defaults) if value]
    return names, defaults


def _docstring_additions(old: Definition, new: Definition) -> str:
    """Return the paragraphs that a docstring gains, indented as a docstring. The text is empty if none."""
    old_text = " ".join((ast.get_docstring(old) or "").split())
    paragraphs = _PARAGRAPH_BREAK.split(ast.get_docstring(new) or "")
    text = "\n\n".join(paragraph for paragraph in paragraphs if " ".join(paragraph.split()) not in old_text)
    if not text:
        return ""
    return "".join(f"\n    {line}".rstrip(" ") for line in text.splitlines()) + "\n    "


# New names.


def new_names(patch: Patch, layout: SourceLayout) -> set[str]:
    """Return the names that the solution defines, and that occur nowhere in the source before it."""
    new_words = words_of(" ".join(patch.added_code().values()))
    for path, file in patch.before.items():
        if layout.is_source(path) and path.endswith(".py"):
            new_words -= _words_of_file(file.data)
    if not new_words:
        return set()
    defined: set[str] = set()
    for path in patch.modules:
        defined |= _defined_names(parse(text_of(patch.after, path)))
    return defined & new_words


@functools.lru_cache(maxsize=256)
def _words_of_file(data: bytes) -> frozenset[str]:
    return frozenset(words_of(data.decode(errors="replace")))


def _defined_names(module: ast.Module) -> set[str]:
    """Return a module's functions, classes, assigned attributes, and variables outside its functions."""
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
        if isinstance(node, Definition):
            names.add(node.name)
        if isinstance(node, ast.Module | ast.ClassDef):
            for statement in node.body:
                for target in assignment_targets(statement):
                    names |= names_in(target)
    return names


def imports(module: str, names: Collection[str], told: str) -> Iterator[str]:
    """Yield the imports of these names in a test module's text, apart from those that `told` shows."""
    if not names:
        return
    for node in ast.walk(parse(module)):
        if isinstance(node, ast.ImportFrom):
            start = f"from {'.' * node.level}{node.module or ''} import "
            for alias in node.names:
                if alias.name in names and not re.search(rf"{re.escape(start)}.*\b{alias.name}\b", told):
                    yield start + alias.name


def private_state(patch: Patch, layout: SourceLayout) -> set[str]:
    """Return the solution's new private variables. A test that reads one would fail every other solution."""
    functions_and_classes: set[str] = set()
    for path in patch.modules:
        functions_and_classes.update(node.name for node in definitions(text_of(patch.after, path)).values())
    return {name for name in new_names(patch, layout) - functions_and_classes if not _is_public(name, ())}


# Exact wording.


def compared_strings(patch: Patch, tests: Iterable[str], told: str) -> list[str]:
    """Return the solution's new strings that the code of the `tests` compares with, and that `told` lacks."""
    test_strings: set[str] = set()
    for code in tests:
        test_strings.update(_strings(ast.parse(code)))
    compared = []
    for path in patch.modules:
        old_text, new_text = patch.texts(path)
        hunks = patch.hunks_of(path)
        old_strings = _strings_around(old_text, {line for hunk in hunks for line in hunk.removed})
        new_strings = _strings_around(new_text, {line for hunk in hunks for line in hunk.added})
        for string in new_strings:
            if string in old_strings or string in compared:
                continue
            shared_parts = (_shared_part(string, test_string) for test_string in test_strings)
            if any(part and part not in told for part in shared_parts):
                compared.append(string)
    return compared


def _strings(code: ast.AST) -> list[str]:
    """Return the stripped strings in some code, line by line, apart from docstrings and very short ones.

    An f-string counts as its literal pieces.
    """
    docstrings = {node.value for node in ast.walk(code) if isinstance(node, ast.Expr)}
    constants = [node for node in ast.walk(code) if isinstance(node, ast.Constant) and node not in docstrings]
    constants.sort(key=lambda node: node.lineno)
    strings = [node.value.strip() for node in constants if isinstance(node.value, str)]
    return [string for string in strings if len(string) >= _MIN_STRING_CHARACTERS]


def _strings_around(text: str, lines: set[int]) -> list[str]:
    """Return the strings in those of a module's top-level statements that hold one of these lines."""
    strings = []
    for statement in parse(text).body:
        if not lines.isdisjoint(line_range(statement)):
            strings += _strings(statement)
    return strings


def _shared_part(string: str, test_string: str) -> str:
    """Return what two strings have in common, or "" if it is so little that it may be an accident.

    The test's string may be a regular expression, so only its words are looked for.
    """
    if string in test_string or test_string in string:
        return min(string, test_string, key=len)
    words = re.findall(r"\w+", test_string)
    for start in range(len(words) - _MIN_SHARED_WORDS + 1):
        if match := re.search(r"\W+".join(words[start : start + _MIN_SHARED_WORDS]), string):
            return match[0]
    return ""
