"""Find the files of a folder that are examples, and put the newest first.

An example is a recipe, or a script that is meant to be run by itself. A file that other scripts import or
source does not count, and nor does anything within a task, a package or a program's output.
"""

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

logger = logging.getLogger(__name__)

ExampleKind = Literal["python", "shell", "recipe"]
MARK = ".shellcamp-examples"
"""An empty file by this name marks the folder in which `shellcamp examples` keeps its own logs."""
_KIND_BY_SUFFIX: dict[str, ExampleKind] = {
    ".py": "python",
    ".sh": "shell",
    ".bash": "shell",
    ".toml": "recipe",
}
_TOOLING = {"pyproject.toml", "setup.py", "conftest.py", "noxfile.py", "task.toml"}
_TASK_OR_PACKAGE_FILES = ("task.toml", "instruction.md", "__init__.py")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAIN_GUARD = re.compile(r"""^if\b.*["']__main__["']""", re.M)
_SHEBANG = re.compile(r"#!.*\b(?:(?P<python>python|uv run)|(?:ba)?sh\b)")
_SOURCED_PATH = re.compile(r"""^\s*(?:source|\.)\s.*?([\w.-]+(?:/[\w.-]+)*)["']?\s*$""", re.M)
_TOML_TABLE_NAME = re.compile(r"^\s*\[+\s*([\w-]+)", re.M)


@dataclass(frozen=True)
class ExampleFile:
    """A script or a recipe, with its present content."""

    name: str
    """The file's path below the folder, as text that any output can hold."""
    path: Path
    kind: ExampleKind
    text: str
    digest: str
    """The hash of the content, by which an edit is noticed."""
    problem: str = ""
    """Why the file cannot be read, if that is so."""


def find_examples(folder: Path, memory: Path) -> list[ExampleFile]:
    """Return the examples at any depth of a folder, ordered by path.

    `memory` is the file in which runs are remembered. It is never taken for an example, whatever its name.
    """
    candidates = []
    for path in _walk(folder):
        kind = _kind_of(path) if path != memory else None
        if kind:
            candidates.append(_read(path, kind, folder))
    used_by_others: set[Path] = set()
    for file in candidates:
        used_by_others.update(path for path in _paths_used_by(file, folder) if path != file.path)
    return [file for file in candidates if _stands_alone(file, is_used=file.path in used_by_others)]


def is_output(folder: Path) -> bool:
    """Tell whether a program wrote a folder, which may then be large, such as a virtual environment."""
    if folder.name == "node_modules" or folder == cache_folder() or holds_results(folder):
        return True
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", MARK))


def holds_results(folder: Path) -> bool:
    """Tell whether a folder holds the results of agents, so that an agent may have written its scripts.

    That is a run or a stage of shellcamp, or a trial of Harbor, another framework for evaluating agents.
    """
    if any(os.path.exists(folder / mark) for mark in ("rollouts.index", "trial.log")):
        return True
    # Other programs use these file names too, so a key in the file's start must confirm it.
    for name, key in (("run.json", b'"format":'), ("result.json", b'"trial_name":')):
        if os.path.isfile(folder / name):
            with suppress(OSError), (folder / name).open("rb") as file:
                if key in file.read(4096):
                    return True
    return False


