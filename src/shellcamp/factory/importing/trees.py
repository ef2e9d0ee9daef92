"""Fill a folder with entries on which each of find's tests makes a difference.

One entry is made to pass all tests. Each further entry differs from it in one property, such as its name, its
type or its age, so that leaving out the test of that property changes what is found.
"""

import posixpath
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shellcamp.factory.importing.proof import Unfit
from shellcamp.factory.importing.samples import FOLDERS, STEMS, file_name, glob_match, regex_matches
from shellcamp.factory.importing.syntax import CallOption

NOT_REPEATABLE = "depends on the clock, on chance or on the machine's load"
_MAX_BYTES = 3 << 20
"""The largest file that is made. Grading reads every file."""
_LEAST_MINUTES = 10
"""A file must not cross a limit on its age while an agent is at work."""
_SIZE_UNITS = {"c": 1, "w": 2, "b": 512, "": 512, "k": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_COMPARISON = re.compile(r"(?P<sign>[+-]?)(?P<number>\d{1,12})(?P<unit>[cwbkMG]?)")
_MAX_DEPTH = 6


@dataclass(frozen=True)
class FixtureEntry:
    """The properties of one file, folder or link that a task starts with. An empty one is the default."""

    kind: str = "f"
    """`f`, `d` or `l`, as find's `-type` has them."""
    content: str = "short"
    """`long`, `short`, `empty`, or `other` for a text without what the command searches for."""
    size: int | None = None
    date: str = ""
    """The time of the last change, as `touch -d` takes it."""
    mode: str = ""
    owner: str = ""
    group: str = ""


def populate(
    root: str, tests: Sequence[CallOption], needles: Sequence[str], rng: random.Random
) -> dict[str, FixtureEntry]:
    """Return the entries below `root` by their paths. `needles` are texts that are searched for."""
    return _TreeBuilder(root, tests, rng).build(needles)


class _TreeBuilder:
    def __init__(self, root: str, tests: Sequence[CallOption], rng: random.Random) -> None:
        self._root = root
        self._tests = tests
        self._rng = rng
        self._entries: dict[str, FixtureEntry] = {}
        self._name_tests = _named(tests, "-name", "-iname")
        self._globs = [test.value for test in self._name_tests if test.value and not test.negated]
        limits = _named(tests, "-maxdepth", "-mindepth")
        depths = {test.name: min(int(test.value), _MAX_DEPTH) for test in limits if test.value.isdecimal()}
        self._folders = [root]
        """A chain of folders, each inside the one before."""
        for name in rng.sample(FOLDERS, max([2, *depths.values()])):
            self._folders.append(posixpath.join(self._folders[-1], name))
        self._usual = self._folders[max(0, depths.get("-mindepth", 1) - 1) :]
        """The folders that are deep enough for what find looks at."""

    def build(self, needles: Sequence[str]) -> dict[str, FixtureEntry]:
        rng = self._rng
        choices = _property_values(self._tests)
        if needles:
            choices.setdefault("content", ["short"]).append("other")
        passing = FixtureEntry(**{name: values[0] for name, values in choices.items()})
        special_folders = self._add_named_paths(passing)
        self._entries |= dict.fromkeys(self._folders[1:] + special_folders, FixtureEntry("d"))
        for glob in self._globs or [""]:
            for folder in self._folders + special_folders:
                self._add(self._name(glob), passing, [folder])
            for name, values in choices.items():
                for value in values[1:]:
                    self._add(self._name(glob), replace(passing, **{name: value}))
        for _ in range(rng.randint(0, 9)):  # A count must not be the same in every task.
            self._add(self._name(), passing, [rng.choice(self._folders)])
        for name in self._other_names(needles):
            self._add(name, passing)
        self._add(file_name(rng), FixtureEntry())
        return self._entries

    def _name(self, glob: str = "") -> str:
        """Make up a name that a glob matches. By default that is one of those that find looks for."""
        glob = glob or self._rng.choice(self._globs or ["*"])
        return glob_match(glob, file_name(self._rng) if glob == "*" else self._rng.choice(STEMS))

    def _other_names(self, needles: Sequence[str]) -> Iterator[str]:
        """Yield names that just miss, that are excluded, that are hidden, and that a grep may look for."""
        yield f".{self._name()}"
        for test in self._name_tests:
            if test.negated:
                yield glob_match(test.value, self._name())
            yield from (self._name(test.value).swapcase(), f"{self._name(test.value)}.old")
        for needle in needles:
            if re.fullmatch(r"[\w.-]+", needle):
                yield glob_match(self._globs[0] if self._globs else "*", f"{self._rng.choice(STEMS)}{needle}")

    def _add_named_paths(self, passing: FixtureEntry) -> list[str]:
        """Add the files that tests of whole paths match, and return the folders that they match."""
        folders = []
        for test in _named(self._tests, "-path", "-ipath", "-wholename", "-iwholename", "-regex", "-iregex"):
            if "regex" in test.name:
                examples = regex_matches(test.value)
            else:
                examples = [glob_match(test.value, self._rng.choice(FOLDERS))]
            for example in examples:
                path = example if example.startswith(self._root) else f"{self._root}/{example}"
                if test.value.endswith("/*") or not posixpath.splitext(path)[1]:
                    folders.append(path.rstrip("/"))
                else:
                    self._entries[path] = passing
        return folders

    def _add(self, name: str, entry: FixtureEntry, folders: Sequence[str] = ()) -> None:
        """Put an entry into the first of the folders in which its name is free, or else into a new one."""
        spare = posixpath.join(self._usual[0], self._rng.choice(STEMS))
        for folder in [*(folders or self._usual), spare]:
            path = posixpath.join(folder, name)
            if path not in self._entries:
                self._entries[path] = entry
                if entry.kind == "d" and entry.content != "empty":
                    inner = self._name(self._globs[-1] if len(self._globs) > 1 else "*")
                    self._entries[posixpath.join(path, inner)] = FixtureEntry()
                return


def _named(tests: Sequence[CallOption], *names: str) -> list[CallOption]:
    return [test for test in tests if test.name in names]


def _property_values(tests: Sequence[CallOption]) -> dict[str, list[Any]]:
    """Return values for each field of `FixtureEntry` that the tests look at. The first passes them."""
    choices: dict[str, list[Any]] = {}
    for test in tests:
        if found := _values_for(test):
            name, values = found
            if test.negated:
                values = [*values[1:], values[0]]
            choices[name] = list(dict.fromkeys([*choices.get(name, []), *values]))
    if days := _comparisons(tests, "-mtime", "-atime"):
        # Midnight stays the same between two sandboxes, so a listing that shows the time does too.
        choices["date"] = [f"00:00 {number} days ago" for number in _values_around(days)]
    if minutes := _comparisons(tests, "-mmin", "-amin"):
        if any(number < _LEAST_MINUTES or not sign for sign, number, _ in minutes):
            raise Unfit(NOT_REPEATABLE, "it tests an age to the minute")
        ages = [0, *(number * 3 // 2 for _, number, _ in minutes)]
        choices["date"] = [f"{age} minutes ago" for age in _best_first(ages, minutes)]
    if sizes := _comparisons(tests, "-size"):
        candidates = _values_around(sizes)
        if max(candidates) > _MAX_BYTES:
            raise Unfit(f"needs files of more than {_MAX_BYTES >> 20} MiB")
        choices["size"] = candidates
    return choices


def _values_for(test: CallOption) -> tuple[str, list[str]] | None:
    """Return the property that a test looks at, with a value that passes and then some that do not."""
    value = test.value
    match test.name:
        case "-type" if value in ("f", "d", "l"):
            return "kind", list(dict.fromkeys([value, "f", "d"]))
        case "-prune":
            return "kind", ["f", "d"]
        case "-L" | "-follow" | "-xtype":
            return "kind", ["f", "l"]
        case "-empty":
            return "content", ["empty", "short"]
        case "-perm":
            bits = value.lstrip("-/+")
            return "mode", [bits if bits.isdecimal() else f"a=,{bits}", "644", "600", "777", "0"]
        case "-executable":
            return "mode", ["755", "644"]
        case "-user" | "-uid":
            return "owner", [value, "nobody" if value in ("root", "0") else ""]
        case "-group" | "-gid":
            return "group", [value, "nogroup" if value in ("root", "0") else ""]
        case "-nouser" | "-nogroup":
            return "owner" if test.name == "-nouser" else "group", ["4321", ""]
        case "-newer" | "-anewer":
            return "date", ["2024-06-01 00:00", "2018-06-01 00:00"]
        case "-newermt" | "-newerat":
            return "date", [f"{value} 12 hours", f"{value} 12 hours ago"]
    return None


_Comparison = tuple[str, int, int]
"""A test such as `-size +2k`, as its sign, its number and the size of its unit."""


def _comparisons(tests: Sequence[CallOption], *names: str) -> list[_Comparison]:
    comparisons = []
    for test in _named(tests, *names):
        if found := _COMPARISON.fullmatch(test.value):
            sign = {"+": "-", "-": "+", "": "+"}[found["sign"]] if test.negated else found["sign"]
            unit = _SIZE_UNITS[found["unit"]] if test.name == "-size" else 1
            comparisons.append((sign, int(found["number"]), unit))
    return comparisons


def _values_around(comparisons: Sequence[_Comparison]) -> list[int]:
    """Return the values at each limit and one unit to either side, with the one that passes most first."""
    values = [(number + step) * unit for _, number, unit in comparisons for step in (-1, 0, 1)]
    return _best_first([value for value in values if value >= 0], comparisons)


def _best_first(values: Sequence[int], comparisons: Sequence[_Comparison]) -> list[int]:
    """Sort the values by how many of the comparisons they fail. Like find, this rounds up to whole units."""

    def failures(value: int) -> int:
        differences = [(sign, -(-value // unit) - number) for sign, number, unit in comparisons]
        return sum(not {"+": gap > 0, "-": gap < 0, "": gap == 0}[sign] for sign, gap in differences)

    return sorted(dict.fromkeys(values), key=failures)
