"""The source patch: its hunks, the part of it that the tests need, and a script that applies it."""

import difflib
import functools
import symtable
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass

from shellcamp.factory.mine.records import WORKSPACE, Rejected, Tree, differing, text_of, with_texts
from shellcamp.factory.mine.syntax import definitions, lines_of, owner, prose_lines, source_of, span

_EDITOR = f'''\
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
    """Lines count from 1. Changes up to two lines apart are one hunk, as they are for the audit."""

    path: str
    old: range
    new: range
    removed: tuple[int, ...]
    added: tuple[int, ...]


@functools.lru_cache(maxsize=16)
def _hunks(path: str, old: str, new: str) -> list[Hunk]:
    found = []
    for group in difflib.SequenceMatcher(None, lines_of(old), lines_of(new)).get_grouped_opcodes(1):
        edits = [each for each in group if each[0] != "equal"]
        removed = tuple(n + 1 for _, start, end, _, _ in edits for n in range(start, end))
        added = tuple(n + 1 for _, _, _, start, end in edits for n in range(start, end))
        (_, start, _, first, _), (_, _, end, _, last) = edits[0], edits[-1]
        found.append(Hunk(path, range(start + 1, end + 1), range(first + 1, last + 1), removed, added))
    return found


def _part(text: str, numbers: range) -> list[str]:
    return lines_of(text)[numbers.start - 1 : numbers.stop - 1]


@dataclass(frozen=True)
class Patch:
    before: Tree
    after: Tree

    @functools.cached_property
    def paths(self) -> list[str]:
        return differing(self.before, self.after)

    @property
    def modules(self) -> list[str]:
        return [path for path in self.paths if path.endswith(".py")]

    def texts(self, path: str) -> tuple[str, str]:
        return text_of(self.before, path), text_of(self.after, path)

    @functools.cached_property
    def hunks(self) -> list[Hunk]:
        return [hunk for path in self.paths for hunk in _hunks(path, *self.texts(path))]

    def is_prose(self, hunk: Hunk) -> bool:
        if not hunk.path.endswith(".py"):
            return False
        old, new = map(prose_lines, self.texts(hunk.path))
        return old.issuperset(hunk.removed) and new.issuperset(hunk.added)

    @functools.cached_property
    def code_hunks(self) -> list[Hunk]:
        return [hunk for hunk in self.hunks if not self.is_prose(hunk)]

    def without_hunks(self, hunks: Iterable[Hunk]) -> Tree:
        texts: dict[str, str | None] = {}
        for hunk in sorted(hunks, key=lambda hunk: -hunk.new.start):
            old, new = self.texts(hunk.path)
            lines = lines_of(texts.get(hunk.path, new) or "")
            lines[hunk.new.start - 1 : hunk.new.stop - 1] = _part(old, hunk.old)
            texts[hunk.path] = "".join(lines) if lines or hunk.path in self.before else None
        return with_texts(self.after, texts)

    def added_code(self) -> dict[tuple[str, int], str]:
        """By file and line."""
        found: dict[tuple[str, int], str] = {}
        for path in self.modules:
            new = text_of(self.after, path)
            lines, prose = lines_of(new), prose_lines(new)
            numbers = (n for hunk in self.hunks if hunk.path == path for n in hunk.added if n not in prose)
            found |= {(path, number): lines[number - 1].strip() for number in numbers}
        return found

    def touched(self) -> list[str]:
        """The dotted names of the definitions whose code changes, those that change most first."""
        names: list[str] = []
        for path in self.modules:
            old, new = map(definitions, self.texts(path))
            for hunk in (each for each in self.code_hunks if each.path == path):
                names += [owner(old, line) for line in hunk.removed] + [
                    owner(new, line) for line in hunk.added
                ]
        return sorted(dict.fromkeys(filter(None, names)), key=lambda name: -names.count(name))

    def diff(self) -> str:
        lines: list[str] = []
        for path in self.paths:
            old, new = map(lines_of, self.texts(path))
            lines += difflib.unified_diff(old, new, f"a/{path}", f"b/{path}")
        return "".join(lines)

    def script(self) -> str:
        """It needs neither `patch` nor git, which slim images lack."""
        return _EDITOR + "".join(f"{line}\n" for path in self.paths for line in self._edits(path)) + "END\n"

    def _edits(self, path: str) -> Iterator[str]:
        if path not in self.after:
            yield f"Path({WORKSPACE!r}, {path!r}).unlink()"
            return
        old, new = self.texts(path)
        for hunk in reversed(_hunks(path, old, new) or [Hunk(path, range(1, 1), range(1, 1), (), ())]):
            yield f"edit({path!r}, {hunk.old.start - 1}, {hunk.old.stop - 1}, ["
            yield from (f"    {line!r}," for line in _part(new, hunk.new))
            yield "])"


async def minimize_patch(
    whole: Patch, failure: Callable[[Tree], Awaitable[str | None]]
) -> tuple[Patch, list[str]]:
    """A patch from which no hunk of code can go, and for each a test that fails without it.

    `failure` names a test that fails on a tree.
    """
    patch, witnesses = whole, {}
    while True:
        dropped: list[Hunk] = []
        # From the end, since a use mostly stands below what it needs.
        for hunk in reversed(patch.code_hunks):
            if len(dropped) + 1 == len(patch.code_hunks):
                break  # The tests are known to fail without any.
            if (test := await failure(patch.without_hunks([*dropped, hunk]))) is None:
                dropped.append(hunk)
            else:
                witnesses[hunk] = test
        if not dropped:
            break
        patch, witnesses = Patch(whole.before, patch.without_hunks(dropped)), {}
    patch = Patch(whole.before, patch.without_hunks(_stray_prose(patch)))
    for path in patch.modules:
        if lost := _unbound(patch.texts(path)[1]).difference(*map(_unbound, whole.texts(path))):
            raise Rejected("untested_code", f"the tests pass although {path} uses {min(lost)} and lacks it")
    return patch, list(witnesses.values())


def _stray_prose(patch: Patch) -> Iterator[Hunk]:
    """Docstrings and comments of definitions whose code stays as it is."""
    for hunk in patch.hunks:
        if hunk not in patch.code_hunks:
            found = definitions(patch.texts(hunk.path)[1])
            lines = span(found[name]) if (name := owner(found, hunk.new.start)) else ()
            if not any(each.path == hunk.path and each.new.start in lines for each in patch.code_hunks):
                yield hunk


def _unbound(text: str) -> set[str]:
    """Global names that are read and never bound, built-in ones among them."""
    with warnings.catch_warnings(action="ignore"):
        tables = [top := symtable.symtable(source_of(text), "", "exec")]
    for table in tables:
        tables += table.get_children()
    read = {each.get_name() for table in tables for each in table.get_symbols() if each.is_global()}
    return read - {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
