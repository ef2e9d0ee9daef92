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
"""The folders of the standard library and of installed packages."""


_FILE_FUNCTIONS = ("open", "read_text", "read_bytes", "write_text", "write_bytes")


def source_digest(reference: str) -> str:
    """Return the digest of the code behind `module:attribute`, which must have been loaded already."""
    entry = reference.partition(":")[0]
    package = entry.partition(".")[0]
    parts: dict[str, list[str]] = {}
    waiting = list(_with_parents(entry))
    while waiting:
        name = waiting.pop()
        if name in parts:
            continue
        file = _own_file(name, package)
        if file is None:
            continue
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # The file may be compiled, or an optional import that is broken.
            parts[name] = [hash_file(file)]
            continue
        tree.body = [statement for statement in tree.body if not _starts_the_work(statement, reference)]
        parts[name] = [ast.unparse(tree), *map(hash_file, _files_read(tree, file.parent))]
        own_package = name if file.stem == "__init__" else name.rpartition(".")[0]
        waiting += _imports(tree, own_package)
    return hashlib.sha256(ascii(sorted(parts.items())).encode()).hexdigest()[:16]


def _own_file(name: str, package: str) -> Path | None:
    """Find the file of the module `name`, or return None unless it is the user's own code.

    `package` is the top-level package that the recipe names. It counts as the user's even if it is installed,
    and all other installed libraries do not.
    """
    top, *below = name.split(".")
    place = None if top == "shellcamp" else _place_of(top)
    if place is None:
        return None
    if top != package and any(place.resolve().is_relative_to(folder) for folder in _INSTALLED):
        return None
    path = place.joinpath(*below)
    for file in (path, path / "__init__.py", path.with_suffix(".py")):
        if file.is_file():
            return file
    return None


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
    """Tell whether a statement starts the evaluation, in a script that also defines the agent.

    Such a statement holds the string "__main__" or the `module:attribute` in `reference`. It is left out of
    the digest, so that editing how the evaluation is started does not count as editing the agent.
    """
    if getattr(statement, "name", None) == reference.partition(":")[2]:
        return False
    return not _strings(statement).isdisjoint(("__main__", reference))


def _with_parents(name: str) -> Iterator[str]:
    """Yield a module's dotted name, and then the name of each package above it."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield the names of all modules that the code may import. Some may turn out to be no modules."""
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
    constants = _module_constants(tree)
    read: set[Path] = set()
    written: set[Path] = set()
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call):
            continue
        function = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        if function not in _FILE_FUNCTIONS:
            continue
        path = Path(*_path_parts(_path_expression(call), constants))
        if function.startswith("write") or _has_writing_mode(call):
            written.add(path)
        else:
            read.add(path)
    for path in sorted(read - written):
        if path.is_absolute():
            continue
        with suppress(OSError, ValueError):  # The strings may be no path at all.
            found = [file for file in (folder / path, path) if file.is_file()]
            if found:
                yield found[0]


def _module_constants(tree: ast.Module) -> dict[str, ast.expr]:
    """Return the expression that the top level of a module assigns to each name."""
    constants = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign):
            for target in statement.targets:
                if isinstance(target, ast.Name):
                    constants[target.id] = statement.value
    return constants


def _path_expression(call: ast.Call) -> ast.expr:
    """Return the PATH of `PATH.read_text()` or of `open(PATH)`."""
    if isinstance(call.func, ast.Attribute):
        return call.func.value
    return call.args[0] if call.args else call


def _has_writing_mode(call: ast.Call) -> bool:
    """Tell whether a call holds a string that `open` would take as a mode for writing."""
    modes = [set(text) for text in _strings(call) if set(text) <= set("rwaxbt+")]
    return any(mode & set("wax+") for mode in modes)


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
    """Return all string literals in a piece of code."""
    constants = (child.value for child in ast.walk(node) if isinstance(child, ast.Constant))
    return {value for value in constants if isinstance(value, str)}
