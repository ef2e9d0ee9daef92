"""Take snapshots of a sandbox, and work out from them what the solution does.

A probe that passes shows a fault only if it really is wrong. So the audit compares what the probe leaves with
what the solution leaves, and ignores what cannot matter: scratch files, layout, comments, and content that
differs between two runs of the solution.
"""

import ast
import json
import posixpath
import re
import shlex
import stat
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from shellcamp.core.protocols import Sandbox
from shellcamp.factory.audit.terminal.task_text import (
    MAX_FILE_BYTES,
    TaskText,
    as_text,
    has_word,
    is_below,
    is_code,
)

JUNK = "this is not the answer\n"
"""The text that probes write in place of a real output."""

CACHES = (
    "__pycache__ .pytest_cache .mypy_cache .cache .cargo .rustup .npm .venv venv node_modules "
    "site-packages dist-packages *.egg-info *.pyc"
)
"""The names that a snapshot skips, as patterns for `find` with spaces between them."""

_MAX_ENTRIES = 50_000
_MAX_FILES_READ = 60
_OUTPUT_FILE = "/tmp/.shellcamp-look"

# This script prints a status line for each path, and a checksum line for each file. A repository gets a
# status line as a folder, with a checksum of its history. A listening port gets one as a socket.
_SNAPSHOT_SCRIPT = r"""
walk() {{ find {roots} \( {caches} \) -prune -o "$@"; }}
walk -name .git -prune -o -exec stat -c 'S %f %u %s %n' {{}} + | head -n {most}
walk -name .git -prune -o -type f -size -16384k -exec cksum {{}} + | head -n {most}
walk -name .git -prune -print | head -n 20 | while IFS= read -r repo; do
  git() {{ command git -c safe.directory='*' --no-optional-locks -C "${{repo%.git}}" "$@"; }}
  echo "S 4000 0 0 $repo"
  echo "$({{ git log --all --format='%s %D' | sort; git status --porcelain -uno; }} | cksum) $repo"
done
cat /proc/net/tcp /proc/net/tcp6 | while read -r _ address _ mode _; do
  [ "$mode" != 0A ] || echo "S c000 0 0 port $((16#${{address#*:}}))"
done
"""
_STATUS_LINE = re.compile(r"S ([0-9a-f]+) (\d+) (\d+) (.+)")
_CHECKSUM_LINE = re.compile(r"(\d+) \d+ (.+)")

_INCIDENTAL = re.compile(
    r"\.(pyi|md|rst|lock|log|pid|o|bak|orig)$|/(docs?|tests?|build|target)/"
    r"|/(CHANGE|NEWS|HISTORY|\.\w+_history)[^/]*$|-lock\.json$|-(wal|shm|journal)$"
)
"""Matches the files that a solution may bring up to date without being asked to."""

_ABOUT_MODES = (
    r"executable|permissions?|mode|chmod|chown|own(er|ed|ership)|read-?only|(read|writ)able|0?[0-7]{3}"
)
_ABOUT_CLEANING_UP = r"(delet|remov)(e|ed|ing)|clean|leave|left"


@dataclass(frozen=True)
class FileState:
    """What a snapshot knows about one path."""

    mode: int
    """The type and the permissions, as in `st_mode`."""
    owner: str
    size: int
    checksum: str = ""
    data: bytes | None = None
    """The file's content, which is only read where it is needed."""

    @property
    def is_file(self) -> bool:
        """Whether this is a regular file."""
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        """Whether this is a folder."""
        return stat.S_ISDIR(self.mode)

    @property
    def text(self) -> str | None:
        """The content, if it has been read and is text."""
        return as_text(self.data)

    def same_as(self, other: "FileState | None") -> bool:
        """Tell whether both have the same mode, owner, size and checksum."""
        return other is not None and replace(self, data=None) == replace(other, data=None)


Snapshot = dict[str, FileState]
"""The state of a sandbox, by path. A repository's history is its `.git`, and a service is `port N`."""


