"""A digest of the user's own code, by which an edit is noticed before it mixes with stored results.

It covers the module that a recipe names, the user's modules which that one imports, and the files that
they read by a literal name. The code is parsed and never run here, and its comments do not count.
"""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shellcamp.core.files import hash_file

_INSTALLED = tuple(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))


def source_digest(reference: str) -> str:
    """Return the digest of the code behind `module:attribute`, which must have been loaded already."""
    entry = reference.partition(":")[0]
    package = entry.partition(".")[0]
    parts: dict[str, list[str]] = {}
    waiting = list(_with_parents(entry))
    while waiting:
        name = waiting.pop()
        if name in parts or not (file := _own_file(name, package)):
            continue
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # It may be compiled, or an optional import that is broken.
            parts[name] = [hash_file(file)]
            continue
        tree.body = [statement for statement in tree.body if not _starts_the_work(statement, reference)]
        parts[name] = [ast.unparse(tree), *map(hash_file, _files_read(tree, file.parent))]
        waiting += _imports(tree, name if file.stem == "__init__" else name.rpartition(".")[0])
    return hashlib.sha256(ascii(sorted(parts.items())).encode()).hexdigest()[:16]


def _own_file(name: str, package: str) -> Path | None:
    """Find a module's file. Of installed libraries, only `package` counts as the user's own."""
    top, *below = name.split(".")
    if top == "shellcamp" or not (place := _place_of(top)):
        return None
    if top != package and any(map(place.resolve().is_relative_to, _INSTALLED)):
        return None
    path = place.joinpath(*below)
    candidates = (path, path / "__init__.py", path.with_suffix(".py"))
    return next((file for file in candidates if file.is_file()), None)


def _place_of(top: str) -> Path | None:
    """Return the file of a top-level module, or the folder of a package."""
    if top == "__main__":
        script = getattr(sys.modules[top], "__file__", None)
        return Path(script) if script else None
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            folders = list(spec.submodule_search_locations or ())
            return Path(folders[0] if folders else spec.origin or "")
    return None


def _starts_the_work(statement: ast.stmt, reference: str) -> bool:
    """A script may both define an agent and evaluate it. The second part is free to change."""
    if getattr(statement, "name", None) == reference.partition(":")[2]:
        return False
    return not _strings(statement).isdisjoint(("__main__", reference))


def _with_parents(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _with_parents(alias.name)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import may lead out of the package.
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    yield from _with_parents(f"{module}.{alias.name}")


def _files_read(tree: ast.Module, folder: Path) -> Iterator[Path]:
    """Find the files that are read and never written, beside the module or in the current folder."""
    constants = {
        target.id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    read, written = set[Path](), set[Path]()
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call):
            continue
        function = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if function not in ("open", "read_text", "read_bytes", "write_text", "write_bytes"):
            continue
        place = call.func.value if isinstance(call.func, ast.Attribute) else next(iter(call.args), call)
        modes = {text for text in _strings(call) if text and set(text) <= set("rwaxbt+")}
        writes = function.startswith("write") or any(set(mode) & set("wax+") for mode in modes)
        (written if writes else read).add(Path(*_path_parts(place, constants)))
    for path in sorted(read - written):
        with suppress(OSError, ValueError):  # The strings may be no path at all.
            if not path.is_absolute() and (
                found := [file for file in (folder / path, path) if file.is_file()]
            ):
                yield found[0]


def _path_parts(node: ast.AST, constants: dict[str, ast.expr]) -> Iterator[str]:
    """Yield the strings of an expression such as `HERE / "prompts" / NAME`, from left to right."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.Name) and node.id in constants:
        others = {name: value for name, value in constants.items() if name != node.id}
        yield from _path_parts(constants[node.id], others)
    for child in ast.iter_child_nodes(node):
        yield from _path_parts(child, constants)


def _strings(node: ast.AST) -> set[str]:
    constants = (child.value for child in ast.walk(node) if isinstance(child, ast.Constant))
    return {value for value in constants if isinstance(value, str)}
