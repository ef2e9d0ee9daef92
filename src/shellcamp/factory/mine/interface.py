"""What the tests rely on and nobody could guess: new names, signatures, docstrings and exact wording."""

import ast
import copy
import functools
import re
from collections.abc import Collection, Iterable, Iterator

from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.patch import Patch
from shellcamp.factory.mine.syntax import Definition, Function, definitions, names_in, parse, span, words_of

_LEAST_TEXT = 4


def _is_public(name: str, used: Collection[str]) -> bool:
    return all(part in used or not part.startswith("_") or part.endswith("__") for part in name.split("."))


def _stub(node: Definition, docstring: str | None, members: Iterable[ast.stmt] = ()) -> Definition:
    stub = copy.copy(node)
    said: list[ast.stmt] = []
    if docstring:
        said.append(ast.Expr(ast.Constant(docstring)))
    stub.body = [*said, *members] or [ast.Expr(ast.Constant(...))]
    return stub


def _whole(node: Definition, used: Collection[str]) -> Definition:
    members: list[ast.stmt] = []
    for each in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(each, Definition) and _is_public(each.name, used):
            members.append(_whole(each, used))
        elif isinstance(each, ast.AnnAssign) and _is_public(ast.unparse(each.target), used):
            members.append(each)
    return _stub(node, ast.get_docstring(node, clean=False), members)


def _signature(node: Definition) -> object:
    if not isinstance(node, Function):
        return None
    names = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    return names, [ast.unparse(each) for each in (*node.args.defaults, *node.args.kw_defaults) if each]


def _news(old: Definition, new: Definition) -> str:
    """The docstring's paragraphs that are new."""
    known = " ".join((ast.get_docstring(old) or "").split())
    parts = re.split(r"\n\s*\n|\n(?=:(?:param|return|raise))", ast.get_docstring(new) or "")
    text = "\n\n".join(part for part in parts if " ".join(part.split()) not in known)
    return text and "".join(f"\n    {line}".rstrip(" ") for line in text.splitlines()) + "\n    "


def stubs(patch: Patch, used: Collection[str]) -> Iterator[str]:
    """`used` has the names in the tests. A private definition that they use is interface too."""
    for path in patch.modules:
        old, new = map(definitions, patch.texts(path))
        for name, node in new.items():
            parent = name.rpartition(".")[0]
            if not _is_public(name, used) or (parent and parent not in old):
                continue
            where = f"{path}, in class {parent}" if parent else path
            if name not in old:
                yield f"# {where}: new\n{ast.unparse(_whole(node, used))}"
            elif (news := _news(old[name], node)) or _signature(old[name]) != _signature(node):
                what = "changed" + ", with what its docstring gains" * bool(news)
                yield f"# {where}: {what}\n{ast.unparse(_stub(node, news))}"


@functools.lru_cache(maxsize=256)
def _words(data: bytes) -> frozenset[str]:
    return frozenset(words_of(data.decode(errors="replace")))


def new_names(patch: Patch, layout: SourceLayout) -> set[str]:
    """Those that the solution brings: attributes, parameters and what its modules define."""
    old = (
        file.data for path, file in patch.before.items() if layout.is_source(path) and path.endswith(".py")
    )
    fresh, found = words_of(" ".join(patch.added_code().values())).difference(*map(_words, old)), set()
    for path in patch.modules if fresh else ():
        top = parse(patch.texts(path)[1])
        holders: list[ast.Module | ast.ClassDef] = [top]
        for node in ast.walk(top):
            holders += [node] if isinstance(node, ast.ClassDef) else []
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                found.add(node.attr)
            elif isinstance(node, Definition):
                found.add(node.name)
        for each in (node for holder in holders for node in holder.body):
            if isinstance(each, ast.Assign | ast.AnnAssign):
                found.update(*map(names_in, each.targets if isinstance(each, ast.Assign) else [each.target]))
    return found & fresh


def imports(module: str, names: Collection[str], told: str) -> Iterator[str]:
    """A test module's imports of those names, unless `told` shows them."""
    for node in ast.walk(parse(module)) if names else ():
        if isinstance(node, ast.ImportFrom):
            start = f"from {'.' * node.level}{node.module or ''} import "
            for name in (each.name for each in node.names if each.name in names):
                if not re.search(rf"{re.escape(start)}.*\b{name}\b", told):
                    yield start + name


def private_state(patch: Patch, layout: SourceLayout) -> set[str]:
    """New private variables. A test that reads one would fail every solution but this."""
    defined = {node.name for path in patch.modules for node in definitions(patch.texts(path)[1]).values()}
    return {name for name in new_names(patch, layout) - defined if not _is_public(name, ())}


def _strings(top: ast.AST) -> Iterator[tuple[str, int]]:
    """With its line. An f-string counts as its pieces, and a docstring not at all."""
    prose = {node.value for node in ast.walk(top) if isinstance(node, ast.Expr)}
    for node in ast.walk(top):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in prose:
            yield node.value.strip(), node.lineno


def _strings_near(patch: Patch, path: str, side: int) -> list[str]:
    """Those in the top-level statements that the patch changes, before it or after."""
    lines = {n for hunk in patch.hunks if hunk.path == path for n in (hunk.removed, hunk.added)[side]}
    nodes = (node for node in parse(patch.texts(path)[side]).body if not lines.isdisjoint(span(node)))
    return [text for node in nodes for text, _ in sorted(_strings(node), key=lambda each: each[1])]


def _shared(ours: str, theirs: str) -> str:
    """What two strings have in common, if that is no accident. Theirs may be a pattern."""
    if ours in theirs or theirs in ours:
        return min(ours, theirs, key=len)
    words = re.findall(r"\w+", theirs)
    runs = (r"\W+".join(words[index : index + 3]) for index in range(len(words) - 2))
    return next((hit[0] for run in runs if (hit := re.search(run, ours))), "")


def compared_strings(patch: Patch, tests: Iterable[str], told: str) -> list[str]:
    """The solution's new strings that the tests' code compares with, and that `told` lacks."""
    theirs = {text for code in tests for text, _ in _strings(ast.parse(code)) if len(text) >= _LEAST_TEXT}
    found = []
    for path in patch.modules:
        old, new = (_strings_near(patch, path, side) for side in (0, 1))
        for text in new:
            if len(text) >= _LEAST_TEXT and text not in old:
                found += [text] * any(_shared(text, other) not in told for other in theirs)
    return list(dict.fromkeys(found))