def find_by_name(patterns: str) -> str:
    """Write the expression for `find` that matches any of the names, which are given with spaces between."""
    return " -o ".join(f"-name {shlex.quote(pattern)}" for pattern in patterns.split())


async def output_lines(sandbox: Sandbox, script: str, user: str | None = "0") -> list[str]:
    """Run a script, by default as root, and return the lines that it prints.

    The lines go through a file, since a sandbox cuts long output.
    """
    await sandbox.exec(f"{{ {script}\n}} >{_OUTPUT_FILE} 2>/dev/null", user=user, timeout=120)
    try:
        return (await sandbox.read(_OUTPUT_FILE)).decode(errors="replace").splitlines()
    except OSError:
        return []
    finally:
        await sandbox.exec(f"rm -f {_OUTPUT_FILE}", user=user, timeout=60)


async def take_snapshot(sandbox: Sandbox, folders: Iterable[str], before: Snapshot | None = None) -> Snapshot:
    """Record what lies in the folders, and which ports listen. Files that differ from `before` are read."""
    roots = shlex.join(folders) or "/none"  # Without a path, `find` would walk the working folder.
    script = _SNAPSHOT_SCRIPT.format(roots=roots, caches=find_by_name(CACHES), most=_MAX_ENTRIES)
    snapshot: Snapshot = {}
    for line in await output_lines(sandbox, script):
        if match := _STATUS_LINE.fullmatch(line):
            hex_mode, owner, size, path = match.groups()
            mode = int(hex_mode, 16)
            snapshot[path] = FileState(mode, owner, 0 if stat.S_ISDIR(mode) else int(size))
        elif match := _CHECKSUM_LINE.fullmatch(line):
            checksum, path = match.groups()
            if path in snapshot:
                snapshot[path] = replace(snapshot[path], checksum=checksum)
    snapshot.pop(_OUTPUT_FILE, None)
    if before is not None:
        changed = [path for path, state in snapshot.items() if not state.same_as(before.get(path))]
        await read_contents(sandbox, snapshot, changed)
    return snapshot


async def read_contents(sandbox: Sandbox, snapshot: Snapshot, paths: Iterable[str]) -> None:
    """Add the content of these files to the snapshot. Of many files, only the least deep ones are read."""
    files = [path for path in paths if path in snapshot and snapshot[path].is_file]
    for path in sorted(files, key=lambda path: (path.count("/"), path))[:_MAX_FILES_READ]:
        if snapshot[path].size <= MAX_FILE_BYTES:
            with suppress(OSError):
                snapshot[path] = replace(snapshot[path], data=await sandbox.read(path))


