"""The patch that solves a task: its hunks, the part of it that the tests need, and a script that applies it.

"Prose" here means docstrings, comments and blank lines, which no test depends on.
"""

import difflib
import functools
import symtable
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from shellcamp.factory.mine.records import WORKSPACE, Rejected, Tree, differing_paths, text_of, with_texts
from shellcamp.factory.mine.syntax import (
    definitions,
    enclosing_definition,
    line_range,
    lines_of,
    prose_lines,
    source_of,
)

_SCRIPT_HEAD = f'''\
#!/bin/bash
python3 - <<'END'
from pathlib import Path

def edit(name, start, end, lines):
    path = Path("{WORKSPACE}", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    old = path.open("rb").readlines() if path.exists() else []
    old[start:end] = [line.encode(errors="surrogateescape") for line in lines]
    path.write_bytes(b"".join(old))

'''


@dataclass(frozen=True)
class Hunk:
    """A group of changed lines. Changes up to two lines apart are one hunk, as they are for the audit."""

    path: str
    old: range
    """The numbers of the lines that the hunk spans in the old file. Lines count from 1."""
    new: range
    """The numbers of the lines that take their place in the new file."""
    removed: tuple[int, ...]
    """The numbers within `old` of the lines that really go. The others lie between two changes."""
    added: tuple[int, ...]
    """The numbers within `new` of the lines that are really new."""


@functools.lru_cache(maxsize=16)
def _hunks(path: str, old: str, new: str) -> list[Hunk]:
    """Compare two versions of a file, and return the hunks from top to bottom."""
    hunks = []
    for group in difflib.SequenceMatcher(None, lines_of(old), lines_of(new)).get_grouped_opcodes(1):
        old_ranges: list[range] = []
        new_ranges: list[range] = []
        for tag, old_start, old_end, new_start, new_end in group:
            if tag != "equal":
                old_ranges.append(range(old_start + 1, old_end + 1))
                new_ranges.append(range(new_start + 1, new_end + 1))
        hunks.append(
            Hunk(
                path,
                old=range(old_ranges[0].start, old_ranges[-1].stop),
                new=range(new_ranges[0].start, new_ranges[-1].stop),
                removed=tuple(chain.from_iterable(old_ranges)),
                added=tuple(chain.from_iterable(new_ranges)),
            )
        )
    return hunks


def _lines_at(text: str, numbers: range) -> list[str]:
    return lines_of(text)[numbers.start - 1 : numbers.stop - 1]


@dataclass(frozen=True)
class Patch:
    """The difference between two versions of a project's files."""

    before: Tree
    after: Tree

    @functools.cached_property
    def paths(self) -> list[str]:
        """The paths of the files that the patch adds, changes or removes."""
        return differing_paths(self.before, self.after)

    @property
    def modules(self) -> list[str]:
        """The paths of the Python files that the patch touches."""
        return [path for path in self.paths if path.endswith(".py")]

    def texts(self, path: str) -> tuple[str, str]:
        """Return a file's text before and after the patch. Where the file is missing, its text is empty."""
        return text_of(self.before, path), text_of(self.after, path)

    @functools.cached_property
    def hunks(self) -> list[Hunk]:
        """All hunks, file by file and from top to bottom."""
        return [hunk for path in self.paths for hunk in _hunks(path, *self.texts(path))]

    def hunks_of(self, path: str) -> list[Hunk]:
        """Return the hunks of one file."""
        return [hunk for hunk in self.hunks if hunk.path == path]

    @functools.cached_property
    def code_hunks(self) -> list[Hunk]:
        """The hunks that change more than prose."""
        return [hunk for hunk in self.hunks if not self._is_prose(hunk)]

    def _is_prose(self, hunk: Hunk) -> bool:
        if not hunk.path.endswith(".py"):
            return False
        old_prose, new_prose = map(prose_lines, self.texts(hunk.path))
        return old_prose.issuperset(hunk.removed) and new_prose.issuperset(hunk.added)

    def without_hunks(self, hunks: Iterable[Hunk]) -> Tree:
        """Return the files after the patch, but with these hunks undone."""
        texts: dict[str, str | None] = {}
        # Going from the bottom up keeps the line numbers of the remaining hunks valid.
        for hunk in sorted(hunks, key=lambda hunk: -hunk.new.start):
            old, new = self.texts(hunk.path)
            lines = lines_of(texts.get(hunk.path, new) or "")
            lines[hunk.new.start - 1 : hunk.new.stop - 1] = _lines_at(old, hunk.old)
            file_exists = bool(lines) or hunk.path in self.before
            texts[hunk.path] = "".join(lines) if file_exists else None
        return with_texts(self.after, texts)

    def added_code(self) -> dict[tuple[str, int], str]:
        """Return the stripped lines of Python that the patch adds, by file and line number, without prose."""
        added = {}
        for path in self.modules:
            text = text_of(self.after, path)
            lines = lines_of(text)
            prose = prose_lines(text)
            for hunk in self.hunks_of(path):
                for number in hunk.added:
                    if number not in prose:
                        added[path, number] = lines[number - 1].strip()
        return added

    def touched_definitions(self) -> list[str]:
        """Return the dotted names of the definitions whose code changes, those that change most first."""
        changed_lines: Counter[str] = Counter()
        for path in self.modules:
            old, new = map(definitions, self.texts(path))
            for hunk in self.code_hunks:
                if hunk.path == path:
                    changed_lines.update(enclosing_definition(old, line) for line in hunk.removed)
                    changed_lines.update(enclosing_definition(new, line) for line in hunk.added)
        return [name for name, _ in changed_lines.most_common() if name]

    def diff(self) -> str:
        """Return the patch as a unified diff, for a model to read."""
        lines: list[str] = []
        for path in self.paths:
            old, new = map(lines_of, self.texts(path))
            lines += difflib.unified_diff(old, new, f"a/{path}", f"b/{path}")
        return "".join(lines)

    def script(self) -> str:
        """Return a script that applies the patch. It does without `patch` and git, which slim images lack."""
        script = _SCRIPT_HEAD
        for path in self.paths:
            script += "".join(f"{line}\n" for line in self._script_lines(path))
        return script + "END\n"

    def _script_lines(self, path: str) -> Iterator[str]:
        """Yield the lines of Python that patch one file, from its bottom to its top."""
        if path not in self.after:
            yield f"Path({WORKSPACE!r}, {path!r}).unlink()"
            return
        old, new = self.texts(path)
        # A new file that is empty has no hunk, and still has to be made.
        hunks = _hunks(path, old, new) or [Hunk(path, range(1, 1), range(1, 1), (), ())]
        for hunk in reversed(hunks):
            yield f"edit({path!r}, {hunk.old.start - 1}, {hunk.old.stop - 1}, ["
            for line in _lines_at(new, hunk.new):
                yield f"    {line!r},"
            yield "])"