def imported_modules(text: str) -> set[str]:
    """Return the dotted names that a script may import. `from a import b` gives both `a` and `a.b`."""
    names: set[str] = set()
    for node in ast.walk(_parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = ""
            if isinstance(node, ast.ImportFrom) and node.module:
                names.add(node.module)
                prefix = f"{node.module}."
            names.update(prefix + alias.name for alias in node.names)
    return names


def path_as_text(path: Path) -> str:
    """Return a path as text that any output can hold. Bytes that are not UTF-8 become escapes."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder, without hidden ones, tooling, tasks, packages and programs' output."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "_")) or path.name.lower() in _TOOLING:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
            if is_output(path) or any((path / name).exists() for name in _TASK_OR_PACKAGE_FILES):
                continue
            yield from _walk(path)


def _kind_of(path: Path) -> ExampleKind | None:
    """Tell a file's kind by its suffix, or by its `#!` line if it has no suffix."""
    if path.suffix or not os.access(path, os.R_OK):
        return _KIND_BY_SUFFIX.get(path.suffix.lower())
    with path.open("rb") as file:
        shebang = _SHEBANG.match(decode(file.read(200), "replace"))
    if not shebang:
        return None
    return "python" if shebang["python"] else "shell"


def _read(path: Path, kind: ExampleKind, folder: Path) -> ExampleFile:
    """Read a file. One that cannot be read gets a `problem`, which is reported when it is due to run."""
    problem = ""
    try:
        text = read_text(path)
        content = text.encode()
    except InputError as error:
        problem = str(error).removeprefix(f"{path}: ")
        if os.access(path, os.R_OK) and path.stat().st_size <= MAX_TEXT_BYTES:
            content = path.read_bytes()
            text = content.decode(errors="replace")  # This is enough to tell whether it is an example.
        else:
            content = problem.encode()
            text = ""
    name = path_as_text(path.relative_to(folder))
    return ExampleFile(name, path, kind, text, hashlib.sha256(content).hexdigest(), problem)


def _parse(text: str) -> ast.Module:
    """Parse a script. A broken one counts as empty here, since running it will show the error."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])


def _paths_used_by(file: ExampleFile, folder: Path) -> Iterator[Path]:
    """Yield the paths that a script may import or source, both from its own folder and from the top one."""
    names = []
    if file.kind == "python":
        names = [f"{module.replace('.', '/')}.py" for module in imported_modules(file.text)]
    elif file.kind == "shell":
        names = _SOURCED_PATH.findall(file.text)
    for name in names:
        for base in (file.path.parent, folder):
            yield Path(os.path.normpath(base / name))


def _stands_alone(file: ExampleFile, *, is_used: bool) -> bool:
    """Tell whether a file is meant to be run by itself. `is_used` says whether another script uses it."""
    if file.kind == "recipe":
        return _is_recipe(file.text)
    if has_header(file.text):
        return True
    if file.kind == "shell":
        return not is_used
    if _MAIN_GUARD.search(file.text):
        return True
    return not is_used and not _only_defines(_parse(file.text))


def _only_defines(module: ast.Module) -> bool:
    """Tell whether a module is a library: it defines functions or classes, and does nothing with them."""
    defined = {node.name for node in module.body if isinstance(node, _DEFINITIONS)}
    for statement in module.body:
        if isinstance(statement, _DEFINITIONS):
            continue
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        binds_names = isinstance(statement, ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign)
        if not (is_docstring or binds_names):
            return False
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in defined:
                return False
    return bool(defined)


def _is_recipe(text: str) -> bool:
    """Tell whether at least half of a TOML file's tables have the name of a recipe's table.

    A file that is not valid TOML is judged by its table headings, so that a broken recipe is still run and
    reported.
    """
    try:
        tables = {key for key, value in tomllib.loads(text).items() if isinstance(value, dict)}
    except tomllib.TOMLDecodeError:
        tables = set(_TOML_TABLE_NAME.findall(text))
    known = sum(table.lower() in Recipe.model_fields for table in tables)
    return known > 0 and 2 * known >= len(tables)


# Ordering by age.


def newest_first(examples: Sequence[ExampleFile], folder: Path) -> list[ExampleFile]:
    """Sort examples by their last change. Those that are not committed come first, by their files' times.

    The others follow in the order of git's history, and by name within one commit.
    """
    try:
        ages = _ages_in_commits(folder)
    except (ShellcampError, OSError) as error:
        if any(os.path.exists(place / ".git") for place in (folder, *folder.parents)):
            logger.warning("the history cannot be read (%s), so file times order the examples", error)
        ages = {}
    uncommitted = [example for example in examples if not ages.get(example.path)]
    uncommitted.sort(key=lambda example: (-example.path.stat().st_mtime_ns, example.name))
    committed = [example for example in examples if ages.get(example.path)]
    committed.sort(key=lambda example: (ages[example.path], example.name))
    return uncommitted + committed


def _ages_in_commits(folder: Path) -> dict[Path, int]:
    """Return, for each file that is as it was committed, how many commits back it last changed.

    Commits are counted because their times can be equal, or wrong.
    """

    def git(*arguments: str) -> str:
        return os.fsdecode(run_git(folder, "--no-optional-locks", "-c", "log.follow=false", *arguments))

    root = Path(git("rev-parse", "--show-toplevel").removesuffix("\n"))
    plain_paths = ("-z", "--no-renames")
    # A commit is printed as "/", which no path is. With -c, a merge lists the files that it changed itself.
    listing = ("--format=tformat:/", "--name-only", "-c", "--root", "--no-relative", "--no-show-signature")
    commits = ("--date-order", "--ignore-missing", "HEAD")  # There may be no commit yet.
    ages: dict[Path, int] = {}
    age = 0
    previous = ""
    for entry in git("log", *listing, *plain_paths, *commits, "--", ".").split("\0"):
        if entry == "/":
            age += 1
        elif entry:
            # git puts a newline before the first path of a commit.
            name = entry.removeprefix("\n") if previous == "/" else entry
            ages.setdefault(root / name, age)
        previous = entry
    for entry in git("status", "--porcelain", "--untracked-files=all", *plain_paths, "--", ".").split("\0"):
        ages.pop(root / entry[3:], None)  # Two letters of status and a space precede each path.
    return ages