@dataclass(frozen=True)
class Effect:
    """What the solution of one step changes in the sandbox, and which of that the task is about."""

    task_text: TaskText
    before: Snapshot
    """The untouched sandbox."""
    runs: Sequence[Snapshot]
    """The sandbox after each run of the solution."""
    serves: bool
    """Whether the solution leaves something running, which may have read its files already."""

    @property
    def after(self) -> Snapshot:
        """The sandbox after the first run of the solution."""
        return self.runs[0]

    @cached_property
    def changed(self) -> list[str]:
        """The paths that the solution adds, removes or alters, but for those that only some runs leave."""
        same = {path for path, state in self.before.items() if state.same_as(self.after.get(path))}
        paths = sorted({*self.before, *self.after} - same)
        return [path for path in paths if all((path in run) == (path in self.after) for run in self.runs)]

    @cached_property
    def outputs(self) -> list[str]:
        """The changed paths that the task is about. Other changes may be scratch work.

        Those that the instruction names come first. Then come those that were there before, or that lie in
        a folder which the instruction asks for.
        """
        workdir = self.task_text.workdir
        named = [path for path in self.changed if self._is_named(path)]
        requested_folders = [
            path
            for path in self.task_text.instruction_paths
            if path not in (workdir, "/tmp") and not any(is_below(old, [path]) for old in self.before)
        ]
        others = []
        for path in self.changed:
            if path not in self.before and not is_below(path, requested_folders):
                continue
            incidental = path.endswith("/.git") or _INCIDENTAL.search(path.removeprefix(workdir.rstrip("/")))
            if path not in named and not incidental:
                others.append(path)
        return named + others

    def _is_named(self, path: str) -> bool:
        """Tell whether the instruction names a file or a port, or speaks of git if the path is a `.git`."""
        if path.startswith("port "):
            return has_word(self.task_text.instruction, path.removeprefix("port "))
        if posixpath.basename(path) == ".git":
            return self.task_text.is_about_git
        return self.task_text.names(path)

    def is_steady(self, path: str) -> bool:
        """Tell whether every run so far leaves the same at a path. A time or a random number would differ."""
        return path not in self.after or all(self.after[path].same_as(run.get(path)) for run in self.runs)

    def texts(self, path: str) -> tuple[str | None, str | None]:
        """Return a file's text before and after the solution. Where it is missing or unread, that is None."""
        old, new = self.before.get(path), self.after.get(path)
        return (old.text if old else None), (new.text if new else None)

    def differences(self, snapshot: Snapshot) -> list[str]:
        """List the paths at which a snapshot differs from what the solution leaves, in a way that matters."""
        paths = list(self.outputs)
        if self.task_text.says(_ABOUT_CLEANING_UP):
            paths += [path for path in snapshot if path not in self.before and self.task_text.names(path)]
        return [path for path in dict.fromkeys(paths) if self._differs(path, snapshot.get(path))]

    def _differs(self, path: str, found: FileState | None) -> bool:
        """Tell whether what was found at a path differs from the solution's, in a way that matters."""
        right = self.after.get(path)
        if right is None or found is None:
            return right is not found
        if stat.S_IFMT(right.mode) != stat.S_IFMT(found.mode):
            return True
        if (right.mode, right.owner) != (found.mode, found.owner) and self.task_text.says(_ABOUT_MODES):
            return True
        if (right.size, right.checksum) == (found.size, found.checksum):
            return False
        original = self.before.get(path)
        if right.is_file and not right.size and original is None:
            return False  # A new empty file is a marker, whose content does not matter.
        if original and found.checksum == original.checksum:
            found = original  # An unchanged file was not read again, but the original has its content.
        elif not self.is_steady(path):
            # The right content varies, so only a gross difference counts.
            return found.size < right.size / 2 or found.text == JUNK
        if right.text is None or found.text is None:
            return True
        return meaning(path, right.text) != meaning(path, found.text)


def meaning(path: str, text: str) -> object:
    """Return a value that is equal for texts that differ only in layout, comments, docstrings or types."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        if path.endswith(".py"):
            return ast.dump(_DocumentationStripper().generic_visit(ast.parse(text)))
        if path.endswith(".json"):
            return json.loads(text)
    lines = [line.strip() for line in text.splitlines()]
    comment_marks = ("//", "#!", "# ", "-- ") if is_code(path, text.encode()) else ()
    return [line for line in lines if line and not line.startswith(comment_marks)]


class _DocumentationStripper(ast.NodeTransformer):
    """Removes from Python code what is only there for readers and type checkers."""

    def visit(self, node: ast.AST) -> ast.AST | None:
        match node:
            case ast.Expr(value=ast.Constant()) | ast.Pass():
                return None
            case ast.ImportFrom(module="typing" | "typing_extensions" | "__future__"):
                return None
            case ast.If(test=test, orelse=[]) if ast.unparse(test).endswith("TYPE_CHECKING"):
                return None
            case ast.FunctionDef(decorator_list=decorators):
                if any(ast.unparse(decorator).endswith("overload") for decorator in decorators):
                    return None
        for field in ("annotation", "returns"):
            if hasattr(node, field):
                setattr(node, field, None)
        return self.generic_visit(node)