async def minimize_patch(
    whole: Patch, failing_test: Callable[[Tree], Awaitable[str | None]]
) -> tuple[Patch, list[str]]:
    """Drop hunks of code one by one while the tests still pass, until no further hunk can go.

    `failing_test` names a test that fails on the given files, or returns None if all pass. The result is
    the smaller patch, and for each of its hunks a test that fails without that hunk. A patch with only one
    hunk comes with no such test.
    """
    patch = whole
    while True:
        dropped: list[Hunk] = []
        needed_by: list[str] = []
        # The last hunk is tried first, since a use mostly stands below the definition that it needs.
        for hunk in reversed(patch.code_hunks):
            if len(dropped) + 1 == len(patch.code_hunks):
                break  # Only this hunk is left, and the tests are known to fail without any.
            test = await failing_test(patch.without_hunks([*dropped, hunk]))
            if test is None:
                dropped.append(hunk)
            else:
                needed_by.append(test)
        if not dropped:
            break
        patch = Patch(whole.before, patch.without_hunks(dropped))
    patch = Patch(whole.before, patch.without_hunks(_unrelated_prose(patch)))
    for path in patch.modules:
        old, new = whole.texts(path)
        lost = _unbound_names(text_of(patch.after, path)) - _unbound_names(old) - _unbound_names(new)
        if lost:
            raise Rejected("untested_code", f"the tests pass although {path} uses {min(lost)} and lacks it")
    return patch, needed_by


def _unrelated_prose(patch: Patch) -> Iterator[Hunk]:
    """Yield the hunks of prose that do not lie in a definition whose code changes."""
    for hunk in patch.hunks:
        if hunk in patch.code_hunks:
            continue
        defined = definitions(text_of(patch.after, hunk.path))
        name = enclosing_definition(defined, hunk.new.start)
        lines = line_range(defined[name]) if name else ()
        if not any(code.path == hunk.path and code.new.start in lines for code in patch.code_hunks):
            yield hunk


def _unbound_names(text: str) -> set[str]:
    """Return the global names that a module uses and never binds. Built-in names are among them."""
    with warnings.catch_warnings(action="ignore"):
        module = symtable.symtable(source_of(text), "", "exec")
    used: set[str] = set()
    scopes = [module]
    while scopes:
        scope = scopes.pop()
        used.update(symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
        scopes += scope.get_children()
    bound = {
        symbol.get_name() for symbol in module.get_symbols() if symbol.is_assigned() or symbol.is_imported()
    }
    return used - bound
