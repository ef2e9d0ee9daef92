"""Which files of a folder are examples."""

import ast
import hashlib
import logging
import os
import re
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.files import MAX_TEXT_BYTES, cache_folder, decode, read_text
from shellcamp.examples.header import has_header
from shellcamp.recipe import Recipe
from shellcamp.tasks.git import run_git

Kind = Literal["python", "shell", "recipe"]
MARK = ".shellcamp-examples"
"""A file by this name marks the folder of a memory's logs."""
_KINDS: dict[str, Kind] = {".py": "python", ".sh": "shell", ".bash": "shell", ".toml": "recipe"}
_TOOLING = {"pyproject.toml", "setup.py", "conftest.py", "noxfile.py", "task.toml"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAIN = re.compile(r"""^if\b.*["']__main__["']""", re.M)


@dataclass(frozen=True)
class ExampleFile:
    name: str
    """Its path below the folder, as text that any output can hold."""
    path: Path
    kind: Kind
    text: str
    digest: str
    problem: str = ""
    """Why it cannot be read."""


def is_output(folder: Path) -> bool:
    """Written by a program, and perhaps large."""
    known = folder.name == "node_modules" or folder == cache_folder() or holds_results(folder)
    return known or any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", MARK))


def holds_results(folder: Path) -> bool:
    """A run, a stage or a Harbor trial. The scripts in it may be an agent's."""
    if any(os.path.exists(folder / mark) for mark in ("rollouts.index", "trial.log")):
        return True
    # These are common names, so the content decides.
    for name, key in (("run.json", b'"format":'), ("result.json", b'"trial_name":')):
        if os.path.isfile(folder / name):
            with suppress(OSError), (folder / name).open("rb") as file:
                if key in file.read(4096):
                    return True
    return False


def find_examples(folder: Path, memory: Path) -> list[ExampleFile]:
    found = [_read(path, kind, folder) for path in _files(folder) if path != memory and (kind := _kind(path))]
    used = {path for each in found for path in _used(each, folder) if path != each.path}
    return [each for each in found if _stands_alone(each, each.path in used)]


def imports(text: str) -> set[str]:
    names = set()
    for node in ast.walk(_parsed(text)):
        if isinstance(node, ast.Import):
            names |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = [node.module] if node.module else []
            names |= {*module, *(".".join([*module, each.name]) for each in node.names)}
    return names


def _files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "_")) or path.name.lower() in _TOOLING:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
            parts = ("task.toml", "instruction.md", "__init__.py")  # Of a task, or of a package.
            if not (is_output(path) or any((path / part).exists() for part in parts)):
                yield from _files(path)


def _kind(path: Path) -> Kind | None:
    if path.suffix or not os.access(path, os.R_OK):
        return _KINDS.get(path.suffix.lower())
    with path.open("rb") as file:
        found = re.match(r"#!.*\b(?:(python|uv run)|(?:ba)?sh\b)", decode(file.read(200), "replace"))
    return ("python" if found[1] else "shell") if found else None


def _read(path: Path, kind: Kind, folder: Path) -> ExampleFile:
    name = os.fsencode(path.relative_to(folder)).decode(errors="backslashreplace")
    try:
        text, problem = read_text(path), ""
        content = text.encode()
    except InputError as error:
        problem = str(error).removeprefix(f"{path}: ")
        readable = os.access(path, os.R_OK) and path.stat().st_size <= MAX_TEXT_BYTES
        content = path.read_bytes() if readable else problem.encode()
        text = content.decode(errors="replace") if readable else ""  # Enough to tell what it is.
    return ExampleFile(name, path, kind, text, hashlib.sha256(content).hexdigest(), problem)


def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):  # Running it will tell.
            return ast.Module([], [])


def _used(example: ExampleFile, folder: Path) -> Iterator[Path]:
    """The files that it may import or source."""
    names = []
    if example.kind == "python":
        names = [f"{module.replace('.', '/')}.py" for module in imports(example.text)]
    elif example.kind == "shell":
        names = re.findall(r"""^\s*(?:source|\.)\s.*?([\w.-]+(?:/[\w.-]+)*)["']?\s*$""", example.text, re.M)
    for name in names:
        yield from (Path(os.path.normpath(base / name)) for base in (example.path.parent, folder))


def _stands_alone(example: ExampleFile, used: bool) -> bool:
    if example.kind == "recipe":
        return _is_recipe(example.text)
    if has_header(example.text) or (example.kind == "python" and _MAIN.search(example.text)):
        return True
    return not used and not (example.kind == "python" and _only_defines(_parsed(example.text)))


def _only_defines(module: ast.Module) -> bool:
    others = [each for each in module.body if not isinstance(each, _DEFINITIONS)]
    own = {each.name for each in module.body if isinstance(each, _DEFINITIONS)}
    for each in others:
        docstring = isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)
        if not (docstring or isinstance(each, ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign)):
            return False
        if any(isinstance(node, ast.Call) and ast.unparse(node.func) in own for node in ast.walk(each)):
            return False
    return bool(own)


def _is_recipe(text: str) -> bool:
    """A broken recipe is one too, so that it is reported."""
    try:
        keys = {key for key, value in tomllib.loads(text).items() if isinstance(value, dict)}
    except tomllib.TOMLDecodeError:
        keys = set(re.findall(r"^\s*\[+\s*([\w-]+)", text, re.M))
    known = sum(key.lower() in Recipe.model_fields for key in keys)
    return known > 0 and 2 * known >= len(keys)


logger = logging.getLogger(__name__)


def newest_first(examples: Sequence[ExampleFile], folder: Path) -> list[ExampleFile]:
    """What is not committed comes first, by file time. Files of one commit go by name."""
    try:
        ages = _ages(folder)
    except (ShellcampError, OSError) as error:
        if any(os.path.exists(each / ".git") for each in (folder, *folder.parents)):
            logger.warning("the history cannot be read (%s), so file times order the examples", error)
        ages = {}

    def order(example: ExampleFile) -> tuple[int, int, str]:
        age = ages.get(example.path, 0)
        return age, 0 if age else -example.path.stat().st_mtime_ns, example.name

    return sorted(examples, key=order)


def _ages(folder: Path) -> dict[Path, int]:
    """For each unchanged file, how many commits back it last changed. Commit times can tie, or lie."""

    def git(*arguments: str) -> str:
        return os.fsdecode(run_git(folder, "--no-optional-locks", "-c", "log.follow=false", *arguments))

    root = Path(git("rev-parse", "--show-toplevel").removesuffix("\n"))
    plain = ("-z", "--no-renames")
    # No path starts with a slash. With -c, a merge lists the files that it changed itself.
    listing = ("--format=tformat:/", "--name-only", "-c", "--root", "--no-relative", "--no-show-signature")
    ages: dict[Path, int] = {}
    age, first = 0, False
    commits = ("--date-order", "--ignore-missing", "HEAD")  # There may be none yet.
    for word in git("log", *listing, *plain, *commits, "--", ".").split("\0"):
        if word == "/":
            age += 1
        elif word:
            ages.setdefault(root / (word.removeprefix("\n") if first else word), age)
        first = word == "/"
    for word in git("status", "--porcelain", "--untracked-files=all", *plain, "--", ".").split("\0"):
        ages.pop(root / word[3:], None)
    return ages
